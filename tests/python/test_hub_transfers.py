"""Downloads from a mock of the hub through mirrors and proxies, under faults, and by several processes at once."""

import fcntl
import hashlib
import os
import pty
import resource
import shutil
import signal
import ssl
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest
from conftest import lines_in, losses, read_metrics, wait_until
from hub_setup import (
    ENTRY,
    NAME,
    PART,
    TOKEN,
    WEIGHTS,
    cached,
    part_of,
    spoil_weights,
    start_ranks,
    wait_for_part,
)
from mock_hub import SIGNATURE, Hub, Reply, etag_of

from chaos.jobs import Job

pytest_plugins = ["hub_setup"]


# Mirrors


@pytest.mark.parametrize("api", [{"revision"}, {"tree"}, set()], ids=str)
def test_a_mirror_may_serve_a_part_of_the_api(run, hub, sharded, cache, api):
    model = {path: body for path, body in sharded.items() if api or "/" not in path}
    hub.publish(model)
    hub.api = api
    assert "warning" not in run()
    assert cached(cache) == model


def test_a_renamed_model_keeps_the_token_over_a_relative_redirect(run, hub, files, cache):
    hub.name, hub.token = "new/name", TOKEN
    hub.tamper = lambda request, reply: (
        Reply(307, {"Location": request.target.replace(NAME, hub.name)}) if NAME in request.target else None
    )
    run(HF_TOKEN=TOKEN)
    assert cached(cache) == files


def test_an_etag_that_is_no_hash_gets_a_warning(run, hub, files, cache):
    hub.api = {"revision"}
    hub.tamper = lambda request, reply: reply.headers.update({"X-Linked-Etag": '"v1"'} if reply.status == 302 else {})
    assert f"only their size was checked: {WEIGHTS}" in run()
    assert cached(cache) == files


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_a_proxy_is_used_unless_no_proxy_says_otherwise(run, hub, variable):
    """The hub doubles as the proxy, and nothing listens at the endpoint."""
    settings = {variable: hub.url, "HF_ENDPOINT": "http://127.0.0.1:1"}
    assert "127.0.0.1:1 or the proxy failed" in run(status=2, no_proxy="127.0.0.1", **settings)
    assert hub.requests == []
    run(f"prepare text --tokenizer {NAME} -o tokens.npy", **settings)
    assert hub.requests[0].target.startswith("http://127.0.0.1:1/")


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_https_needs_a_trusted_certificate(run, files, variable):
    openssl = shutil.which("openssl", path=f"{sys.prefix}/bin:{os.environ['PATH']}")
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=hub"
    subprocess.run([openssl, "req", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    with closing(Hub(NAME, tls)) as hub:
        hub.publish(files)
        assert "cannot be verified" in run(status=2, HF_ENDPOINT=hub.url)
        run(HF_ENDPOINT=hub.url, **{variable: "cert"})


@pytest.mark.parametrize("etag", [lambda body: "5f3a-40", lambda body: hashlib.sha1(body).hexdigest()])
def test_a_mirrors_own_etags_keep_files_of_one_size_apart(run, hub, files, cache, etag):
    twins = files | {"chat_template.jinja": b"{{ one }}", "additional_chat_templates/tool_use.jinja": b"{{ two }}"}
    hub.publish(twins)
    hub.api = {"revision"}

    def tamper(request, reply):
        if request.file.endswith(".jinja"):
            reply.headers["ETag"] = etag(reply.body)

    hub.tamper = tamper
    run()
    assert cached(cache) == twins


# Faults


@pytest.mark.parametrize(
    ("fault", "ranges"),
    [
        ({"cut": PART}, [None, f"bytes={PART}-"]),
        ({"pause": PART}, [None, f"bytes={PART}-"]),
        ({"status": 503}, [None, None]),
        ({"status": 403}, [None, None]),
        ({"status": 429, "headers": {"Retry-After": "1"}}, [None, None]),
        ({"body": bytes(10**6)}, [None, None]),
    ],
    ids=["cut", "stall", "busy", "expired", "limited", "long"],
)
def test_a_passing_fault_is_overcome(run, hub, files, cache, fault, ranges):
    spoil_weights(hub, times=1, **fault)
    run(HF_HUB_DOWNLOAD_TIMEOUT="2")
    assert cached(cache) == files
    assert [request.headers.get("Range") for request in hub.downloads(WEIGHTS)] == ranges


def test_a_lasting_fault_ends_after_a_few_attempts(run, hub):
    spoil_weights(hub, status=500, headers={"Retry-After": "0"})
    message = run(status=1)
    assert f"{hub.cdn} answered 500" in message
    assert SIGNATURE not in message
    assert len(hub.downloads(WEIGHTS)) == 6


@pytest.mark.parametrize("api", [{"revision", "tree"}, set()], ids=["tree", "headers"])
@pytest.mark.parametrize("path", [WEIGHTS, "tokenizer.json"])
def test_a_corrupt_file_is_never_kept(run, hub, files, cache, path, api):
    def tamper(request, reply):
        if request.file == path and reply.status == 200:
            reply.body = reply.body[:-1] + bytes([reply.body[-1] ^ 1])

    hub.api, hub.tamper = api, tamper
    assert f"{path} arrived corrupt" in run(status=1)
    assert list(cache.rglob(f"{etag_of(path, files[path])}*")) == list(
        cache.rglob(f"{etag_of(path, files[path])}.lock")
    )
    run(status=2, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("kind", ["ranges ignored", "wrong", "too long", "whole"])
def test_any_part_that_was_left_leads_to_the_right_file(run, hub, files, cache, kind):
    body = files[WEIGHTS]
    part_of(cache, files).parent.mkdir(parents=True)
    part_of(cache, files).write_bytes(
        {"wrong": bytes(PART), "too long": body * 2, "whole": body}.get(kind, body[:PART])
    )
    if kind == "ranges ignored":
        spoil_weights(hub, status=200, headers={}, body=body)
    run()
    assert cached(cache) == files
    assert len(hub.downloads(WEIGHTS)) == {"wrong": 2, "whole": 0}.get(kind, 1)


def test_a_full_disk_is_named_and_the_part_is_resumed(run, hub, bin_dir):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (PART, PART))

    full = subprocess.run([bin_dir / "braid", "generate", NAME], preexec_fn=limit, capture_output=True, timeout=60)
    assert full.returncode == 1
    assert b"set HF_HUB_CACHE" in full.stderr
    run()
    assert hub.downloads(WEIGHTS)[-1].headers["Range"] == f"bytes={PART}-"


def test_a_model_that_cannot_fit_on_the_disk_is_refused(run, hub):
    hub.api = {"revision"}
    hub.tamper = lambda request, reply: reply.headers.update({"X-Linked-Size": 2**60} if reply.status == 302 else {})
    assert "are free in" in run(status=2)
    assert hub.downloads(WEIGHTS) == []


def test_a_terminal_shows_a_bar_and_ctrl_c_leaves_a_part_to_resume(run, hub, files, cache, bin_dir):
    def tamper(request, reply):
        if request.server == "cdn":
            time.sleep(0.2)
            reply.pause = PART

    hub.tamper = tamper
    screen, terminal = pty.openpty()
    with Job(["env", "TERM=xterm", bin_dir / "braid", "train", "job.toml"], output=terminal) as job:
        wait_for_part(cache, files)
        job.send_to_all(signal.SIGINT)
        assert job.wait(5) != [0]
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, suppress(OSError):
        while chunk := reader.read(4096):
            shown += chunk
    assert b"\r\x1b[KDownloading" in shown
    hub.proceed.set()
    assert "\r" not in run("train job.toml")
    assert hub.downloads(WEIGHTS)[-1].headers["Range"] == f"bytes={PART}-"


# Several processes


@pytest.mark.parametrize("death", [False, True])
def test_a_second_process_waits_for_the_first_or_takes_over(start, hub, files, cache, death):
    spoil_weights(hub, times=1, pause=PART)
    first = start(f"export {NAME} one")
    wait_for_part(cache, files)
    second = start(f"export {NAME} two")
    wait_until(lambda: "waiting for another process" in second.stderr)
    first.send_to_all(signal.SIGKILL) if death else hub.proceed.set()
    assert second.wait() == [0]
    assert [r.headers.get("Range") for r in hub.downloads(WEIGHTS)] == [None] + [f"bytes={PART}-"] * death


def test_the_lock_of_huggingface_hub_holds_but_not_for_ever(run, hub, files, cache):
    lock = cache / ".locks" / ENTRY / f"{etag_of(WEIGHTS, files[WEIGHTS])}.lock"
    run(f"prepare text --tokenizer {NAME} -o tokens.npy")
    (cache / ENTRY / "blobs" / etag_of("", files["generation_config.json"])).write_bytes(
        files["generation_config.json"]
    )
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert f"another process holds '{lock}'" in run(status=1, HF_HUB_DOWNLOAD_TIMEOUT="0.05")
    assert hub.downloads(WEIGHTS) == []


def test_ranks_download_once_for_each_cache_and_outlast_their_timeout(start, hub, tmp_path):
    def tamper(request, reply):
        if request.server == "cdn":
            time.sleep(6)

    hub.tamper = tamper
    ranks = start_ranks(start, ["one", "one", "two", "two"], "--parallel.timeout 5 --parallel.threads 1")
    assert [rank.wait() for rank in ranks] == [[0]] * 4, [rank.stderr for rank in ranks]
    assert len(hub.downloads(WEIGHTS)) == 2
    assert sum(rank.stderr.count("downloading") for rank in ranks) == 2
    assert lines_in(tmp_path / "run" / "metrics.jsonl") == 2


def test_all_ranks_take_the_commit_of_rank_zero(run, start, hub, files, sharded, tmp_path):
    run("train job.toml --job.output alone", HF_HUB_CACHE="old")
    hub.publish(sharded)
    run(HF_HUB_CACHE="new")
    assert [rank.wait() for rank in start_ranks(start, ["old", "new"])] == [[0], [0]]
    assert losses(read_metrics(tmp_path / "run")) == pytest.approx(losses(read_metrics(tmp_path / "alone")), abs=1e-5)
    assert cached(tmp_path / "new") == sharded

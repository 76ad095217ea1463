"""Models and tokenizers by name, from a hub on loopback."""

import fcntl
import hashlib
import json
import os
import pty
import resource
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack, closing, suppress

import huggingface_hub
import pytest
import torch
from conftest import lines_in, losses, read_metrics, snapshot, wait_until
from mock_hub import SIGNATURE, Hub, Reply, etag_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from chaos.jobs import Job

NAME, ENTRY, TOKEN, WEIGHTS = "some/model", "models--some--model", "hf_made_up_for_this_test", "model.safetensors"
JOB = f"""
job = {{output = "run", device = "cpu"}}
model.path = "{NAME}"
data.path = "text"
training = {{steps = 2, seq_len = 8, global_batch = 4}}
parallel.timeout = 60
"""
UNUSED = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "original/tokenizer.model"]
PART = 20_000


def model_files(folder, seed, **saving):
    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(**shape, vocab_size=256, initializer_range=0.3, bos_token_id=None, eos_token_id=None)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, **saving)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=templates).save_pretrained(folder)
    return {str(path.relative_to(folder)): body for path, body in snapshot(folder).items()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return model_files(tmp_path_factory.mktemp("model"), 0)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Another model of the same shape, in several files."""
    return model_files(tmp_path_factory.mktemp("model"), 1, max_shard_size="20KB")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home" / "hub"


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with closing(Hub(NAME)) as hub:
        hub.publish(dict.fromkeys(UNUSED, b"unused") | files)
        for name in list(os.environ):
            if name.upper().endswith("_PROXY") or name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.chdir(tmp_path)
        (tmp_path / "job.toml").write_text(JOB)
        (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 50)
        yield hub


@pytest.fixture
def run(braid, hub):
    """run(command, VARIABLE=value) returns all of the output. The default command needs the whole model."""

    def call(command=f"generate {NAME} -n 1", status=0, **env):
        process = braid(*command.split(), status=status, env=env, timeout=60)
        return process.stdout + process.stderr

    return call


@pytest.fixture
def start(bin_dir, hub):
    with ExitStack() as stack:

        def call(command, **env):
            variables = [f"{name}={value}" for name, value in env.items()]
            return stack.enter_context(Job(["env", *variables, bin_dir / "braid", *command.split()]))

        yield call


def cached(cache, ref="main"):
    folder = cache / ENTRY / "snapshots" / (cache / ENTRY / "refs" / ref).read_text()
    return {str(path.relative_to(folder)): body for path, body in snapshot(folder).items()}


def part_of(cache, files):
    return cache / ENTRY / "blobs" / f"{etag_of(WEIGHTS, files[WEIGHTS])}.incomplete"


def spoil_weights(hub, times=None, **changes):
    """Changes the CDN's first replies, or all of them."""

    def tamper(request, reply):
        if request.server == "cdn" and (times is None or len(hub.downloads(WEIGHTS)) <= times):
            vars(reply).update(changes)

    hub.tamper = tamper


def wait_for_part(cache, files):
    wait_until(lambda: part_of(cache, files).exists() and part_of(cache, files).stat().st_size == PART)


def start_ranks(start, caches, options=""):
    """Starts a rank for each cache, as a cluster's launcher does."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"WORLD_SIZE": len(caches), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    command = f"train job.toml --parallel.dp_shard {len(caches)} {options}"
    return [start(command, RANK=rank, HF_HUB_CACHE=cache, **meeting) for rank, cache in enumerate(caches)]


# What is downloaded


def test_a_job_downloads_what_it_reads_once_and_transformers_loads_that(run, hub, files, cache, tmp_path):
    assert run("train job.toml --parallel.pp 2").count("downloading") == 1
    assert cached(cache) == files
    assert sorted(request.file for request in hub.downloads()) == sorted(path.split("/")[-1] for path in files)
    folder = cache / ENTRY / "snapshots" / hub.refs["main"]
    assert os.readlink(folder / WEIGHTS) == f"../../blobs/{etag_of(WEIGHTS, files[WEIGHTS])}"
    assert tomllib.loads((tmp_path / "run" / "resolved.toml").read_text())["model"]["revision"] == hub.refs["main"]

    hub.requests.clear()
    for command in (
        "verify job.toml",
        f"export {NAME} out",
        f"train job.toml --job.output local --model.path {folder}",
    ):
        run(command)
    assert hub.requests == []
    assert losses(read_metrics(tmp_path / "run")) == pytest.approx(losses(read_metrics(tmp_path / "local")), abs=1e-5)
    AutoModelForCausalLM.from_pretrained(NAME, cache_dir=cache, local_files_only=True)
    assert len(AutoTokenizer.from_pretrained(NAME, cache_dir=cache, local_files_only=True).chat_template) == 2
    assert huggingface_hub.scan_cache_dir(cache).warnings == []


def test_the_index_chooses_the_shards_and_a_single_file_wins_over_it(run, hub, files, sharded, cache):
    hub.publish(sharded | {"model-00001-of-00009.safetensors": b"stale"})
    hub.publish(sharded | files, "both")
    run()
    run(f"generate {NAME} -n 1 --revision both")
    assert (cached(cache), cached(cache, "both")) == (sharded, files)


def test_a_plan_and_a_tokenizer_take_no_weights(run, hub, files, cache):
    run("plan job.toml --ranks 1")
    assert set(cached(cache)) == {"config.json"}
    run(f"prepare text --tokenizer {NAME} -o tokens.npy")
    shutil.rmtree(cache)
    job = f"train job.toml --model.flavour debug --data.tokenizer {NAME}"
    run(job)
    assert set(cached(cache)) == set(files) - {WEIGHTS, "generation_config.json"}
    assert hub.downloads(WEIGHTS) == []
    shutil.rmtree(cache)
    assert "checkpoint of step 2" in run(f"{job} --training.steps 3", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"config.json": b'{"model_type": "bert"}'}, "model_type"),
        ({WEIGHTS: None}, "no model.safetensors"),
        ({"config.json": None, WEIGHTS: None, "adapter_config.json": b"{}"}, "PEFT adapter"),
        ({"config.json": None}, "has no config.json"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_other_files(run, hub, files, changes, words):
    hub.publish({path: body for path, body in (files | changes).items() if body})
    assert words in run("train job.toml", status=2)
    assert {request.file for request in hub.downloads()} <= {"config.json"}


def test_a_torchtitan_job_takes_a_name(run, hub, sharded, cache, tmp_path):
    (tmp_path / "titan.toml").write_text(
        "job.dump_folder = 'run'\nmodel.flavor = 'debugmodel'\ncheckpoint.enable = true\n"
        "training = {local_batch_size = 2, seq_len = 8}"
    )
    hub.publish(sharded, "v2")
    job = f"train titan.toml --data.path text --model.path {NAME} --model.revision v2"
    run(f"{job} --training.steps 2")
    assert "checkpoint of step 2" in run(f"{job} --training.steps 3")
    assert cached(cache, "v2") == sharded
    assert len(list((cache / ENTRY / "snapshots").iterdir())) == 1


def test_a_revision_is_a_branch_or_a_commit_of_a_name(run, hub, files, sharded, cache):
    commit = hub.publish(sharded, "refs/pr/1")
    run("train job.toml --model.revision refs/pr/1")
    assert cached(cache, "refs/pr/1") == sharded
    run(f"export {NAME} out --revision {commit}", HF_HUB_OFFLINE="1")
    assert not (cache / ENTRY / "refs" / "main").exists()
    assert "has no revision 'v9'" in run(f"generate {NAME} --revision v9", status=2)
    assert "a branch, a tag or a commit" in run(f"generate {NAME} --revision ../../x", status=2)
    assert "'out' is a path" in run("generate out --revision v9", status=2)
    assert "model.revision is for" in run("train job.toml --model.path out --model.revision v9", status=2)
    assert "job file's model.revision" in run("train run/resolved.toml --model.path out --job.output other")


# The cache


@pytest.mark.parametrize("listed", [False, True])
def test_a_snapshot_of_huggingface_hub_is_completed_at_its_own_commit(run, hub, files, sharded, cache, listed):
    calls = [f"snapshot_download('{NAME}', allow_patterns=['config.json', '{WEIGHTS}'])"]
    if not listed:
        calls = [f"hf_hub_download('{NAME}', '{file}')" for file in ("config.json", WEIGHTS)]
    # huggingface_hub takes another port of the same host for a part of the hub.
    headers = {"X-Repo-Commit": hub.refs["main"], "ETag": etag_of(WEIGHTS, files[WEIGHTS])}
    spoil_weights(hub, headers=headers)
    subprocess.run([sys.executable, "-c", ";".join(["from huggingface_hub import *", *calls])], check=True, timeout=60)
    hub.publish(sharded)
    run(f"export {NAME} out", HF_HUB_OFFLINE="1")
    run()
    assert cached(cache) == files
    assert len(hub.downloads(WEIGHTS)) == 1


def test_a_deleted_blob_is_downloaded_again(run, files, cache):
    run()
    for path in (WEIGHTS, "tokenizer_config.json"):
        (cache / ENTRY / "blobs" / etag_of(path, files[path])).unlink()
        run()
        assert cached(cache) == files


def test_a_usable_snapshot_does_not_wait_for_a_silent_hub(run, hub, cache):
    run()
    shutil.rmtree(cache / ENTRY / ".no_exist")
    hub.requests.clear()
    hub.tamper = lambda request, reply: Reply(body=b"{}", pause=0)
    run(HF_HUB_ETAG_TIMEOUT="1000")
    assert len(hub.requests) == 1


def test_a_resumed_run_keeps_its_commit_and_needs_no_download(run, hub, sharded, cache, tmp_path):
    job = "train job.toml --model.rope_scaling llama3 --model.rope_factor 2"
    run(f"{job} --training.steps 5 --job.output whole")
    run(job)
    first, second = hub.refs["main"], hub.publish(sharded)
    shutil.rmtree(cache)
    hub.requests.clear()
    run("train run/resolved.toml --training.steps 3 --parallel.auto 2")
    run(f"{job} --training.steps 5 --parallel.pp 2")
    assert hub.requests == []
    assert losses(read_metrics(tmp_path / "run")) == pytest.approx(losses(read_metrics(tmp_path / "whole")), abs=1e-4)

    assert "other first weights" in run(f"{job} --model.revision {second}", status=2)
    assert "model.rope_factor from 2" in run(f"{job} --model.rope_factor 4", status=2)
    assert (cache / ENTRY / "snapshots" / first / WEIGHTS).exists()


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


# Tokens, names and messages


@pytest.mark.parametrize("place", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_the_token_goes_to_the_hub_alone(run, hub, tmp_path, place):
    hub.token = TOKEN
    file = tmp_path / "home" / ("token" if place == "HF_HOME" else "elsewhere")
    file.parent.mkdir()
    file.write_text(TOKEN + "\n")
    settings = {place: {"HF_TOKEN": TOKEN, "HF_TOKEN_PATH": str(file), "HF_HOME": str(file.parent)}[place]}
    assert "sent no token" in run(status=2, HF_HUB_DISABLE_IMPLICIT_TOKEN="1", **settings)
    assert not any("Authorization" in request.headers for request in hub.requests)
    hub.requests.clear()
    assert TOKEN not in run("train job.toml", **settings)
    assert {(r.server, "Authorization" in r.headers) for r in hub.requests} == {("hub", True), ("cdn", False)}
    assert [path for path, body in snapshot(tmp_path).items() if TOKEN.encode() in body] == [file]


def test_a_refusal_says_what_to_do_and_shows_no_secret(run, hub, cache):
    hub.token = "another"
    assert f"is gated: ask for access at {hub.url}/{NAME}, and then set HF_TOKEN" in run(status=2)
    messages = [run(status=2, HF_TOKEN=TOKEN), run(status=2, HF_TOKEN=f"{TOKEN}\nHost: x")]
    assert "braid sent the token in HF_TOKEN" in messages[0]
    messages.append(run(status=2, HF_ENDPOINT=hub.url.replace("//", f"//user:{TOKEN}@")))
    messages.append(run(status=2, http_proxy=f"http://user:{TOKEN}@127.0.0.1:1"))
    hub.tamper = lambda request, reply: Reply(401, {"X-Error-Message": f"Invalid credentials {TOKEN}"})
    messages.append(run(status=2, HF_TOKEN=TOKEN))
    assert "rejects the token in HF_TOKEN" in messages[-1]
    assert not any(TOKEN in message for message in messages)


def test_a_mistyped_path_is_called_one(run, hub, cache):
    assert "no such model" in run("generate runs/mine", status=2)
    hub.requests.clear()
    assert "HF_HUB_OFFLINE forbids" in run(status=2, HF_HUB_OFFLINE="true")
    for command in (
        "generate ./mine",
        "generate a/b/c",
        "train job.toml --model.flavour debug --data.tokenizer t.json",
    ):
        assert "Hugging Face cache" not in run(command, status=2)
    assert hub.requests == []
    assert "must be a URL" in run(status=2, HF_ENDPOINT="file:///")
    hub.close()
    assert "there is no folder 'runs/mine'" in run("generate runs/mine", status=2)
    assert not cache.exists()


@pytest.mark.parametrize("field", ["listed name", "index", "commit", "etag", "redirect"])
def test_nothing_from_the_server_leaves_the_cache(run, hub, files, sharded, cache, tmp_path, field):
    escape = "../../../../../escaped"
    if field == "listed name":
        names = [f"{escape}.tiktoken", f"{tmp_path}/escaped.tiktoken", f"additional_chat_templates/../{escape}.jinja"]
        hub.publish(files | dict.fromkeys(names, b"x"))
    elif field == "index":
        index = json.dumps({"weight_map": {"lm_head.weight": f"{escape}.safetensors"}}).encode()
        hub.publish(sharded | {"model.safetensors.index.json": index, f"{escape}.safetensors": b"x"})
    else:
        hub.api = set()
        header, value = {
            "commit": ("X-Repo-Commit", escape[3:]),
            "etag": ("X-Linked-Etag", escape[3:]),
            "redirect": ("Location", f"file://{tmp_path}/text"),
        }[field]
        hub.tamper = lambda request, reply: reply.headers.update({header: value})
    message = run(status=0 if field == "listed name" else 2)
    assert {
        "index": "not a file in",
        "commit": "no valid commit",
        "etag": "no valid ETag",
        "redirect": "neither http",
    }.get(field, "") in message
    assert list(tmp_path.rglob("escaped*")) == []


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


def test_a_tokenizer_of_a_vocabulary_and_merges_is_used_offline_once_downloaded(run, hub, files):
    vocabulary = json.dumps(json.loads(files["tokenizer.json"])["model"]["vocab"]).encode()
    hub.publish({"config.json": files["config.json"], "vocab.json": vocabulary, "merges.txt": b"#version: 0.2\n"})
    run(f"prepare text --tokenizer {NAME} --output first.npy")
    assert "warning" not in run(f"prepare text --tokenizer {NAME} --output second.npy", HF_HUB_OFFLINE="1")


def test_a_cached_tokenizer_that_may_lack_its_settings_gets_a_warning(run, hub, cache):
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json", cache_dir=cache, endpoint=hub.url)
    assert "without tokenizer_config.json" in run(f"prepare text --tokenizer {NAME} --output a.npy", HF_HUB_OFFLINE="1")
    assert "has only some files" in run(status=2, HF_HUB_OFFLINE="1")

"""Models by name, from a mock of the hub: what is downloaded, and how the cache is shared with huggingface_hub."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import huggingface_hub
import pytest
from conftest import losses, read_metrics
from hub_setup import ENTRY, NAME, WEIGHTS, cached, spoil_weights
from mock_hub import Reply, etag_of
from transformers import AutoModelForCausalLM, AutoTokenizer

pytest_plugins = ["hub_setup"]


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


def test_a_tokenizer_of_a_vocabulary_and_merges_is_used_offline_once_downloaded(run, hub, files):
    vocabulary = json.dumps(json.loads(files["tokenizer.json"])["model"]["vocab"]).encode()
    hub.publish({"config.json": files["config.json"], "vocab.json": vocabulary, "merges.txt": b"#version: 0.2\n"})
    run(f"prepare text --tokenizer {NAME} --output first.npy")
    assert "warning" not in run(f"prepare text --tokenizer {NAME} --output second.npy", HF_HUB_OFFLINE="1")


def test_a_cached_tokenizer_that_may_lack_its_settings_gets_a_warning(run, hub, cache):
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json", cache_dir=cache, endpoint=hub.url)
    assert "without tokenizer_config.json" in run(f"prepare text --tokenizer {NAME} --output a.npy", HF_HUB_OFFLINE="1")
    assert "has only some files" in run(status=2, HF_HUB_OFFLINE="1")

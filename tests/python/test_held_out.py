"""Validation data is never trained on, and all of a job's tokens are those of one tokenizer."""

import gzip
import json
import shutil

import numpy as np
import pytest
import zstandard
from conftest import ROOT, losses, read_metrics

BPE = ROOT / "tests" / "stored" / "format-1" / "bpe.json"


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)


@pytest.fixture
def metrics_of(run_job, tmp_path):
    """metrics_of(output, options) runs a job, and returns its losses and its last validation loss."""

    def run(output, options):
        run_job(f"--job.output {output} {options}")
        metrics = read_metrics(tmp_path / output)
        return losses(metrics), metrics[-1].get("validation_loss")

    return run


@pytest.fixture
def shards(tmp_path):
    """A folder as llm.c has them, of files of one size."""
    (tmp_path / "shards").mkdir()
    for seed, name in enumerate(("a", "b", "held")):
        np.save(tmp_path / "shards" / f"{name}.npy", random_tokens(seed, 60))
    return tmp_path / "shards"


@pytest.mark.parametrize("how", ["itself", "link", "copy"])
@pytest.mark.parametrize("data", ["shards", "shards/*.npy"])
def test_the_validation_file_is_left_out_of_the_training_data(run_job, metrics_of, shards, tmp_path, data, how):
    held = {"itself": shards / "held.npy"}.get(how, tmp_path / "other.npy")
    if how != "itself":
        held.symlink_to(shards / "held.npy") if how == "link" else shutil.copy(shards / "held.npy", held)
    assert "left out, as validation data" in run_job(f"--data.path {data} --validation.path {held}").stderr
    expected = metrics_of("apart", f"--data.path shards/a.npy,shards/b.npy --validation.path {held}")
    assert losses(read_metrics(tmp_path / "run")) == expected[0]


def test_a_copy_of_the_validation_text_is_left_out_however_it_is_stored(metrics_of, tmp_path):
    (tmp_path / "texts").mkdir()
    held = random_tokens(0, 3000).tobytes().hex()
    (tmp_path / "held.txt").write_text(held)
    (tmp_path / "texts" / "a.txt.gz").write_bytes(gzip.compress(held.encode()))
    (tmp_path / "texts" / "b.txt.zst").write_bytes(zstandard.compress(held.encode()))
    (tmp_path / "texts" / "c.txt").write_text(held, encoding="utf-16")
    (tmp_path / "texts" / "d.txt").write_text(held[:-1] + "x")
    (tmp_path / "texts" / "e.txt").write_text("other text " * 9)
    expected = metrics_of("apart", "--data.path texts/d.txt,texts/e.txt --validation.path held.txt")
    assert metrics_of("run", "--data.path texts --validation.path held.txt") == expected


def test_a_text_is_left_out_if_its_tokens_are_the_validation_file(braid, run_job, metrics_of, tmp_path):
    (tmp_path / "texts").mkdir()
    for seed, name in enumerate("abc"):
        (tmp_path / "texts" / name).write_text(random_tokens(seed, 30).tobytes().hex())
    braid("prepare", "texts/b", "-o", "b.npy", cwd=tmp_path, status=0)
    expected = metrics_of("apart", "--data.path texts/a,texts/c --validation.path b.npy --training.steps 6")
    assert "left out, as validation data" in run_job("--data.path texts --validation.path b.npy").stderr
    assert metrics_of("run", "--data.path texts --validation.path b.npy --training.steps 6") == expected
    assert "not a held-out" in run_job("--data.path texts/b --validation.path b.npy --job.output same").stderr
    run_job("--data.path texts --job.output late")
    assert "not a held-out" in run_job("--data.path texts --validation.path b.npy --job.output late").stderr


def test_the_training_file_is_left_out_of_a_validation_folder(metrics_of, shards):
    expected = metrics_of("apart", "--data.path shards/a.npy --validation.path shards/b.npy,shards/held.npy")
    assert metrics_of("run", "--data.path shards/a.npy --validation.path shards") == expected


def test_a_resumed_run_trains_on_the_same_files_whatever_it_validates_on(metrics_of, shards):
    job = "--data.path shards --training.steps"
    expected, _ = metrics_of("unbroken", f"{job} 7 --validation.path shards/held.npy")
    metrics_of("run", f"{job} 4 --validation.path shards/held.npy")
    metrics_of("run", f"{job} 5")
    metrics_of("run", f"{job} 6 --validation.path shards/a.npy")
    np.save(shards / "held.npy", random_tokens(9, 70))
    assert metrics_of("run", f"{job} 7 --validation.path shards/held.npy")[0] == expected


@pytest.mark.parametrize("data", ["parts", "parts/0.npy,parts/1.npy,parts/2.npy"])
def test_a_fraction_holds_out_that_share_of_each_file(metrics_of, tmp_path, data):
    (tmp_path / "parts").mkdir()
    parts = [random_tokens(seed, count) for seed, count in enumerate((400, 40, 200))]
    for number, part in enumerate(parts):
        np.save(tmp_path / "parts" / f"{number}.npy", part)
    np.save(tmp_path / "kept.npy", np.concatenate([part[: len(part) * 3 // 4] for part in parts]))
    np.save(tmp_path / "held.npy", np.concatenate([part[len(part) * 3 // 4 :] for part in parts]))
    expected = metrics_of("apart", "--data.path kept.npy --validation.path held.npy --training.steps 16")
    assert metrics_of("run", f"--data.path {data} --validation.fraction 0.25 --training.steps 16") == expected


def test_a_few_validation_samples_come_from_every_file(metrics_of, tmp_path):
    for token in (1, 2):
        np.save(tmp_path / f"{token}.npy", np.full(380 + 4 * token, token))
    np.save(tmp_path / "both.npy", np.array([1] * 8 + [2] * 9))
    job = "--optimizer.lr 0 --validation.samples 4 --data.path 1.npy,2.npy"
    alone = [metrics_of(f"on-{n}", f"{job} --data.path both.npy --validation.path {n}.npy")[1] for n in (1, 2)]
    assert metrics_of("run", f"{job} --validation.fraction 0.25")[1] == pytest.approx(np.mean(alone), abs=0.01)
    assert abs(alone[0] - alone[1]) > 0.1


def test_a_resumed_run_keeps_its_split_until_it_is_allowed_another(run_job, metrics_of):
    expected = metrics_of("unbroken", "--validation.fraction 0.1 --training.steps 6")
    run_job("--validation.fraction 0.1")
    assert "still holds out" in run_job("--training.steps 5 --job.allow_changes true").stderr
    assert "keeps the split" in run_job("--validation.fraction 0.5 --training.steps 6").stderr
    assert metrics_of("run", "--validation.fraction 0.1 --training.steps 6") == expected
    assert "beginning" in run_job("--validation.fraction 0.5 --training.steps 7 --job.allow_changes true").stdout


def test_tokens_of_another_tokenizer_are_refused_and_their_own_is_exported(braid, run_job, tmp_path):
    (tmp_path / "words").write_text("a bad cab " * 100)
    braid("prepare", "words", "-o", "bytes.npy", status=0, cwd=tmp_path)
    braid("prepare", "words", "-o", "bpe.npy", "-t", BPE, status=0, cwd=tmp_path)
    run_job("--data.path bpe.npy --job.output base")
    braid("export", "base", "model", status=0, cwd=tmp_path)
    exported = json.loads((tmp_path / "model" / "tokenizer.json").read_text())
    assert exported["model"]["vocab"] == json.loads(BPE.read_text())["model"]["vocab"]
    for options in ("--model.path model", f"--data.tokenizer {BPE}", "--data.path bpe.npy --validation.path bytes.npy"):
        line = run_job(f"--data.path bytes.npy {options}", status=2).stderr
        assert "bytes.npy" in line
        assert "another tokenizer" in line
    run_job("--model.path model --data.path bpe.npy")


def test_keys_for_text_are_refused_with_tokens_and_unknown_tokens_with_text(run_job, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(300))
    job = "--model.vocabulary 300 --data.path tokens.npy"
    assert "data.text_field is for text" in run_job(f"{job} --data.text_field body", status=2).stderr
    assert "data.tokenizer" in run_job(f"{job} --validation.path text", status=2).stderr

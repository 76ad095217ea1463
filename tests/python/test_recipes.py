"""What pre-training recipes use: mixed data, named validation sets, branches, evaluation and skipped steps."""

import json
import re

import numpy as np
import pytest
from conftest import losses, read_metrics, saved_steps, snapshot

SEQ_LEN = 8
MIX = "--data.path=a.npy,b.npy,c.npy --data.weights=3,1,0"


@pytest.fixture
def sources(tmp_path, small_job):
    """Three token files, in which every sample has one token of its own, repeated."""
    for name, tokens in (("a", range(10, 22)), ("b", range(100, 103)), ("c", range(200, 204))):
        np.save(tmp_path / f"{name}.npy", np.append(np.repeat(tokens, SEQ_LEN), 0).astype(np.uint16))


def first_tokens(run_job, options):
    output = run_job(f"{options} --samples=100", command="inspect").stdout
    return [int(token) for token in re.findall(r"=== sample.*\n (\d+)", output)]


def test_each_source_gives_its_share_and_has_its_own_epochs(run_job, sources):
    tokens = first_tokens(run_job, f"{MIX} --data.weights=1,2,0")
    of_a, of_b = [t for t in tokens if t < 100], [t for t in tokens if t >= 100]
    assert (len(of_a), len(set(of_a)), len(of_b)) == (5, 5, 10)
    assert [sorted(of_b[start : start + 3]) for start in (0, 3, 6)] == [[100, 101, 102]] * 3
    assert tokens != first_tokens(run_job, f"{MIX} --data.weights=1,2,0 --job.seed=1")


def test_a_mixture_resumes_in_another_layout_and_with_other_weights(run_job, sources, tmp_path):
    job = f"{MIX} --training.reproducible=true --training.microbatch=1"
    run_job(f"{job} --training.steps=6 --job.output=calm")
    run_job(f"{job} --training.steps=2")
    run_job(f"{job} --training.steps=6 --parallel.dp_shard=3 --data.weights=0.75,0.25,0")
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "calm"))

    changed = f"{job} --training.steps=8 --data.weights=1,0,1"
    assert "data.weights from [75%, 25%, 0%] to [50%, 0%, 50%]" in run_job(changed, status=2).stderr
    output = run_job(f"{changed} --job.allow_changes=true").stdout
    # 18 + 4 of 12 samples, 6 of 3, and 4 of 4.
    assert re.findall(r"source .* ([\d.]+) epochs", output) == ["1.83", "2.00", "1.00"]


def test_new_weights_continue_each_source_where_it_was(run_job, sources, tmp_path):
    """Without a learning rate, a step's loss tells which samples it had."""
    job = f"{MIX} --optimizer.lr=0 --training.global_batch=1"
    run_job(f"{job} --training.steps=12 --data.weights=1,0,0 --job.output=only-a")
    run_job(f"{job} --training.steps=4")
    run_job(f"{job} --training.steps=8 --data.weights=1,0,0 --job.allow_changes=true")
    run_job(f"{job} --training.steps=13 --data.weights=1,0,0")
    assert losses(read_metrics(tmp_path / "run"))[4:] == losses(read_metrics(tmp_path / "only-a"))[3:]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (f"{MIX} --data.weights=1,2", "data.weights has 2 numbers, but data.path has 3 paths"),
        (f"{MIX} --data.weights=0,0,0", "all 0"),
        (f"{MIX} --data.weights=1,-1,1", "data.weights must be at least 0"),
        (f"{MIX} --validation.path=b.npy", "b.npy' has no tokens of its own"),
        ("--validation.sets=text", "needs a name"),
        ("--validation.sets.code=absent", "validation.sets.code: "),
        ("--optimizer.momentum=0.5", "set optimizer.name to muon"),
        ("--training.spike_factor=3", "set training.skip_bad_steps"),
        ("--parallel.dp_shard=auto --parallel.dp_replicate=auto", "both auto"),
        ("--parallel.tp=auto", "parallel.tp must be a whole number"),
        ("--job.branch_from=text", "is no checkpoint"),
    ],
)
def test_a_recipe_that_cannot_be_meant_is_refused(run_job, sources, options, words):
    (line,) = run_job(options, status=2).stderr.splitlines()
    assert words in line


def test_each_validation_set_has_its_own_loss_in_training_and_in_evaluate(braid, run_job, sources, tmp_path):
    sets = "--data.path=a.npy,b.npy --validation.sets.b=b.npy --validation.sets.c-1=c.npy --validation.fraction=0.2"
    assert "left out, as validation data" in run_job(f"{sets} --checkpoint.interval=2 --validation.interval=2").stderr
    metrics = read_metrics(tmp_path / "run")
    keys = ["validation_loss", "validation_loss/b", "validation_loss/c-1"]
    assert len({metrics[-1][key] for key in keys}) == 3
    braid("report", tmp_path / "run", status=0)
    assert "Validation loss, c-1" in (tmp_path / "run" / "report.html").read_text()

    def evaluate(*arguments):
        return json.loads(braid("evaluate", *arguments, "--json", status=0, cwd=tmp_path).stdout)

    before = snapshot(tmp_path / "run")
    for step, options in ((4, ["--parallel.tp=2", "--parallel.pp=2"]), (2, ["--checkpoint=run/checkpoints/step-2"])):
        found = evaluate("run/resolved.toml", *options)
        assert found["weights"].endswith(f"step-{step}")
        assert [found[key] for key in keys] == pytest.approx([metrics[step - 1][key] for key in keys], abs=1e-5)
    assert snapshot(tmp_path / "run") == before

    refusal = run_job(f"{sets} --validation.fraction=0.5", command="evaluate", status=2).stderr
    assert "has trained on the rest" in refusal

    (tmp_path / "empty.toml").touch()
    braid("export", "run", "model", status=0, cwd=tmp_path)
    found = evaluate("empty.toml", "--model.path=model", "--validation.path=c.npy", f"--training.seq_len={SEQ_LEN}")
    assert found["validation_loss"] == pytest.approx(metrics[-1]["validation_loss/c-1"], abs=1e-5)
    assert "nothing to validate on" in run_job(command="evaluate", status=2).stderr
    assert "no checkpoint to evaluate" in run_job(f"{sets} --job.output=new", command="evaluate", status=2).stderr


def test_evaluate_tokenises_new_data_beside_a_running_job(braid, start_job, tmp_path):
    job = start_job("--checkpoint.interval=2", "--checkpoint.keep=0", "--lora.rank=2", "--optimizer.name=muon")
    (tmp_path / "new").write_text("abc def " * 50)
    options = ["--validation.path", tmp_path / "new", "--parallel.dp_shard=2"]
    assert "validation  loss" in braid("evaluate", tmp_path / "job.toml", *options, status=0).stdout
    assert job.running()
    assert not [*(tmp_path / "run").glob(".braid-scratch*"), *(tmp_path / "run").glob("tokens/validation*")]


def test_a_source_continues_when_others_are_added_or_removed(run_job, sources, tmp_path):
    job = "--optimizer.lr=0 --training.global_batch=1 --job.allow_changes=true"
    run_job(f"{job} --data.path=a.npy --training.steps=10 --job.output=only-a")
    run_job(f"{job} --data.path=a.npy --training.steps=3")
    assert "1 of 2" in run_job(f"{job} --data.path=b.npy,a.npy --data.weights=0,1 --training.steps=6").stdout
    for steps in (8, 10):
        run_job(f"{job} --data.path=a.npy --training.steps={steps}")
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "only-a"))


def test_a_branch_cools_down_as_a_run_with_that_schedule_from_the_start(run_job, tmp_path):
    job = "--optimizer.name=muon --training.reproducible=true --training.steps=8 --checkpoint.interval=3"
    decay = "--optimizer.decay=linear --optimizer.decay_steps=5"
    branch = "--job.branch_from=run/checkpoints/step-3 --job.output=branch"
    run_job(f"{job} --checkpoint.keep=0")
    run_job(f"{job} {decay} --job.output=whole")
    parent = snapshot(tmp_path / "run")
    for options, words in [
        (f"{branch} --optimizer.decay=linear", "set optimizer.decay_steps to 5"),
        (f"{branch} --training.steps=3", "training.steps is 3"),
        (f"{branch} --model.dim=32", "is a checkpoint of another model"),
        (f"{branch} --optimizer.name=adamw", "optimizer.name = muon"),
        (f"{branch} --job.branch_from=run", "has kept the steps 8, 6, 3"),
        (f"{branch} --job.output=whole", "has not branched from"),
    ]:
        assert words in run_job(f"{job} {options}", status=2).stderr

    output = run_job(f"{job} {decay} {branch} --optimizer.decay_end=8 --training.steps=4 --parallel.pp=2").stdout
    assert "Changed: optimizer.decay" in output
    assert saved_steps(tmp_path / "branch") == [3, 4]
    assert snapshot(tmp_path / "run") == parent
    run_job(f"{job} {decay} --training.steps=3 --optimizer.decay_end=8 --job.output=other")
    assert "has not branched" in run_job(f"{job} {branch} --job.branch_from=other/checkpoints/step-3", status=2).stderr
    (tmp_path / "run").rename(tmp_path / "gone")
    run_job(f"{job} {decay} {branch} --optimizer.decay_end=8")
    assert losses(read_metrics(tmp_path / "branch")) == losses(read_metrics(tmp_path / "whole"))[3:]


def test_skipped_steps_are_reported_and_a_resumed_run_skips_the_same(run_job, tmp_path):
    job = "--training.skip_bad_steps=true --training.spike_factor=1.05 --training.reproducible=true"
    output = run_job(f"{job} --training.steps=30 --job.output=calm").stdout
    run_job(f"{job} --training.steps=9")
    run_job(f"{job} --training.steps=30 --parallel.dp_replicate=2")
    calm, resumed = ([(m["loss"], m.get("skipped")) for m in read_metrics(tmp_path / run)] for run in ("calm", "run"))
    assert calm == resumed
    steps = [step for step, (_, skipped) in enumerate(calm, start=1) if skipped]
    assert any(9 < step < 17 for step in steps)
    assert [int(step) for step in re.findall(r"step (\d+) is skipped: the gradient's norm", output)] == steps
    assert f"{len(steps)} of 30 steps were skipped" in output


def test_a_run_that_stays_not_finite_still_ends(run_job, tmp_path):
    options = "--optimizer.lr=1e30 --training.skip_bad_steps=true --training.steps=30 --checkpoint.interval=1"
    process = run_job(options, status=1)
    assert saved_steps(tmp_path / "run")[-1] <= 2
    assert "nor were the 10 steps before it" in process.stderr
    assert [step["grad_norm"] for step in read_metrics(tmp_path / "run") if "skipped" in step] == [None] * 10


def test_a_save_while_the_steps_are_not_finite_removes_no_checkpoint(run_job, tmp_path):
    job = "--optimizer.lr=1e30 --training.skip_bad_steps=true --checkpoint.keep=1"
    for steps in (1, 5, 6):
        run_job(f"{job} --training.steps={steps}")
    assert saved_steps(tmp_path / "run") == [1, 5, 6]


def test_evaluate_passes_over_a_damaged_checkpoint(run_job, tmp_path):
    job = "--validation.fraction=0.2 --checkpoint.interval=2"
    run_job(job)
    (file,) = (tmp_path / "run" / "checkpoints" / "step-4").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:1000])
    process = run_job(f"{job} --json --parallel.dp_shard=2", command="evaluate")
    assert json.loads(process.stdout)["weights"].endswith("step-2")
    assert process.stderr.count("passing over checkpoint step-4") == 1


def test_a_source_that_is_removed_and_added_again_continues(run_job, sources, tmp_path):
    job = "--optimizer.lr=0 --training.global_batch=1 --job.allow_changes=true"
    both = f"{job} --data.path=b.npy,a.npy --data.weights=0,1"
    run_job(f"{both} --training.steps=8 --job.output=only-a")
    run_job(f"{both} --training.steps=3")
    for steps in (4, 5):
        run_job(f"{job} --data.path=b.npy --training.steps={steps}")
    assert "2 of 2" in run_job(f"{both} --training.steps=10").stdout
    assert losses(read_metrics(tmp_path / "run"))[5:] == losses(read_metrics(tmp_path / "only-a"))[3:]


def test_a_branch_is_no_more_readable_than_its_parent(run_job, tmp_path):
    run_job()
    for file in (tmp_path / "run" / "checkpoints" / "step-4").iterdir():
        file.chmod(0o600)
    run_job("--job.branch_from=run/checkpoints/step-4 --job.output=branch --training.steps=5")
    assert {file.stat().st_mode & 0o077 for file in (tmp_path / "branch").glob("checkpoints/*/*")} == {0}


@pytest.mark.parametrize("data", ["text", "pairs.jsonl"])
def test_evaluate_without_training_data_packs_each_set_as_the_run_did(braid, run_job, tmp_path, data):
    for name, count in (("pairs.jsonl", 40), ("a.jsonl", 9)):
        records = ({"prompt": "ab"[: 1 + i % 2], "completion": str(i * count)} for i in range(count))
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "b.jsonl").write_text("".join(json.dumps({"text": "abcde"[: 2 + i % 4]}) + "\n" for i in range(20)))
    (tmp_path / "empty.toml").touch()
    run_job(f"--data.path={data} --validation.sets.a=a.jsonl --validation.sets.b=b.jsonl")
    logged = read_metrics(tmp_path / "run")[-1]
    command = ["evaluate", "empty.toml", "--job.output=run", f"--training.seq_len={SEQ_LEN}", "--json"]
    for names in ("ab", "b"):
        sets = [f"--validation.sets.{name}={name}.jsonl" for name in names]
        found = json.loads(braid(*command, *sets, status=0, cwd=tmp_path).stdout)
        assert found["validation_loss/b"] == pytest.approx(logged["validation_loss/b"], abs=1e-5)
    assert "set data.path" in braid(*command, *sets, "--validation.fraction=0.1", status=2, cwd=tmp_path).stderr

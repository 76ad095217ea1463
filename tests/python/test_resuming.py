"""A resumed run is the same run, or the user has asked for the change."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import losses, read_metrics, saved_steps, snapshot

ALLOW = "--job.allow_changes true"


@pytest.fixture
def first_loss(braid, run_job, tmp_path):
    """first_loss(step, tokens, options) is the loss of the run's weights of that step on the start of `tokens`."""

    def measure(step, tokens, options=""):
        np.save(tmp_path / "probe.npy", tokens)
        job = f"--model.path run/checkpoints/step-{step} --data.path probe.npy --data.shuffle false"
        run_job(f"{job} --job.output probe --training.steps 1 --checkpoint.interval 0 {options}")
        return read_metrics(tmp_path / "probe")[0]["loss"]

    return measure


def test_each_setting_that_changes_the_numbers_is_named_in_one_refusal(run_job, tmp_path):
    model = "--model.architecture gpt2 --model.positions 16"
    first = {"model.dropout": 0, "optimizer.lr": 0.01, "optimizer.decay_end": 50, "job.seed": 3}
    first |= {"training.seq_len": 16, "training.global_batch": 3, "training.max_norm": 2, "data.shuffle": "false"}
    first |= {"optimizer.warmup_steps": 1, "optimizer.beta1": 0.5, "training.dtype": "bfloat16", "model.norm_eps": 0.1}
    run_job(f"{model} --optimizer.decay cosine " + " ".join(f"--{key} {value}" for key, value in first.items()))
    # The checkpoint alone must know.
    (tmp_path / "run" / "resolved.toml").unlink()
    before = snapshot(tmp_path / "run")
    for steps in (4, 6):
        others = f"{model} --optimizer.decay cosine --training.dtype float32 --training.steps {steps}"
        (line,) = run_job(others, status=2).stderr.splitlines()
        assert all(key in line for key in [*first, "job.allow_changes"]), line
    assert snapshot(tmp_path / "run") == before

    output = run_job(f"{model} --optimizer.decay cosine --training.steps 6 {ALLOW}").stdout
    assert "optimizer.lr from 0.01 to 0.0008" in output
    run_job(f"{model} --optimizer.decay cosine --training.steps 7")
    assert len(read_metrics(tmp_path / "run")) == 7


def test_layout_length_validation_and_logging_may_always_change(run_job, tmp_path):
    run_job("--optimizer.decay linear")
    options = "--parallel.pp 2 --training.microbatch 1 --training.recompute full --metrics.tensorboard false"
    options += " --validation.path job.toml --trace.interval 2 --checkpoint.async true --job.max_restarts 1"
    output = run_job(f"--optimizer.decay linear --training.steps 8 {options}").stdout
    assert "Changed: training.steps from 4 to 8." in output
    assert "The learning rate was 0.0002 at step 4, where the new schedule has 0.0005." in output
    assert "validation_loss" in read_metrics(tmp_path / "run")[-1]


def test_a_resumed_run_keeps_its_dtype_and_a_reproducible_one_its_microbatch(run_job, tmp_path):
    first = "--training.reproducible true --training.dtype bfloat16 --training.microbatch 3"
    run_job(f"{first} --training.steps 6 --job.output unbroken")
    run_job(first)
    assert "bfloat16" in run_job("--training.reproducible true --training.steps 6").stdout
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "unbroken"))


def test_other_words_for_the_same_run_are_the_same_run(braid, run_job, tmp_path):
    run_job("--optimizer.decay linear --optimizer.decay_end 6 --training.steps 6 --job.output unbroken")
    run_job("--optimizer.decay linear --optimizer.decay_end 6")
    (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "text").rename(tmp_path / "renamed")
    run_job(
        "--optimizer.decay linear --optimizer.decay_end 6 --training.steps 5 --job.output moved --data.path renamed"
    )
    braid("prepare", "renamed", "-o", "tokens.npy", status=0, cwd=tmp_path)
    run_job("--optimizer.decay linear --training.steps 6 --job.output moved --data.path tokens.npy --model.ffn 48")
    assert losses(read_metrics(tmp_path / "moved")) == losses(read_metrics(tmp_path / "unbroken"))


@pytest.mark.parametrize("name", ["text", "tokens.npy", "tokens.mask.npy"])
def test_one_late_byte_is_other_data_even_with_the_same_size_and_time(run_job, tmp_path, name):
    np.save(tmp_path / "tokens.npy", np.full(200_000, 7, np.uint8))
    np.save(tmp_path / "tokens.mask.npy", np.ones(200_000, np.uint8))
    data = "--data.path " + name.replace(".mask", "")
    run_job(data)
    file, before = tmp_path / name, snapshot(tmp_path / "run")
    contents, times = bytearray(file.read_bytes()), file.stat()
    contents[-2] ^= 1
    with file.open("r+b") as opened:
        opened.write(contents)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    for steps in (4, 5):
        assert "data.path" in run_job(f"{data} --training.steps {steps}", status=2).stderr
    assert snapshot(tmp_path / "run") == before


def test_a_late_element_of_the_first_weights_makes_another_model(braid, run_job, tmp_path):
    run_job("--job.output base")
    braid("export", "base", "model", status=0, cwd=tmp_path)
    run_job("--model.path model")
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    run_job("--model.path copy --training.steps 5")
    original = (tmp_path / "copy" / "model.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(original[:8], "little")
    tensors = json.loads(original[8:header_end])
    # The lowest bit of the last element, in the model's first tensor and in its last.
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights = bytearray(original)
        weights[header_end + tensors[name]["data_offsets"][1] - 4] ^= 1
        (tmp_path / "copy" / "model.safetensors").write_bytes(weights)
        assert "other first weights" in run_job(f"--model.path copy --training.steps 6 {ALLOW}", status=2).stderr
    assert "model.path, which this job lacks" in run_job("--training.steps 6", status=2).stderr


@pytest.mark.parametrize("name", ["big.txt", "big.npy"])
def test_a_resume_does_not_read_the_corpus_again(run_job, tmp_path, name):
    def bytes_read_by(options):
        def total():
            with open("/proc/self/io") as counters:
                return int(counters.readline().split()[1])

        before = total()
        run_job(f"--data.path {name} {options}")
        return total() - before

    size = 30_000_000
    (tmp_path / name).write_bytes(b"a" * size) if name == "big.txt" else np.save(tmp_path / name, np.ones(size, "u1"))
    assert bytes_read_by("") > size
    assert bytes_read_by("--training.steps 5") < size / 10
    # It may have changed, so it is hashed. It has not, so it is not tokenised.
    tokens = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/tokens/*")}
    os.utime(tmp_path / name)
    assert bytes_read_by("--training.steps 6") > size
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/tokens/*")} == tokens


def test_a_damaged_token_file_of_the_runs_own_is_made_again(run_job, tmp_path):
    run_job()
    (file,) = (tmp_path / "run" / "tokens").iterdir()
    whole = file.read_bytes()
    for steps, damaged in ((5, whole[:500] + b"?" + whole[501:]), (6, whole[:500])):
        file.write_bytes(damaged)
        run_job(f"--training.steps {steps}")
        assert file.read_bytes() == whole


def test_new_data_starts_at_its_beginning(run_job, first_loss, tmp_path):
    run_job("--data.shuffle false")
    tokens = np.random.default_rng(0).integers(0, 256, 1000)
    np.save(tmp_path / "new.npy", tokens)
    assert "beginning" in run_job(f"--data.shuffle false --data.path new.npy --training.steps 5 {ALLOW}").stdout
    assert read_metrics(tmp_path / "run")[4]["loss"] == first_loss(4, tokens)


def test_a_new_length_continues_at_the_same_token_in_this_start_and_the_next(run_job, first_loss, tmp_path):
    tokens = np.random.default_rng(0).integers(0, 256, 1000)
    np.save(tmp_path / "all.npy", tokens)
    job = "--data.shuffle false --data.path all.npy --checkpoint.keep 0"
    run_job(job)
    assert "same token of its epoch, 128" in run_job(f"{job} --training.seq_len 5 --training.steps 5 {ALLOW}").stdout
    run_job(f"{job} --training.seq_len 5 --training.steps 6")
    expected = [first_loss(step, tokens[start:], "--training.seq_len 5") for step, start in ((4, 128), (5, 148))]
    assert losses(read_metrics(tmp_path / "run"))[4:] == expected


def damage_checkpoint(folder, step):
    (shard,) = folder.glob(f"run/checkpoints/step-{step}/*.safetensors")
    contents = bytearray(shard.read_bytes())
    contents[len(contents) // 2] ^= 1
    shard.write_bytes(contents)


def test_after_a_damaged_checkpoint_the_job_is_compared_with_the_one_before(run_job, tmp_path):
    run_job()
    changed = "--data.path job.toml --training.steps 5"
    run_job(f"{changed} {ALLOW}")
    expected = losses(read_metrics(tmp_path / "run"))
    damage_checkpoint(tmp_path, 5)
    assert "data.path" in run_job(changed, status=2).stderr
    assert "checkpoint of step 4" in run_job(f"{changed} {ALLOW}").stdout
    assert losses(read_metrics(tmp_path / "run")) == expected
    assert saved_steps(tmp_path / "run") == [4, 5]


def test_after_a_damaged_checkpoint_a_reproducible_job_keeps_the_microbatch_that_it_was_built_for(run_job, tmp_path):
    job = "--training.reproducible true --training.global_batch 4"
    run_job(f"{job} --training.microbatch 1")
    run_job(f"{job} --training.microbatch 2 --training.steps 5")
    expected = losses(read_metrics(tmp_path / "run"))
    damage_checkpoint(tmp_path, 5)
    assert "training.microbatch from 1 to 2" in run_job(f"{job} --training.steps 5").stdout
    assert losses(read_metrics(tmp_path / "run")) == expected


def test_the_job_files_dropout_holds_beside_a_model_on_the_command_line(braid, run_job, tmp_path):
    run_job("--model.architecture gpt2 --job.output base")
    job = (tmp_path / "job.toml").read_text()
    (tmp_path / "job.toml").write_text(job.replace("dim = 16", "dim = 16, dropout = 0"))
    assert "--model.path replaces the job file's model.dim, model.heads" in run_job("--model.path base").stderr
    run_job("--model.path base --model.dropout 0 --job.output without")
    run_job("--model.path base --model.dropout 0.1 --job.output with")
    ours, without, with_dropout = (losses(read_metrics(tmp_path / run)) for run in ("run", "without", "with"))
    assert ours == without != with_dropout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--optimizer.decay cosine --optimizer.warmup_steps 3 --optimizer.decay_steps 3", "3 + 3 = 6 steps"),
        ("--optimizer.decay linear --optimizer.decay_steps 5", "training.steps is 4"),
        ("--optimizer.decay linear --optimizer.warmup_steps 3 --optimizer.decay_end 2", "decay_end = 2"),
        ("--optimizer.decay_steps 2", "set optimizer.decay"),
    ],
)
def test_a_decay_that_cannot_be_followed_is_refused_with_the_arithmetic(run_job, tmp_path, options, words):
    assert words in run_job(options, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_decay_end_that_was_set_does_not_follow_a_longer_run_unasked(run_job):
    run_job("--optimizer.decay cosine --optimizer.decay_end 4")
    assert "decay_end from 4 to 8" in run_job("--optimizer.decay cosine --training.steps 8", status=2).stderr


def test_a_run_that_ends_within_its_warm_up_says_so(run_job):
    assert "never decays" in run_job("--optimizer.decay cosine --optimizer.warmup_steps 10").stderr


def test_the_permission_to_change_is_not_passed_on_in_resolved_toml(braid, run_job, tmp_path):
    run_job()
    run_job(f"--optimizer.lr 0.1 --training.steps 5 {ALLOW}")
    assert "optimizer.lr" in braid("train", tmp_path / "run" / "resolved.toml", "--optimizer.lr=1", status=2).stderr


def test_a_job_of_thousands_of_listed_files_resumes(braid, run_job, tmp_path):
    names = [f"shard.{number}.a.b.c.txt" for number in range(1000)]
    for name in names:
        (tmp_path / name).write_text(name)
    run_job("--data.path " + ",".join(names))
    assert "step 4 already" in braid("train", tmp_path / "run" / "resolved.toml", status=0).stdout


@pytest.mark.parametrize("model", ["--model.kv_heads 1", "--model.architecture gpt2 --model.dropout 0.1"])
def test_reproducible_mode_gives_the_same_bits_with_any_number_of_threads(run_job, tmp_path, model):
    job = f"{model} --training.reproducible true --model.dim 64 --training.microbatch 1 --training.seq_len 200"
    layouts = ["", "--parallel.dp_shard 2", *(f"--parallel.threads {threads}" for threads in (1, 2, 3))]
    numbers = []
    for index, layout in enumerate(layouts):
        run_job(f"{job} {layout} --training.global_batch 2 --job.output run-{index}")
        numbers.append([(step["loss"], step["grad_norm"]) for step in read_metrics(tmp_path / f"run-{index}")])
    assert len(numbers[0]) == 4
    assert numbers == [numbers[0]] * len(layouts)

"""braid plan. How near its predictions are is for ./run bench plan to show."""

import json
import tomllib

import pytest
from conftest import ROOT, read_metrics

H100 = ROOT / "configs" / "hardware" / "h100.toml"


@pytest.fixture
def plan(braid, tmp_path):
    """plan(options) returns the predictions for a large Llama on H100s."""
    (tmp_path / "large.toml").write_text("model.flavour = '8B'\ntraining = {seq_len = 8192, dtype = 'bfloat16'}")

    def run(options, status=0):
        process = braid("plan", tmp_path / "large.toml", "--hardware", H100, "--json", *options.split(), status=status)
        return json.loads(process.stdout) if status == 0 else process.stderr

    return run


def test_the_flags_of_each_layout_run_and_its_memory_is_near_the_prediction(braid, small_job, tmp_path):
    job = [small_job[2], "--model.flavour=debug", "--training.seq_len=128", "--training.global_batch=8"]
    layouts = json.loads(braid("plan", *job, "--ranks=2", "--plan.count=3", "--json", status=0).stdout)
    speeds = [layout["tokens_per_second"] for layout in layouts]
    assert len(speeds) == 3
    assert speeds == sorted(speeds, reverse=True)
    for number, layout in enumerate(layouts):
        output = tmp_path / f"run-{number}"  # In a shared folder, the later jobs would find the run finished.
        process = braid("train", *job, *layout["flags"], "--training.steps=2", f"--job.output={output}", status=0)
        assert "2 ranks" in process.stdout
        assert read_metrics(output)[-1]["peak_memory_mb"] == pytest.approx(layout["peak_memory_mb"], rel=0.15)


def test_auto_takes_a_layout_and_keeps_what_the_command_line_sets(braid, small_job, tmp_path):
    process = braid(*small_job[1:], "--parallel.auto=4", "--parallel.pp=2", "--training.steps=2", status=0)
    assert "4 ranks: pp 2" in process.stdout
    assert tomllib.loads((tmp_path / "run" / "resolved.toml").read_text())["parallel"]["auto"] == 0


def test_less_memory_costs_speed_until_nothing_fits(plan):
    roomy, tight = (plan(f"--ranks 8 --memory {limit}")[0] for limit in ("95GiB", "35.9gib"))
    assert tight["peak_memory_mb"] <= 36 * 1024 < roomy["peak_memory_mb"]
    assert tight["tokens_per_second"] < roomy["tokens_per_second"]
    assert "the leanest takes" in plan("--ranks 8 --memory 4GB", status=2)


def test_405b_on_16384_gpus(plan):
    layouts = plan("--model.flavour 405B --ranks 16384 --training.global_batch 2048")
    flops = 6 * 405e9 * layouts[0]["tokens_per_second"] / 16384
    assert 200e12 < flops < 600e12
    assert all(layout["peak_memory_mb"] <= 95 * 1024 for layout in layouts)


def degrees_of(layout):
    flags = dict(flag.removeprefix("--parallel.").split("=") for flag in layout["flags"])
    return {axis: int(flags.get(axis, 1)) for axis in ("pp", "dp_replicate", "dp_shard", "cp", "tp", "ep")}


def test_deepseek_v3_on_2048_gpus_divides_its_experts(plan):
    layouts = plan("--model.flavour deepseek-v3 --ranks 2048 --training.global_batch 15360 --training.seq_len 4096")
    flops = 6 * 37e9 * layouts[0]["tokens_per_second"] / 2048
    assert 100e12 < flops < 500e12
    assert all(layout["peak_memory_mb"] <= 95 * 1024 and degrees_of(layout)["ep"] >= 8 for layout in layouts)


def test_one_long_sample_is_divided_by_context_parallelism(plan):
    best = degrees_of(plan("--ranks 64 --training.global_batch 1 --training.seq_len 1048576")[0])
    assert best["cp"] >= 8
    assert best["dp_replicate"] == best["dp_shard"] == 1


@pytest.mark.parametrize(
    "options",
    [
        "--model.flavour=debug --parallel.cp=2 --training.seq_len=1024 --training.global_batch=1",
        "--model.architecture=mixtral --model.dim=256 --model.layers=2 --model.heads=4 --model.experts=16"
        " --parallel.ep=2 --parallel.cp=1 --training.seq_len=128 --training.global_batch=8",
    ],
    ids=["cp", "ep"],
)
def test_the_memory_of_a_run_with_cp_or_ep_is_near_the_prediction(braid, tmp_path, options):
    (tmp_path / "data.toml").write_text(f"data.path = '{ROOT}/docs/architecture.md'\njob.output = 'run'")
    job = [tmp_path / "data.toml", *options.split()]
    (layout,) = json.loads(braid("plan", *job, "--ranks=2", "--plan.count=1", "--json", status=0).stdout)
    braid("train", *job, *layout["flags"], "--training.steps=2", "--checkpoint.interval=0", status=0)
    assert read_metrics(tmp_path / "run")[-1]["peak_memory_mb"] == pytest.approx(layout["peak_memory_mb"], rel=0.15)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "--ranks N"),
        ("--ranks 8 --memory lots", "16GB"),
        ("--ranks 8 --memory 8XB", "16GB"),
        ("--ranks 8 --memory 8", "16GB"),
        ("--ranks 8 --parallel.pp 3", "command line"),
        ("--ranks 8 --parallel.ep 2", "has none"),
        ("--ranks 8 --parallel.cp 4 --parallel.tp 4", "the command line's parallel.cp, parallel.tp"),
    ],
)
def test_a_bad_request_is_refused(plan, options, words):
    assert words in plan(options, status=2)


def test_a_bad_hardware_file_is_refused_by_line(braid, small_job, tmp_path):
    (tmp_path / "mine.toml").write_text(H100.read_text().replace("ranks_per_host", "rank_per_host"))
    process = braid("plan", small_job[2], "--ranks=8", "--hardware", tmp_path / "mine.toml", status=2)
    assert "mine.toml:6: unknown key 'rank_per_host'; did you mean 'ranks_per_host'" in process.stderr

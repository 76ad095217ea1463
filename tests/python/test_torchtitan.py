"""Job files of each version of torchtitan."""

import json
import math
import tomllib

import numpy as np
import pytest
from conftest import ROOT, read_metrics
from tokenizers import Tokenizer, models
from tokenizers.pre_tokenizers import ByteLevel

SMALL = "--model.layers 1 --training.dtype float32"
QWEN = "--model.name qwen3 --model.flavor debugmodel_moe"
EP = "--parallelism.expert_parallel_degree"
OF_2024 = """
job = {dump_folder = "run", description = "old"}
model = {name = "llama3", flavor = "debugmodel", norm_type = "fused_rmsnorm", tokenizer_path = "gone.model"}
training = {batch_size = 2, seq_len = 8, warmup_steps = 2, steps = 6, data_parallel_degree = -1, fp8_linear = ""}
checkpoint = {enable_checkpoint = false, interval = 5}
"""
OF_0_1 = """
job = {dump_folder = "run", print_args = false, use_for_integration_test = true}
model = {name = "llama3", flavor = "debugmodel", tokenizer_path = "gone.model"}
lr_scheduler = {warmup_steps = 2, decay_ratio = 0.8, decay_type = "linear", lr_min = 0.2}
training = {local_batch_size = 2, seq_len = 8, steps = 6, compile = false, seed = 7}
checkpoint = {enable_checkpoint = true, interval = 4, last_save_model_weights_only = false}
float8 = {enable_fsdp_float8_all_gather = false, filter_fqns = ["output"]}
"""
OF_2026 = """
job.dump_folder = "run"
model = {flavor = "debugmodel", hf_assets_path = "gone"}
lr_scheduler = {warmup_steps = 2, decay_ratio = 0.5, decay_type = "cosine", min_lr_factor = 0.1}
training = {local_batch_size = 3, seq_len = 8, steps = 10, dataset = "c4"}
parallelism = {data_parallel_shard_degree = -1, pipeline_parallel_schedule = "Interleaved1F1B"}
compile = {enable = true, components = ["model"]}
quantize.linear.float8.filter_fqns = ["output"]
"""


@pytest.fixture
def train(braid, tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(2048, size=5000))

    def run(text, options="", status=0, before=()):
        (tmp_path / "titan.toml").write_text(text)
        command = ["train", "titan.toml", "--data.path=tokens.npy", *options.split()]
        return braid(*before, *command, cwd=tmp_path, status=status)

    return run


def resolved(folder):
    return tomllib.loads((folder / "run" / "resolved.toml").read_text())


def rates(folder):
    return [step["lr"] / 8e-4 for step in read_metrics(folder / "run")]


def notice(process, words):
    (line,) = [line for line in process.stderr.splitlines() if words in line]
    return line


def saved_steps(folder):
    return sorted(path.name for path in (folder / "run").glob("checkpoints/step-*"))


def test_a_file_of_2024(train, tmp_path):
    process = train(OF_2024)
    assert notice(process, "is read as").endswith("torchtitan of May 2024")
    assert notice(process, "no bearing").endswith("here: job.description")
    assert rates(tmp_path) == pytest.approx([1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4])
    job = resolved(tmp_path)
    assert (job["model"]["layers"], job["training"]["dtype"]) == (2, "float32")
    assert job["optimizer"]["decay_vectors"]
    assert saved_steps(tmp_path) == ["step-6"]


def test_a_file_of_version_0_1(train, tmp_path):
    process = train(OF_0_1, "--training.mixed_precision_param float32")
    assert notice(process, "is read as").endswith("torchtitan 0.1")
    assert "dropped" not in process.stderr
    assert rates(tmp_path) == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    job = resolved(tmp_path)
    assert (job["model"]["layers"], job["job"]["seed"], job["checkpoint"]["keep"]) == (6, 7, 10)
    assert saved_steps(tmp_path) == ["step-4", "step-6"]


@pytest.mark.parametrize(("text", "expected"), [(OF_2024, [1 / 10, 2 / 10]), (OF_0_1, [1 / 2, 1])], ids=["2024", "0.1"])
def test_a_run_that_is_shorter_than_its_warm_up(train, tmp_path, text, expected):
    train(text, f"--training.warmup_steps 9 --training.steps 2 --checkpoint.interval 0 {SMALL}")
    assert rates(tmp_path) == pytest.approx(expected)
    assert not saved_steps(tmp_path)


@pytest.mark.parametrize(
    ("text", "vocabulary", "bos"),
    [(OF_2024, 258, "<s>"), (OF_0_1, 258, "<s>"), (OF_2026, 2048, "<s>"), (OF_2026, 2048, None)],
    ids=["2024", "0.1", "0.2", "no BOS"],
)
def test_each_document_begins_with_the_bos_token_if_there_is_one(train, tmp_path, text, vocabulary, bos):
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["</s>", *[bos] * bool(bos)])
    (tmp_path / "assets").mkdir()
    tokenizer.save(str(tmp_path / "assets" / "tokenizer.json"))
    (tmp_path / "assets" / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos, "eos_token": "</s>"}))
    documents = [f"document {i}" for i in range(9)]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))

    train(text, f"--data.path text.jsonl --data.tokenizer assets --training.steps 1 {SMALL}")
    (tokens,) = (tmp_path / "run" / "tokens").glob("*.npy")
    assert np.load(tokens).tolist() == tokenizer.encode("".join(f"{bos or ''}{text}</s>" for text in documents)).ids
    assert resolved(tmp_path)["model"]["vocabulary"] == vocabulary


def test_cpu_offload_is_the_optimisers_and_is_named_where_it_has_no_effect(train, tmp_path):
    process = train(OF_0_1, f"{SMALL} --training.enable_cpu_offload --job.device cpu")
    assert resolved(tmp_path)["optimizer"]["offload"]
    assert "no effect on the CPU" in notice(process, "optimizer.offload")


def test_what_is_switched_on_and_not_done_is_named_as_dropped(train):
    on = [
        "metrics.enable_wandb",
        "training.gc_debug",
        "checkpoint.last_save_in_hf",
        "profiling.enable_memory_snapshot",
        "quantize.linear.float8.emulate",
    ]
    options = f"--checkpoint.export_dtype bfloat16 --debug.no-deterministic --training.steps 1 {SMALL}"
    process = train(OF_2026, " ".join(f"--{key}" for key in on) + " " + options)
    dropped, without_bearing = notice(process, "dropped"), notice(process, "no bearing")
    for key in (*on, "compile.enable", "checkpoint.export_dtype"):
        assert key in dropped
        assert key not in without_bearing
    assert "debug.deterministic" in without_bearing


def test_all_refused_and_unknown_keys_are_listed_at_once(train):
    text = OF_0_1 + "optimizer = {name = 'Adam', lrr = 1}\nfault_tolerance.enable = true"
    head, *faults = train(text, "--model.converters float8 --compile.enabel 1", status=2).stderr.splitlines()
    assert "5 settings" in head
    assert "torchtitan 0.1" in head
    keys = ["fault_tolerance.enable", "model.converters", "optimizer.name", "compile.enabel", "optimizer.lrr"]
    assert all(key in fault for key, fault in zip(keys, faults, strict=True))


def test_a_file_of_2026_with_options_of_both_generations(train, tmp_path):
    options = (
        "--experimental.pipeline_parallel_degree 3 --experimental.pipeline_parallel_split_points layers.2,layers.4"
    )
    process = train(OF_2026, options + " --training.tensor_parallel_degree 2 --checkpoint.enable --compile.no-enable")
    assert "pp 3 x dp_replicate 1 x dp_shard 1 x tp 2; Interleaved1F1B, cut before layers.2,layers.4" in process.stdout
    assert notice(process, "is read as").endswith("torchtitan 0.2")
    keys = ("compile.enable", "quantize.linear.float8.filter_fqns", "training.dataset")
    assert all(key in notice(process, "no bearing") for key in keys)
    falling = [0.1 + 0.9 * (1 + math.cos(math.pi * k / 5)) / 2 for k in range(5)]
    assert rates(tmp_path) == pytest.approx([0.5, 1, 1, 1, 1, *falling])
    assert (tmp_path / "run" / "checkpoints" / "step-10").exists()


@pytest.mark.parametrize("text", [OF_2024, OF_0_1, OF_2026], ids=["2024", "0.1", "0.2"])
def test_the_local_batch_is_one_microbatch_and_version_0_2_scales_rope(braid, train, tmp_path, text):
    train(text, f"--training.steps 1 --training.seq_len 600 {SMALL}")
    assert resolved(tmp_path)["training"]["microbatch"] == (3 if text == OF_2026 else 2)
    braid("export", "run", "out", cwd=tmp_path, status=0)
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    exported = json.loads((tmp_path / "out" / "config.json").read_text())
    assert exported["rope_scaling"] == (scaling | {"rope_type": "llama3"} if text == OF_2026 else None)


def test_the_remaining_ranks_are_the_launchers_and_each_has_a_local_batch(train, bin_dir, tmp_path):
    train(OF_2026, "--training.steps 1", before=["launch", "-n", 2, "--", bin_dir / "braid"])
    job = resolved(tmp_path)
    assert (job["parallel"]["dp_shard"], job["training"]["global_batch"], job["training"]["dtype"]) == (
        2,
        6,
        "bfloat16",
    )


def test_context_parallel_ranks_are_not_among_the_remaining_ones_and_share_a_local_batch(train, bin_dir, tmp_path):
    options = "--parallelism.context_parallel_degree 2 --parallelism.context_parallel_rotate_method alltoall"
    options += f" --parallelism.context_parallel_load_balancer headtail {EP} 2 --training.steps 1 --model.layers 1"
    process = train(OF_2026, options, before=["launch", "-n", 2, "--", bin_dir / "braid"])
    job = resolved(tmp_path)
    assert [job["parallel"][key] for key in ("dp_shard", "cp", "ep")] == [1, 2, 1]
    assert (job["training"]["global_batch"], job["training"]["dtype"]) == (3, "bfloat16")
    assert "rotate_method = alltoall" in notice(process, "dropped")
    assert "load_balancer" in notice(process, "no bearing")
    assert "expert_parallel_degree" in notice(process, "without experts")


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (f"{QWEN} --model.layers 1", f"{EP} 4"),
        (
            "--model.name deepseek_v3 --model.flavour deepseek-v3 --model.layers 2",
            f"{EP} 2 --parallelism.expert_tensor_parallel_degree 2",
        ),
    ],
    ids=["qwen3", "deepseek_v3"],
)
def test_a_mixture_of_experts_gives_each_rank_torchtitans_share_of_them(train, tmp_path, model, layout):
    options = "--parallelism.tensor_parallel_degree 2 --parallelism.data_parallel_shard_degree 2 --model.expert_ffn 8"
    process = train(OF_2026, f"{model} {layout} {options} --training.steps 1 --training.dtype float32")
    job = resolved(tmp_path)
    assert [job["parallel"][key] for key in ("dp_shard", "tp", "ep")] == [2, 2, 2]
    assert (job["model"]["dim"], job["model"]["balance_loss"]) == (256, 0)
    assert ("becomes parallel.ep = 2" in process.stderr) == ("qwen3" in model)


def test_a_plan_replaces_the_expert_degrees_of_the_file(train, tmp_path):
    text = "job.dump_folder = 'run'\n"
    text += "training = {local_batch_size = 2, seq_len = 8, steps = 1, mixed_precision_param = 'float32'}\n"
    text += "parallelism = {tensor_parallel_degree = 4, expert_parallel_degree = 2, expert_tensor_parallel_degree = 4}"
    hardware = f"--plan.hardware {ROOT}/configs/hardware/h100.toml"
    train(text, f"{QWEN} --model.layers 1 --model.expert_ffn 8 --parallel.auto 2 {hardware}")
    assert resolved(tmp_path)["parallel"]["tp"] <= 2


def test_a_plan_keeps_its_options_and_the_dtype_that_it_planned_for(train, tmp_path):
    options = "--parallel.auto 2 --activation-checkpoint.mode full --training.seq-len 4 --training.steps 1"
    train(OF_2024, f"{options} --plan.hardware {ROOT}/configs/hardware/h100.toml")
    training = resolved(tmp_path)["training"]
    assert [training[key] for key in ("recompute", "seq_len", "dtype", "global_batch")] == ["full", 4, "bfloat16", 4]


def test_options_that_need_checkpoints_say_so_without_them(train, tmp_path):
    options = "--checkpoint.no-enable --checkpoint.interval 1 --checkpoint.initial_load_path gone --training.steps 2"
    notices = train(OF_2026, f"{options} {SMALL}").stderr
    assert "loaded only with checkpoint.enable" in notices
    assert "checkpoints are off" in notices
    assert saved_steps(tmp_path) == ["step-2"]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (OF_2024.replace('"fused_rmsnorm"', '"layernorm"'), "", ["titan.toml:3", "model.norm_type", "rmsnorm"]),
        (OF_2026, "--model.converters float8", ["model.converters", "would change the result"]),
        (OF_2026, "--model.name llama4", ["model.name", "llama4", "deepseek_v3"]),
        (OF_2026, "--model.name qwen3 --model.flavor 70B", ["model.flavor", "30B-A3B"]),
        (OF_2026, "--model.name deepseek_v3", ["debugmodel", "softmax", "--model.flavour deepseek-v3"]),
        (OF_2026, f"{QWEN} --debug.moe_force_load_balance", ["moe_force_load_balance", "set it to false"]),
        (OF_2026, f"{QWEN} --parallelism.expert_tensor_parallel_degree 2", ["must be 1 or tensor_parallel_degree"]),
        (OF_2026, f"{QWEN} {EP} 3 --parallelism.tensor_parallel_degree 2", ["degree = 3 must be a multiple of"]),
        (OF_2026, "--data.path titan.toml", ["gone", "--data.tokenizer"]),
        (OF_2026 + "optimizer.lrr = 1", "", ["titan.toml:9", "optimizer.lr"]),
        (OF_2024, "--training.tensor_paralel_degree 2", ["did you mean 'training.tensor_parallel_degree'"]),
        (OF_2026, "--parallelism.pipeline-parallel-schedule 1F2B", ["1F2B", "1F1B"]),
        ("model.dim = 8", "--activation_checkpoint.mode full", ["the job file is braid's"]),
    ],
)
def test_what_would_change_the_result_is_refused(train, text, options, words):
    (line,) = train(text, options, status=2).stderr.splitlines()
    assert all(word in line for word in words), line


def test_a_file_with_an_lr_scheduler_is_not_of_2024_whatever_else_it_has(train, tmp_path):
    text = "job.dump_folder = 'run'\nlr_scheduler.warmup_steps = 2\ncheckpoint.enable_checkpoint = true\n"
    process = train(text + "training = {batch_size = 1, steps = 1, seq_len = 4}")
    assert notice(process, "is read as").endswith("torchtitan 0.1")
    assert (resolved(tmp_path)["model"]["layers"], resolved(tmp_path)["optimizer"]["warmup_steps"]) == (6, 1)

"""The benchmark is fair only if braid and the peer do the same work in every layout."""

import multiprocessing
import re
import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest
from conftest import read_metrics, wait_until

from bench import experts, fine_tuning, precision, resnet, runs, tables
from bench.__main__ import PROGRAMS, parse_options
from bench.experts_job import PeerSetting
from bench.limit import Limit
from bench.trl_job import TrlSetting
from bench.workloads import DTYPES, LAYOUTS, WORKLOADS, Job, Setting, Workload, peer_settings

TINY = Workload("tiny", 16, 8, 4, 2, ffn=24, vocabulary=32, seq_len=8, global_batch=8, microbatch=2)


def export_first_weights(braid, workload, folder, trainer=runs.braid, layout="threads"):
    """Those that braid starts from: what it has after a step that changes nothing."""
    job = Job(workload, LAYOUTS[layout], Setting(4), steps=1)
    runs.write_tokens(job, folder)
    (command,) = trainer(job, folder)
    braid(*command[1:], "--optimizer.lr=0", "--checkpoint.interval=1", status=0)
    braid("export", folder / "run", folder / "model", status=0)
    return folder / "model" / "model.safetensors"


@pytest.fixture(scope="module")
def first_weights(braid, tmp_path_factory):
    return export_first_weights(braid, TINY, tmp_path_factory.mktemp("weights"))


def curves(metrics):
    return [step[key] for step in metrics for key in ("loss", "grad_norm")]


@pytest.fixture
def run_forked_peer(monkeypatch, tmp_path):
    """run_forked_peer(job) returns the peer's metrics. The ranks are forks of a process that has imported PyTorch."""
    for name, value in runs.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.peer_layouts", "torch._dynamo"])

    def run(job, trainer=runs.peer):
        runs.write_tokens(job, tmp_path)
        ranks = [context.Process(target=run_module, args=command[2:]) for command in trainer(job, tmp_path)]
        for rank in ranks:
            rank.start()
        try:
            wait_until(lambda: any(rank.exitcode for rank in ranks) or not any(rank.is_alive() for rank in ranks), 120)
            assert [rank.exitcode for rank in ranks] == [0] * len(ranks)
        finally:
            for rank in ranks:
                rank.kill()
        return read_metrics(tmp_path / "run")

    return run


def run_module(name, *arguments):
    """Does what `python -m NAME ARGUMENTS` does."""
    sys.argv[1:] = arguments
    runpy.run_module(name, run_name="__main__")


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ("threads", Setting(8)),
        ("ddp", Setting(2)),
        ("fsdp", Setting(2)),
        ("threads", Setting(8, onednn=True)),
        ("tp", Setting(4)),
        ("tp", Setting(8, sequence_parallel=True)),
        ("1f1b", Setting(2, split=(5, 3))),
        ("interleaved", Setting(2, split=(3, 2, 2, 1))),
        ("zbv", Setting(2, split=(2, 3, 2, 1))),
    ],
    ids=str,
)
def test_the_peer_and_braid_train_alike_from_the_same_weights(first_weights, run_forked_peer, layout, setting):
    job = Job(TINY, LAYOUTS[layout], setting, steps=3, weights=first_weights)
    ours = curves(runs.run(runs.braid, job).metrics)
    assert len(ours) == 6
    # Importing PyTorch takes longer than the training, so only one layout starts the peer as the benchmark does.
    theirs = runs.run(runs.peer, job).metrics if layout == "ddp" else run_forked_peer(job)
    assert curves(theirs) == pytest.approx(ours, rel=1e-5)


def test_the_peer_and_braid_train_alike_with_a_tied_head(braid, run_forked_peer, tmp_path_factory):
    tied = replace(TINY, tied=True)
    weights = export_first_weights(braid, tied, tmp_path_factory.mktemp("tied"))
    job = Job(tied, LAYOUTS["fsdp"], Setting(2), steps=3, weights=weights)
    assert curves(run_forked_peer(job)) == pytest.approx(curves(runs.run(runs.braid, job).metrics), rel=1e-5)


def test_transformers_and_braid_train_the_same_mixture_of_experts(braid, run_forked_peer, tmp_path_factory):
    shape = replace(TINY, layers=2)
    weights = export_first_weights(braid, shape, tmp_path_factory.mktemp("routed"), experts.routed, "fsdp")
    job = Job(shape, LAYOUTS["fsdp"], Setting(4), steps=3, weights=weights, model_keys={"balance_loss": 0})
    theirs = run_forked_peer(job, experts.peer(PeerSetting(2, "grouped_mm")))
    assert curves(theirs) == pytest.approx(curves(runs.run(experts.routed, job).metrics), rel=1e-5)


def test_both_sides_round_in_bfloat16(first_weights, run_forked_peer):
    job = Job(TINY, LAYOUTS["ddp"], Setting(2), steps=3, weights=first_weights)
    wide = curves(runs.run(runs.braid, job).metrics)
    narrow = replace(job, dtype="bfloat16")
    for metrics in (runs.run(runs.braid, narrow).metrics, run_forked_peer(narrow)):
        assert curves(metrics) == pytest.approx(wide, rel=2e-2)
        assert curves(metrics) != pytest.approx(wide, rel=1e-5)


def test_the_limit_is_that_of_the_fastest_library():
    limit = Limit(TINY, "float32")
    tokens_per_second = limit.measure()
    (rates,) = limit.rates
    assert {"at::mm", "braid"} <= rates.keys()
    assert tokens_per_second * TINY.flop_per_token == pytest.approx(max(rates.values()))


def test_the_page_has_a_place_for_every_table():
    names = [*PROGRAMS, *(f"{workload} {dtype}" for workload in WORKLOADS for dtype in DTYPES)]
    assert sorted(re.findall(r"<!-- bench (.*) -->", tables.PAGE.read_text())) == sorted(names)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("overheads --rounds 1", "--rounds is for workloads"),
        ("debug kernels --tune", "run kernels without it"),
        ("fine-tuning --only braid", "--only is for workloads"),
        ("debug --no-search", "is for fine-tuning"),
        ("135m zbv", "cannot tie"),
    ],
)
def test_options_that_cannot_apply_are_refused(capsys, arguments, words):
    with pytest.raises(SystemExit):
        parse_options(arguments.split())
    assert words in capsys.readouterr().err


def test_options_choose_what_they_apply_to():
    assert parse_options([]).names == [*WORKLOADS, *PROGRAMS]
    assert parse_options(["--rounds=1"]).names == list(WORKLOADS)
    assert parse_options(["fine-tuning", "--steps=2"]).steps == 2
    assert parse_options(["135m-long", "zbv"]).names == ["135m-long", "zbv"]


def test_bfloat16_follows_float32_over_hundreds_of_steps():
    model = replace(precision.MODEL, dim=32, layers=2, ffn=96, seq_len=64)
    wide, narrow = (np.array(precision.curve(model, dtype)) for dtype in DTYPES)
    assert wide[-50:].mean() < 0.6 * wide[0]
    assert 0 < np.abs(narrow - wide).max() < 0.02


def test_every_split_holds_all_of_the_blocks():
    for workload in WORKLOADS.values():
        for layout in filter(lambda layout: layout.schedule, LAYOUTS.values()):
            assert {sum(setting.split) for setting in peer_settings(workload, layout)} == {workload.layers}


@pytest.fixture(scope="module")
def tiny_chat_job(tmp_path_factory):
    """A model with a token for each byte, and so few chats that one step holds all of them."""
    import tokenizers
    import transformers

    from scripts.make_chats import make_chats, write_chats

    folder = tmp_path_factory.mktemp("chats")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", pad_token="<|pad|>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(folder / "model")
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    write_chats(folder / "chats.parquet", sorted(make_chats(40), key=lambda chat: len(str(chat)))[:3])
    return replace(fine_tuning.chat_job(folder / "chats.parquet", steps=2), model=str(folder / "model"))


@pytest.mark.parametrize(
    ("lora_rank", "setting"), [(0, TrlSetting("single chats")), (4, TrlSetting("packing"))], ids=str
)
def test_trl_and_braid_train_on_the_same_tokens_with_the_same_loss(tiny_chat_job, lora_rank, setting):
    job = replace(tiny_chat_job, lora_rank=lora_rank)
    ours, theirs = fine_tuning.run_braid(job), fine_tuning.run_trl(job, setting)
    # Without training.epochs, braid fills its batch by taking the one sample twice.
    assert ours.metrics[0]["trained_tokens"] == 2 * theirs.metrics[0]["trained_tokens"] > 0
    assert ours.metrics[0]["loss"] == pytest.approx(theirs.metrics[0]["loss"], rel=1e-5)
    assert theirs.peak_memory_mb > 0
    assert fine_tuning.row("LoRA", [(ours, theirs)], setting)["TRL's setting"] == str(setting)


def test_the_search_keeps_an_option_only_if_it_is_faster_and_the_page_remembers_the_choice(monkeypatch, tmp_path):
    def timed(job, setting):
        seconds = (1 if setting.batching == "packing" else 2) * (1.1 if setting.ranks > 1 else 1) - setting.compiled / 2
        return fine_tuning.Measured([{"tokens": 1, "seconds_in_passes": seconds}], 0)

    monkeypatch.setattr(fine_tuning, "run_trl", timed)
    monkeypatch.setattr(runs, "has_bfloat16_products", lambda: False)
    speeds = fine_tuning.search(fine_tuning.chat_job(tmp_path, steps=2))
    fastest = max(speeds, key=speeds.get)
    assert fastest == TrlSetting("packing", compiled=True)

    (tmp_path / "page.md").write_text(tables.PAGE.read_text())
    monkeypatch.setattr(tables, "PAGE", tmp_path / "page.md")
    tables.write_section("fine-tuning", tables.table([{"Training": "LoRA", "TRL's setting": str(fastest)}]))
    assert fine_tuning.recorded_setting("LoRA") == fastest


def test_both_sides_of_the_resnet_benchmark_train_alike(tmp_path):
    own = resnet.braid(tmp_path, ["fast-convolutions"], steps=3, batch=32).losses
    theirs = resnet.peer(tmp_path, ["channels-last"], steps=3).losses
    assert theirs[0] == pytest.approx(own[0], rel=1e-5)
    # Adam's first steps have the size of the rate, also for a gradient whose sign is only rounding.
    assert np.diff(theirs) == pytest.approx(np.diff(own), rel=1e-2)

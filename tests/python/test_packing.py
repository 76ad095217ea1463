"""Packed records, document masks, epochs and `braid inspect`, on tokens that are bytes."""

import json
import random
import re
import struct

import numpy as np
import pytest
import torch
from conftest import losses, read_metrics
from families import load, save_case
from test_families import ALL_AXES, assert_gradients_equal

JOB = """
job.output = "run"
model.path = "model"
data.path = "pairs.jsonl"
training = {epochs = 1, seq_len = 48, global_batch = 4, microbatch = 2, max_norm = 0}
parallel.timeout = 60
"""
# With these options, the run is one step, and AdamW's first moment after it is the gradient.
ONE_STEP = "--training.global_batch 64 --optimizer.lr 0 --optimizer.beta1 0"


def random_pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {field: "".join(rng.choices("abcdefgh", k=rng.randint(2, 20))) for field in ("prompt", "completion")}
        for _ in range(count)
    ]


PAIRS = random_pairs(20)
TRAINED = sum(len(pair["completion"]) + 1 for pair in PAIRS)  # A line end follows each completion.


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def run(braid, tmp_path):
    save_case("llama", tmp_path / "model", vocab_size=256)
    write_lines(tmp_path / "pairs.jsonl", PAIRS)
    (tmp_path / "job.toml").write_text(JOB)
    return lambda command, status=0: braid(*command.split(), status=status, cwd=tmp_path)


def loss_of_records_alone(model, records):
    """`records` are pairs of a record's bytes and the index of the first one that is trained on."""
    total, count = 0, 0
    for text, first in records:
        tokens = torch.tensor(list(text))
        logits = model(tokens[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[first - 1 :], tokens[first:], reduction="sum")
        count += len(tokens) - first
    return total / count


def as_records(pairs):
    return [(f"{pair['prompt']}{pair['completion']}\n".encode(), len(pair["prompt"])) for pair in pairs]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("case", "layout"), [("llama", ""), ("gemma2", ALL_AXES), ("deepseek_v3", "")])
def test_a_packed_step_has_the_gradients_of_its_records_alone_in_transformers(run, tmp_path, case, layout):
    save_case(case, tmp_path / "model", vocab_size=256)
    run(f"train job.toml {ONE_STEP} {layout}")
    model = load(tmp_path / "model")
    assert_gradients_equal(loss_of_records_alone(model, as_records(PAIRS)), model, tmp_path)


@pytest.mark.parametrize("form", ["documents.jsonl", "prepared.npy", "megatron.bin"])
def test_with_a_document_mask_each_part_of_a_document_runs_alone(run, tmp_path, form):
    documents = [text for text, _ in as_records(PAIRS)]
    write_lines(tmp_path / "documents.jsonl", [{"text": text.decode()[:-1]} for text in documents])
    run("prepare documents.jsonl --output prepared.npy")
    ends = np.cumsum([0, *map(len, documents)])
    np.array(list(b"".join(documents)), "<u2").tofile(tmp_path / "megatron.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(documents), len(ends))
    arrays = (np.diff(ends).astype("<i4"), 2 * ends[:-1], np.arange(len(ends)))
    (tmp_path / "megatron.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))

    run(f"train job.toml {ONE_STEP} --data.path {form} --data.document_mask true")
    stream = b"".join(documents)
    samples = [stream[start : start + 49] for start in range(0, len(stream) - 48, 48)]
    parts = [(part, 1) for sample in samples for part in sample.splitlines(keepends=True) if len(part) > 1]
    expected = loss_of_records_alone(load(tmp_path / "model"), parts).item()
    assert losses(read_metrics(tmp_path / "run")) == [pytest.approx(expected, rel=2e-6)]


def test_a_document_mask_is_refused_where_nothing_says_where_documents_end(run, tmp_path):
    np.save(tmp_path / "bare.npy", np.arange(200))
    message = run("train job.toml --data.path bare.npy --data.document_mask true", status=2).stderr
    assert "data.document_mask" in message
    assert "bare.npy" in message
    assert "data.tokenizer" in message


@pytest.mark.parametrize(
    "layout",
    ["--parallel.pp 2 --parallel.schedule ZBVZeroBubble --parallel.dp_replicate 2", "--parallel.dp_shard 3"],
)
def test_epochs_train_on_every_answer_once_and_a_run_can_be_extended_in_another_layout(run, tmp_path, layout):
    run("train job.toml --training.epochs 3 --job.output whole")
    whole = read_metrics(tmp_path / "whole")
    steps = len(whole) // 3
    assert [sum(step["trained_tokens"] for step in whole[i * steps :][:steps]) for i in range(3)] == [TRAINED] * 3
    assert whole[steps - 1]["tokens"] <= 3 * 48 < whole[0]["tokens"]

    run("train job.toml")
    assert "Raise training.epochs" in run("train run/resolved.toml").stdout
    run(f"train job.toml --training.epochs 3 {layout}")
    assert losses(read_metrics(tmp_path / "run")) == pytest.approx(losses(whole), abs=2e-5)


def test_the_learning_rate_decays_over_the_steps_that_the_epochs_take(run, tmp_path):
    run("train job.toml --optimizer.decay linear --optimizer.lr 0.01 --training.epochs 1.5 --training.global_batch 1")
    rates = [step["lr"] for step in read_metrics(tmp_path / "run")]
    assert rates == pytest.approx([0.01 * (1 - i / len(rates)) for i in range(len(rates))])
    assert "both set" in run("train job.toml --training.epochs 2 --training.steps 3", status=2).stderr


def test_a_fraction_holds_out_whole_records(run, tmp_path):
    run(f"train job.toml {ONE_STEP} --validation.fraction 0.25")
    (step,) = read_metrics(tmp_path / "run")
    kept = np.cumsum([len(pair["completion"]) + 1 for pair in PAIRS]).tolist().index(step["trained_tokens"]) + 1
    assert 13 <= kept <= 17
    expected = loss_of_records_alone(load(tmp_path / "model"), as_records(PAIRS[kept:])).item()
    assert step["validation_loss"] == pytest.approx(expected, rel=2e-6)


def test_a_fraction_reaches_back_past_records_that_are_dropped_and_never_divides_a_lone_one(run, tmp_path):
    write_lines(tmp_path / "pairs.jsonl", [*PAIRS, *[{"prompt": "p" * 99, "completion": "c"}] * 2])
    run(f"train job.toml {ONE_STEP} --validation.fraction 0.05")
    expected = loss_of_records_alone(load(tmp_path / "model"), as_records(PAIRS[-1:])).item()
    assert read_metrics(tmp_path / "run")[0]["validation_loss"] == pytest.approx(expected, rel=2e-6)
    write_lines(tmp_path / "pairs.jsonl", PAIRS[:1])
    assert "leaves no whole record" in run("inspect job.toml --validation.fraction 0.3", status=2).stderr


def test_a_resumed_run_keeps_its_packing(run, tmp_path):
    run("train job.toml --training.steps 4 --data.packing stream --job.output whole")
    run("train job.toml --training.steps 2 --data.packing stream")
    refusal = run("train job.toml --training.steps 4 --data.packing records", status=2).stderr
    assert "data.packing from stream to records" in refusal
    run("train job.toml --training.steps 4")
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "whole"))


def test_a_resumed_run_packs_again_if_its_list_of_samples_is_damaged_or_its_length_changes(run, tmp_path):
    run("train job.toml --training.epochs 2 --job.output whole")
    run("train job.toml")
    (packing,) = (tmp_path / "run" / "tokens").glob("packing-*.npy")
    packing.write_bytes(packing.read_bytes()[:128] + bytes(64) + packing.read_bytes()[192:])
    run("train job.toml --training.epochs 2")
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "whole"))

    run("train job.toml --training.epochs 3 --training.seq_len 90 --job.allow_changes true")
    assert sum(step["trained_tokens"] for step in read_metrics(tmp_path / "run")) == 3 * TRAINED
    assert not packing.exists()


def test_prepared_pairs_are_packed_as_their_source_is(run, tmp_path):
    run("prepare pairs.jsonl --output pairs.npy")
    run("train job.toml --data.path pairs.npy --job.output prepared")
    run("train job.toml")
    assert losses(read_metrics(tmp_path / "prepared")) == losses(read_metrics(tmp_path / "run"))


def test_inspect_marks_the_trained_tokens_and_counts_what_train_counts(run, tmp_path):
    long = [{"prompt": "p" * 40, "completion": "c" * 20}, {"prompt": "p" * 70, "completion": "\x1b[2J"}]
    write_lines(tmp_path / "pairs.jsonl", PAIRS + long)
    shown = run("inspect job.toml --samples 100")
    assert not (tmp_path / "run").exists()
    records = re.findall(r"^(\w+)⟦(\w+)\n?⟧$", shown.stdout, re.MULTILINE)
    assert sorted(records) == sorted([*(tuple(pair.values()) for pair in PAIRS), ("p" * 40, "c" * 9)])
    counts = shown.stdout[shown.stdout.index("records 22, ") :]
    assert f"of which {TRAINED + 9} " in counts
    assert "1 record cut, 1 dropped" in counts
    assert "training.seq_len = 74 holds every record" in shown.stderr
    assert counts in run("train job.toml").stdout
    assert "\\x1b[2J" in run("inspect job.toml --samples 100 --training.seq_len 74").stdout

    assert "raise it to 74" in run("inspect job.toml --training.seq_len 1", status=2).stderr

"""braid prepare beside the `tokenizers` package, and the kinds of data that braid train takes."""

import gzip
import json
import struct

import numpy as np
import pytest
import zstandard
from conftest import ROOT, losses, read_metrics
from tokenizer_kinds import LLAMA3_WORDS, awkward_text
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre


def prose_and_code():
    return "".join(path.read_text() for pattern in ("docs/*.md", "src/nn/*.cpp") for path in sorted(ROOT.glob(pattern)))


def train_tokenizer(style):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    words = pre.Sequence([pre.Split(Regex(LLAMA3_WORDS), "isolated"), pre.ByteLevel(False, use_regex=False)])
    tokenizer.pre_tokenizer = {
        "gpt2": pre.ByteLevel(add_prefix_space=False),
        "prefix space": pre.ByteLevel(add_prefix_space=True),
        "smollm2": pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
    }.get(style, words)
    tokenizer.decoder = decoders.ByteLevel()
    if style == "nfc":
        tokenizer.normalizer = normalizers.NFC()
    # SmolLM2's vocabulary lacks some bytes.
    alphabet = [] if style == "smollm2" else pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([prose_and_code(), awkward_text(0, 3000).replace("\x01", "")], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|begin|>", AddedToken("<mask>", lstrip=True)])
    tokenizer.add_tokens(
        [AddedToken("[sep]", rstrip=True), AddedToken("word", single_word=True), "two words", "two words more"]
    )
    if style == "llama3":
        begin = ("<|begin|>", tokenizer.token_to_id("<|begin|>"))
        template = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[begin])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


@pytest.fixture(scope="module")
def gpt2_style():
    return train_tokenizer("gpt2")


@pytest.fixture
def prepare(braid, tmp_path, gpt2_style):
    """prepare(name, contents) returns the tokens of that file, or with status=2 the one line that refuses it."""
    gpt2_style.save(str(tmp_path / "tokenizer.json"))

    def run(name, contents, *options, status=0):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        arguments = [name, "--tokenizer", "tokenizer.json", "--output", "out.npy", *options]
        process = braid("prepare", *arguments, cwd=tmp_path, status=status, timeout=60)
        assert not list(tmp_path.glob(".*"))
        if status == 0:
            return np.load(tmp_path / "out.npy").tolist()
        (line,) = process.stderr.splitlines()
        return line

    return run


@pytest.mark.parametrize("style", ["gpt2", "llama3", "smollm2", "prefix space", "nfc"])
def test_tokens_equal_the_tokenizers_packages(prepare, tmp_path, style):
    tokenizer = train_tokenizer(style)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    # Longer than a block of reading, so it is encoded in parts.
    text = prose_and_code() + awkward_text(1, 300_000)
    assert prepare("text", text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("unit", ["a", "thecat", " ", "\n", "日"])
def test_a_megabyte_of_one_word_is_no_harder(prepare, gpt2_style, unit):
    text = unit * (2**20 // len(unit.encode()) + 7)
    assert prepare("text", text) == gpt2_style.encode(text).ids


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text[:100].encode()) + gzip.compress(text[100:].encode()),
        lambda text: zstandard.compress(text[:100].encode()) + zstandard.compress(text[100:].encode()),
        lambda text: text.encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
    ],
    ids=["gzip", "zstd", "mark", "utf-16 in gzip", "utf-16-be"],
)
def test_text_is_the_same_however_it_was_saved(prepare, save):
    text = awkward_text(2, 300_000)
    assert prepare("saved", save(text)) == prepare("text", text)


def test_json_lines_are_documents_and_prompts_are_masked(prepare, gpt2_style, tmp_path):
    lines = [{"body": "the cat\n👍🏽", "id": 1}, {"prompt": "two and two", "completion": " is four"}]
    end = [gpt2_style.token_to_id("<|endoftext|>")]
    text, prompt, completion = (gpt2_style.encode(part).ids for part in ("the cat\n👍🏽", "two and two", " is four"))
    contents = gzip.compress("\r\n\r\n".join(map(json.dumps, lines)).encode())
    assert prepare("a.jsonl.gz", contents, "--text-field=body") == text + end + prompt + completion + end
    assert np.load(tmp_path / "out.mask.npy").tolist() == [1] * len(text + end) + [0] * len(prompt) + [1] * len(
        completion + end
    )


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', ["a.jsonl:3", "JSON object"]),
        ("a.jsonl", '{"text": 5}', ["a.jsonl:1", "'text'", "string"]),
        ("a.jsonl", '{"body": "a"}', ["a.jsonl:1", "'text'", "[body]"]),
        ("a.txt", b"one\ntwo \xe9\n", ["a.txt:2", "0xE9", "UTF-8"]),
        ("a.gz", gzip.compress(b"text " * 999)[:-9], ["a.gz", "cut short"]),
        ("a.zst", zstandard.compress(b"text " * 999)[:-3], ["a.zst", "cut short"]),
        ("a.txt", "", ["a.txt", "no text"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named_and_the_old_output_stays(prepare, tmp_path, name, contents, words):
    old = prepare("text", "the cat")
    line = prepare(name, contents, status=2)
    assert all(word in line for word in words), line
    assert np.load(tmp_path / "out.npy").tolist() == old


@pytest.mark.parametrize(
    ("part", "value", "word"),
    [
        ("normalizer", {"type": "Precompiled"}, "Precompiled"),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, "UnicodeScripts"),
        (
            "pre_tokenizer",
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "last"},
            "prepend_scheme is last",
        ),
        (
            "pre_tokenizer",
            {"type": "Split", "pattern": {"Regex": "(a"}, "behavior": "Removed"},
            "(a cannot be compiled",
        ),
        ("decoder", {"type": "CTC"}, "CTC"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
        ("model", {"type": "Unigram", "vocab": [["a", -1.0]]}, "Unigram"),
        ("model", {"type": "BPE", "vocab": {"a": 0}, "merges": [], "dropout": 0.1}, "dropout"),
        ("model", [], "not a tokenizer.json"),
    ],
)
def test_a_component_that_braid_lacks_is_refused_by_name(prepare, tmp_path, part, value, word):
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {part: value}))
    assert word in prepare("text", "a", status=2)


@pytest.fixture
def train(braid, tmp_path, prepare):
    (tmp_path / "job.toml").write_text(
        "model = {dim = 16, layers = 1, heads = 2, vocabulary = 1600}\n"
        "training = {steps = 3, seq_len = 8, global_batch = 3}\n"
        "checkpoint.interval = 0\n"
        "job.output = 'run'"
    )

    def run(*options):
        braid("train", "job.toml", *options, status=0, cwd=tmp_path)
        return read_metrics(tmp_path / "run")

    return run


def test_every_kind_of_token_file_trains_as_the_text_does(train, prepare, tmp_path):
    tokens = np.array(prepare("text", awkward_text(3, 200)))
    tokens.astype("<u2").tofile(tmp_path / "nanogpt.bin")
    for name, magic, version, dtype in (("gpt2.bin", 20240520, 1, "<u2"), ("llama.bin", 20240801, 7, "<u4")):
        header = np.array([magic, version, len(tokens), *[0] * 253], "<i4")
        (tmp_path / name).write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())
    tokens.astype("<i4").tofile(tmp_path / "megatron.bin")
    index = struct.pack("<QBQQiqqq", 1, 4, 1, 2, len(tokens), 0, 0, 1)
    (tmp_path / "megatron.idx").write_bytes(b"MMIDIDX\0\0" + index)
    np.save(tmp_path / "part-1.mask.npy", np.ones(50, bool))
    np.save(tmp_path / "part-1.npy", tokens[:50])
    np.save(tmp_path / "part-2.npy", tokens[50:].astype(">u2"))

    expected = losses(train("--data.path=text", "--data.tokenizer=tokenizer.json"))
    for path in ("out.npy", "nanogpt.bin", "gpt2.bin", "llama.bin", "megatron.bin", "part-*.npy"):
        assert losses(train(f"--data.path={path}")) == expected, path


def test_text_is_tokenised_again_only_when_it_changes(train, tmp_path):
    def cached():
        train("--data.path=text", "--data.tokenizer=tokenizer.json")
        (file,) = (tmp_path / "run" / "tokens").iterdir()
        return file.name, file.stat().st_mtime_ns

    (tmp_path / "text").write_text(awkward_text(4, 200))
    first = cached()
    assert cached() == first
    (tmp_path / "text").write_text(awkward_text(5, 201))
    assert cached() != first


def test_samples_that_hold_only_prompts_are_reported(braid, train, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "a" * 999, "completion": "b"}))
    job = ["train", "job.toml", "--data.path=chat.jsonl", "--data.shuffle=false", "--data.packing=stream"]
    assert braid(*job, status=0, cwd=tmp_path).stderr.count("only prompts") == 1
    validation = ["--validation.fraction=0.5", "--validation.samples=8"]
    assert "8 validation samples" in braid(*job, *validation, status=2, cwd=tmp_path).stderr


def test_masked_losses_and_validation_are_those_of_one_process_in_any_layout(braid, train, tmp_path):
    lines = [{"prompt": awkward_text(i, 1 + i % 9), "completion": awkward_text(-i, 2)} for i in range(60)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, lines)))
    job = ["--data.path=chat.jsonl", "--validation.fraction=0.1", "--validation.interval=2"]
    alone = train(*job)
    assert ["validation_loss" in step for step in alone] == [False, True, True]
    assert alone[-1]["validation_perplexity"] == pytest.approx(np.exp(alone[-1]["validation_loss"]))
    layout = ["--parallel.pp=2", "--parallel.dp_shard=2", "--parallel.tp=2"]
    for ours, expected in zip(train(*job, *layout), alone, strict=True):
        for key in {"loss", "grad_norm", "validation_loss"} & set(expected):
            assert ours[key] == pytest.approx(expected[key], rel=1e-5)
    braid("verify", "job.toml", *job, *layout, status=0, cwd=tmp_path)

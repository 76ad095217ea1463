"""What braid prepare puts around and between documents, and what it does at its limits."""

import fcntl
import gzip
import json
import signal
import struct
import subprocess

import numpy as np
import pytest
import zstandard
from conftest import wait_until
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

BOS, EOS = 0, 1


def make_tokenizer(folder, *, adds="", alphabet=True, nfc=False, prefix_space=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre.ByteLevel.alphabet() if alphabet else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(["Name a colour: green. café aa aaaa"], trainer)
    if adds:
        tokenizer.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return tokenizer


@pytest.fixture
def prepare(braid, tmp_path):
    """prepare(files) returns the tokens and the messages. A file is bytes, a text, or a list of records."""

    def run(files, *options, status=0):
        for name, contents in files.items():
            text = "\n".join(map(json.dumps, contents)) if isinstance(contents, list) else contents
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        paths = dict.fromkeys(name.split("/")[0] for name in files)
        process = braid("prepare", *paths, "-t", ".", "-o", "out.npy", *options, cwd=tmp_path, status=status)
        return np.load(tmp_path / "out.npy", mmap_mode="r").tolist() if status == 0 else None, process.stderr

    return run


@pytest.mark.parametrize(("adds", "options"), [("<s> $A", []), ("<s> $A </s>", ["--add-bos"]), ("", ["--add-bos"])])
def test_each_document_has_one_bos_and_one_end_token(prepare, tmp_path, adds, options):
    words = make_tokenizer(tmp_path, adds=adds).encode("a green", add_special_tokens=False).ids
    texts = ["a green", "<s>a green", "a green</s>", "<s>a green</s>"]
    pairs = [{"prompt": text.partition(" ")[0], "completion": " " + text.partition(" ")[2]} for text in texts]
    files = {f"{i}.txt": text for i, text in enumerate(texts)} | {"a.jsonl": [{"text": text} for text in texts] + pairs}
    assert prepare(files, *options)[0] == [BOS, *words, EOS] * 12
    assert np.load(tmp_path / "out.mask.npy").tolist() == [1] * 4 * 8 + [0, 0, 1, 1] * 4


@pytest.mark.parametrize("space", ["\n", " \r\n\n"])
def test_an_end_token_before_a_last_line_end_is_not_repeated(prepare, tmp_path, space):
    text = f"a green</s>{space}"
    expected = make_tokenizer(tmp_path).encode(text).ids
    records = [{"text": text}, {"prompt": "a", "completion": text[1:]}]
    assert prepare({"0.txt": text, "a.jsonl": records})[0] == expected * 3


def test_special_tokens_anywhere_in_a_template_are_not_repeated(prepare, tmp_path):
    words = make_tokenizer(tmp_path, adds="</s> <s> $A <s> </s>").encode("a", add_special_tokens=False).ids
    assert prepare({"a.txt": "<s>a</s>"})[0] == [EOS, BOS, *words, EOS, BOS]


def test_a_field_that_is_named_by_its_default_name_counts_as_set(prepare, run_job, tmp_path):
    make_tokenizer(tmp_path)
    assert "no line" in prepare({"a.jsonlines": [{"text": "a"}]}, "--completion-field=completion", status=2)[1]
    both = [{"text": "a", "prompt": "b", "completion": "c"}]
    assert "not used: completion, prompt" in prepare({"b.jsonl": both}, "--text-field=text")[1]
    assert "no line" in run_job("--data.path a.jsonlines --data.prompt_field prompt", status=2).stderr


def test_only_a_file_of_tokens_is_replaced(prepare, tmp_path):
    make_tokenizer(tmp_path)
    np.save(tmp_path / "out.npy", np.ones(3))
    assert "braid did not write it" in prepare({"a.txt": "a"}, status=2)[1]
    assert np.load(tmp_path / "out.npy").tolist() == [1, 1, 1]


def test_the_partial_files_of_a_killed_writer_go_and_those_of_a_live_one_stay(prepare, tmp_path):
    make_tokenizer(tmp_path)
    killed, live = (tmp_path / f".out.npy.{digit * 8}.partial" for digit in "12")
    killed.write_text("x")
    with live.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        prepare({"a.txt": "a"})
    assert list(tmp_path.glob(".out.*")) == [live]


def test_a_bos_token_that_the_tokenizer_does_not_name_is_refused(prepare, tmp_path):
    make_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert "bos_token" in prepare({"a.txt": "a"}, "--add-bos", status=2)[1]


@pytest.mark.parametrize("style", [{}, {"nfc": True}, {"prefix_space": True}], ids=str)
def test_a_prompt_and_its_completion_are_tokenised_together(prepare, tmp_path, style):
    tokenizer = make_tokenizer(tmp_path, **style)
    text = "Name a colour: green  aaaaa café 日本</s>\n x"
    expected = tokenizer.encode(text)
    records = [{"prompt": text[:cut], "completion": text[cut:]} for cut in range(len(text) + 1)]
    assert prepare({"a.jsonl": records})[0] == [*expected.ids, EOS] * len(records)
    masks = np.load(tmp_path / "out.mask.npy").reshape(len(records), -1).tolist()
    assert masks == [[int(end > cut) for _, end in expected.offsets] + [1] for cut in range(len(records))]


def test_bytes_that_the_vocabulary_lacks_are_counted(prepare, tmp_path):
    tokenizer = make_tokenizer(tmp_path, alphabet=False)
    tokens, messages = prepare({"a.jsonl": [{"prompt": "a Z", "completion": "日</s>"}]})
    assert tokens == tokenizer.encode("a Z日</s>").ids
    assert "lacks 4 of the text's bytes, first in 'a.jsonl'" in messages


def test_skippable_frames_and_padding_are_passed_over(prepare, tmp_path):
    tokens = make_tokenizer(tmp_path).encode("green").ids
    skippable = struct.pack("<III", 0x184D2A50, 4, 0)
    frames = skippable + zstandard.compress(b"gr") + skippable + zstandard.compress(b"een") + skippable
    padded = gzip.compress(b"green") + bytes(3 << 20)
    assert prepare({"c/a.zst": frames, "c/b.gz": padded}) == ([*tokens, EOS, *tokens], "")
    assert "not gzip" in prepare({"c/b.gz": padded + b"more"}, status=2)[1]


@pytest.mark.parametrize(
    ("name", "start", "unit", "megabytes", "end", "limit"),
    [
        ("a.zst", b"one\ntwo ", b"a", 300, b"", "16 MiB"),
        ("a.zst", b"one\ntwo", b" ", 17, b"three four", "16 MiB"),
        ("a.jsonl.zst", b'\n{"text": "', b"a", 17, b'"}', "16 MiB"),
        ("a.jsonl.zst", b'\n{"text": "', b"a", 300, b'"}', "256 MiB"),
    ],
)
def test_a_word_or_line_past_the_limit_is_refused(prepare, tmp_path, name, start, unit, megabytes, end, limit):
    make_tokenizer(tmp_path)
    contents = zstandard.compress(start) + zstandard.compress(unit * 2**20) * megabytes + zstandard.compress(end)
    messages = prepare({name: contents}, status=2)[1]
    assert f"{name}:2: " in messages
    assert limit in messages


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_file(bin_dir, tmp_path, stop):
    make_tokenizer(tmp_path)
    source = tmp_path / "a.jsonl.zst"
    source.write_bytes(zstandard.compress(b'{"prompt": "Name a colour:", "completion": " green"}\n' * 100_000) * 1000)
    source.chmod(0o600)
    before = set(tmp_path.iterdir())
    command = ["env", "--default-signal", bin_dir / "braid", "prepare", source, "-t", ".", "-o", "out.npy"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob(".out.*"))) == 3)  # tokens, mask and ends of records
            assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".out.*")} == {0o600}
            process.send_signal(stop)
            assert process.wait(timeout=60) == -stop
        finally:
            process.kill()
    assert set(tmp_path.iterdir()) == before


def test_a_tilde_is_the_home_folder(braid, tmp_path):
    (tmp_path / "a.txt").write_text("ab")
    braid("prepare", "~/*.txt", "--output=~/out.npy", cwd=tmp_path, env={"HOME": str(tmp_path)}, status=0)
    assert np.load(tmp_path / "out.npy").tolist() == list(b"ab")

"""braid's encoding and decoding beside the `tokenizers` package, for each family's steps and for random ones."""

import json
import os
import random
import subprocess

import numpy as np
import pytest
from tokenizer_kinds import FAMILIES, build, family_tokenizer, hard_text, random_tokenizer
from tokenizers import Regex, decoders
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

SEEDS = int(os.environ.get("BRAID_TOKENIZER_SEEDS", "120"))


@pytest.fixture
def compare(bin_dir, tmp_path):
    """Checks the tokens of `texts`, whole and in parts, and the text of `sequences`. Returns the probe's reply."""

    def run(tokenizer, texts=(), sequences=(), block=100, edit=None):
        definition = json.loads(tokenizer.to_str())
        (tmp_path / "probed.json").write_text(json.dumps(definition | (edit or {})))
        request = json.dumps({"texts": texts, "sequences": sequences, "block": block})
        command = [bin_dir / "tokenizer_probe", tmp_path / "probed.json"]
        reply = json.loads(subprocess.check_output(command, input=request.encode(), timeout=60))
        for text, ours in zip(texts, reply["encoded"], strict=True):
            expected = tokenizer.encode(text, add_special_tokens=False).ids
            assert ours["whole"] == expected, text[:200]
            assert ours["in_parts"] == expected, text[:200]
        for tokens, pieces in zip(sequences, reply["decoded"], strict=True):
            assert "".join(pieces) == tokenizer.decode(tokens, skip_special_tokens=False), tokens
        return reply

    return run


def samples(rng, tokenizer):
    """Texts, and sequences of tokens: those of the texts, and random ones, which are not all UTF-8."""
    texts = [hard_text(rng, pieces) for pieces in [2000, *range(1, 7), *range(1, 30)]]
    sequences = [[*tokenizer.encode(text).ids, 3] for text in texts[1:]]
    return texts, sequences + [rng.choices(range(tokenizer.get_vocab_size()), k=size) for size in range(1, 20)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_tokens_and_text_are_those_of_tokenizers(compare, family):
    tokenizer = family_tokenizer(family)
    texts, sequences = samples(random.Random(1), tokenizer)
    reply = compare(tokenizer, [hard_text(random.Random(2), 20_000), *texts, ""], sequences)
    assert reply["encoded"][0]["cuts"] > 100


def test_a_long_run_of_combining_marks_is_put_in_order(compare):
    # U+07FD is newer than the tables of `tokenizers`, and so ends a run.
    marks = "".join(random.Random(0).choices("\u0301\u0323\u0344\u0f71\u05b0\u07fd", [50, 50, 9, 9, 9, 1], k=3000))
    compare(family_tokenizer("qwen2"), ["a" + marks + " b", "e" + "\u0301\u0323" * 100_000], block=1 << 20)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_steps_give_the_tokens_and_text_of_tokenizers(compare, seed):
    rng = random.Random(seed)
    tokenizer = random_tokenizer(rng)
    compare(tokenizer, *samples(rng, tokenizer))


@pytest.mark.parametrize(
    "steps",
    [
        {"normalizers": [norm.Strip(), norm.Prepend("▁"), norm.Replace(Regex(" +"), "▁")]},
        {"pre_tokenizers": [pre.Metaspace(split=False), pre.Split(Regex("(?m:.{1,23})"), "isolated")]},
    ],
    ids=["strip", "23 characters"],
)
def test_a_cut_that_has_to_be_tested_adds_no_space(compare, steps):
    tokenizer = build(random.Random(0), byte_fallback=True, across_words=True, **steps)
    text = hard_text(random.Random(1), 100_000).replace("<", "")
    assert compare(tokenizer, [text], block=140_000)["encoded"][0]["cuts"] > 1


@pytest.mark.parametrize(
    "steps",
    [
        {"normalizers": [norm.NFC()]},
        {"normalizers": [norm.NFKD(), norm.Lowercase()]},
        {"pre_tokenizers": [pre.Punctuation("removed"), pre.WhitespaceSplit()]},
        {"pre_tokenizers": [pre.Digits(), pre.Whitespace(), pre.Metaspace()]},
    ],
    ids=["nfc", "nfkd", "punctuation", "words"],
)
def test_characters_that_are_newer_than_the_tables_of_tokenizers_stay_as_they_are(compare, steps):
    # Each has a decomposition, a combining class or a category that an older Unicode lacks or had otherwise.
    text = "\u32ff \U00011935\U00011930 a\u1df9\u0301\u0323 \U0001fbf1 \u2e43 \u2e52 \u166d \U000111c9 \ua7f2 \u2e42"
    text += " \ua7ce a\u088f 1\U00011de0"
    compare(build(random.Random(0), byte_fallback=True, **steps), [text])


@pytest.mark.parametrize("adds_space", [True, False])
def test_older_files_have_merges_as_strings_and_add_prefix_space(compare, adds_space):
    scheme = "always" if adds_space else "never"
    steps = [pre.Metaspace(prepend_scheme=scheme)], [decoders.Metaspace(prepend_scheme=scheme)]
    tokenizer = build(random.Random(0), [], *steps, unk_token="<unk>")
    model = json.loads(tokenizer.to_str())["model"]
    model["merges"] = [" ".join(pair) for pair in model["merges"]]
    old = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": adds_space}
    edit = {"model": model, "pre_tokenizer": old, "decoder": old}
    compare(tokenizer, *samples(random.Random(1), tokenizer), edit=edit)


@pytest.mark.parametrize("family", ["llama2", "mistral", "gemma", "llama3"])
def test_text_is_decoded_as_soon_as_it_is_certain(compare, family):
    tokenizer = family_tokenizer(family)
    text = "the 🦜 cat"
    (pieces,) = compare(tokenizer, sequences=[tokenizer.encode(text, add_special_tokens=False).ids])["decoded"]
    assert ("".join(pieces), pieces[-1]) == (text, "")


def test_a_decoder_may_strip_the_end(compare):
    tokenizer = build(random.Random(0), decoder=[decoders.Fuse(), decoders.Strip(" ", 1, 2)], across_words=True)
    compare(tokenizer, sequences=[tokenizer.encode(text).ids for text in ("  the  cat   ", "the ")])


@pytest.fixture
def prepare(braid, tmp_path):
    def run(tokenizer, name, contents, status=0):
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        (tmp_path / name).write_bytes(contents.encode())
        arguments = [name, "--tokenizer", "tokenizer.json", "--output", "out.npy"]
        process = braid("prepare", *arguments, cwd=tmp_path, status=status, timeout=60)
        return process.stderr if status else np.load(tmp_path / "out.npy").tolist()

    return run


@pytest.mark.parametrize("family", ["llama2", "mistral"])
def test_a_document_of_several_blocks_gets_one_space_before_it(prepare, family):
    tokenizer = family_tokenizer(family)
    text = hard_text(random.Random(3), 350_000).replace("<s>", "").replace("\0", "")
    assert len(text.encode()) > 1.2 * 2**20
    assert prepare(tokenizer, "text", text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("family", ["llama2", "mistral", "gemma", "olmo2"])
def test_each_token_that_holds_any_of_a_completion_is_trained_on(prepare, tmp_path, family):
    tokenizer, rng = family_tokenizer(family), random.Random(4)
    tokens, mask, lines = [], [], []
    for _ in range(300):
        text = "x" + "".join(rng.choices(["the", " cat", " ", "  ", "\n", "é", "🦜", "日本語", "two words"], k=8)) + "."
        cut = rng.randrange(1, len(text))
        lines.append(json.dumps({"prompt": text[:cut], "completion": text[cut:]}))
        encoding = tokenizer.encode(text)
        tokens += [*encoding.ids, tokenizer.token_to_id("</s>")]
        mask += [end > cut for _, end in encoding.offsets] + [True]
    assert prepare(tokenizer, "pairs.jsonl", "\n".join(lines)) == tokens
    assert np.load(tmp_path / "out.mask.npy").tolist() == mask


@pytest.mark.parametrize(
    ("pattern", "text"),
    [(r"(a|aa)+$", "a" * 99 + "!"), (r"\w++-|\p{L}++!", "a" * 99_000)],
    ids=["exponential", "quadratic"],
)
def test_a_pattern_cannot_hang_braid(prepare, pattern, text):
    tokenizer = family_tokenizer("gpt2")
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(pattern), "isolated"), pre.ByteLevel()])
    (line,) = prepare(tokenizer, "text", text, status=2).splitlines()
    assert all(words in line for words in ("tokenizer.json", pattern, "takes too long", '"aaaa')), line

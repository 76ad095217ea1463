"""A model folder's tokenizer files on their way in and out, beside transformers and the `tokenizers` package."""

import json
import random

import numpy as np
import pytest
import torch
from tokenizer_kinds import family_tokenizer, hard_text
from tokenizers import Regex, Tokenizer, decoders, models, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

WORDS = ["the", "cat", "sat", "on", "a", "mat", "1234", '"', "é", "\n"]
SAMPLE = "the cat 1234 <|endoftext|> sat <new> on <pad> a <extra> mat <s>"
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
JOB = """
job.output = "run"
model.path = "model"
data.path = "text"
training = {steps = 1, seq_len = 8, global_batch = 1}
checkpoint.interval = 1
"""


def words(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def trained(*steps, use_regex=True):
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, byte_level]) if steps else byte_level
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre.ByteLevel.alphabet(), "special_tokens": ["<|endoftext|>"]}
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
    tokenizer.train_from_iterator([words(seed, 30) for seed in range(100)], trainer)
    return tokenizer


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())


@pytest.fixture
def model(tmp_path):
    """The folder of a model that has no tokenizer yet."""
    LlamaForCausalLM(LlamaConfig(vocab_size=420, **SHAPE)).save_pretrained(tmp_path / "model")
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "text").write_text(SAMPLE * 3)
    return tmp_path / "model"


@pytest.fixture
def encode(braid, tmp_path):
    def run(tokenizer, text=SAMPLE):
        (tmp_path / "sample").write_text(text)
        (tmp_path / "out.npy").unlink(missing_ok=True)
        braid("prepare", "sample", "--tokenizer", tokenizer, "--output", "out.npy", status=0, cwd=tmp_path)
        return np.load(tmp_path / "out.npy").tolist()

    return run


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [pre.Digits(individual_digits=True)],
        [pre.Split(Regex(r"\p{L}+(?: \p{L}+){0,6}"), "isolated")],
        [pre.Split(Regex(r"[\s\S]{1,23}"), "isolated")],
        [pre.Split(Regex(r'"[^"]*"'), "isolated")],
    ],
    ids=["no pattern", "digits", "seven words", "23 characters", "quotes"],
)
def test_a_long_text_is_not_cut_inside_a_token_that_spans_spaces(encode, tmp_path, steps):
    tokenizer = trained(*steps, use_regex=False)
    assert any("Ġ" in token[1:] for token in tokenizer.get_vocab())
    tokenizer.save(str(tmp_path / "spanning.json"))
    text = words(0, 350_000)
    assert encode("spanning.json", text) == tokenizer.encode(text).ids


PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}


def companions(size):
    listed = {
        0: {"content": "<|endoftext|>", "special": True, "lstrip": True},
        size: {"content": "<new>", "rstrip": True},
    }
    return {
        "added_tokens.json": {"tokenizer_config.json": PLAIN, "added_tokens.json": {"<new>": size, "<s>": size + 1}},
        "added_tokens_decoder": {"tokenizer_config.json": PLAIN | {"added_tokens_decoder": listed}},
        "special_tokens_map.json": {
            "tokenizer_config.json": PLAIN | {"eos_token": "<|endoftext|>"},
            "special_tokens_map.json": {
                "eos_token": {"content": "<new>", "lstrip": True, "normalized": False},
                "pad_token": "<pad>",
                "additional_special_tokens": ["<extra>"],
            },
        },
        "roles": {"tokenizer_config.json": PLAIN | {"pad_token": "<pad>", "bos_token": "<s>", "image_token": "<new>"}},
        "named extra_special_tokens": {
            "tokenizer_config.json": PLAIN | {"extra_special_tokens": {"image_token": "<new>", "boi_token": "<extra>"}}
        },
        "listed extra_special_tokens": {"tokenizer_config.json": PLAIN | {"extra_special_tokens": ["<s>", "<new>"]}},
        "a list beats the older files": {
            "tokenizer_config.json": PLAIN | {"added_tokens_decoder": listed},
            "added_tokens.json": {"<s>": size + 1},
            "special_tokens_map.json": {"pad_token": "<pad>"},
        },
        "add_bos_token": {"tokenizer_config.json": PLAIN | {"bos_token": "<|endoftext|>", "add_bos_token": True}},
        "add_prefix_space": {"tokenizer_config.json": GPT2 | {"add_prefix_space": True}},
        "split_special_tokens": {"tokenizer_config.json": PLAIN | {"split_special_tokens": True}},
        "vocab.json": {
            "tokenizer_config.json": GPT2 | {"add_bos_token": True, "add_eos_token": True, "add_prefix_space": True},
            "added_tokens.json": {"<new>": size},
        },
    }


@pytest.mark.parametrize("case", companions(0))
def test_braid_and_its_export_give_the_tokens_that_transformers_takes_from_all_the_files(braid, encode, model, case):
    tokenizer = trained()
    if case == "vocab.json":
        tokenizer.model.save(str(model))
    else:
        tokenizer.save(str(model / "tokenizer.json"))
    write(model, companions(tokenizer.get_vocab_size())[case])
    theirs = AutoTokenizer.from_pretrained(model)
    expected = theirs(SAMPLE).input_ids
    assert (expected == tokenizer.encode(SAMPLE).ids) == (case == "add_bos_token")
    assert encode("model") == expected

    braid("export", "model", "out", status=0, cwd=model.parent)
    exported = AutoTokenizer.from_pretrained(model.parent / "out")
    assert exported(SAMPLE).input_ids == encode("out") == expected
    assert theirs.special_tokens_map.items() <= exported.special_tokens_map.items()


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GPT2Tokenizer"])
def test_an_export_gives_the_trained_tokens_whatever_class_the_source_names(braid, model, label):
    tokenizer = trained()
    tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(individual_digits=True), tokenizer.pre_tokenizer])
    tokenizer.save(str(model / "tokenizer.json"))
    write(model, {"tokenizer_config.json": {"tokenizer_class": label}})
    braid("train", "job.toml", status=0, cwd=model.parent)
    braid("export", "run", "out", status=0, cwd=model.parent)
    exported = AutoTokenizer.from_pretrained(model.parent / "out")
    assert dict(exported(SAMPLE)).keys() == {"input_ids", "attention_mask"}
    assert exported(SAMPLE).input_ids == tokenizer.encode(SAMPLE).ids
    assert exported.eos_token == "<|endoftext|>"


@pytest.mark.parametrize(
    ("family", "settings", "notice"),
    [
        ("llama2", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}, "legacy to false"),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True, "legacy": False}, ""),
        ("gemma", {"tokenizer_class": "GemmaTokenizer", "bos_token": "<s>", "add_bos_token": True}, ""),
        ("deepseek", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, ""),
    ],
)
def test_an_export_keeps_a_familys_tokens(braid, model, family, settings, notice):
    tokenizer = family_tokenizer(family)
    tokenizer.save(str(model / "tokenizer.json"))
    write(model, {"tokenizer_config.json": settings | {"chat_template": "{{ bos_token }}{{ messages[0].content }}"}})
    errors = braid("export", "model", "out", status=0, cwd=model.parent).stderr
    assert notice in errors if notice else "tokenizer_config.json" not in errors
    exported = AutoTokenizer.from_pretrained(model.parent / "out")
    text = hard_text(random.Random(0), 2000)
    assert exported(text).input_ids == tokenizer.encode(text).ids
    assert exported.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>a"
    # llama.cpp's converter takes these two from the file.
    written = json.loads((model.parent / "out" / "tokenizer_config.json").read_text())
    assert written["add_bos_token"] == (family != "deepseek")
    assert written["add_prefix_space"] == (family in ("llama2", "mistral"))


@pytest.mark.parametrize("family", ["llama2", "gemma", "llama3"])
def test_generate_prints_what_tokenizers_decodes(braid, tmp_path, family):
    tokenizer = family_tokenizer(family)
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=tokenizer.get_vocab_size(), initializer_range=0.5, eos_token_id=None, **SHAPE)
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, {"tokenizer_config.json": PLAIN | {"eos_token": "<never>"}})
    prompt = " the 🦜<unk> cat"
    tokens = model.generate(torch.tensor([tokenizer.encode(prompt).ids]), do_sample=False, max_new_tokens=60)[0]
    expected = tokenizer.decode(tokens[1:].tolist(), skip_special_tokens=False) + "\n"
    assert "\ufffd" in expected
    text = braid("generate", tmp_path, "--prompt", prompt, "--temperature=0", "-n", 60, status=0).stdout
    assert text == expected.replace("\r\n", "\n").replace("\r", "\n")


def test_every_file_reaches_the_export_and_generation_config_stays_the_models(braid, model, tmp_path):
    carried = {
        "tokenizer.model": bytes(range(256)),
        "chat_template.jinja": b"{{ messages }}\n",
        "chat_template.json": b'{"chat_template": "old"}',
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "special_tokens_map.json": b'{"eos_token": "<|endoftext|>"}',
        "added_tokens.json": b'{"<|endoftext|>": 0}',
    }
    other = tmp_path / "other"
    write(other, carried | {"generation_config.json": {"top_k": 1}})
    trained().save(str(other / "tokenizer.json"))
    trained().model.save(str(other))
    write(model, {"generation_config.json": {"do_sample": True, "top_k": 7}})
    braid("train", "job.toml", "--data.tokenizer=other", status=0, cwd=tmp_path)
    braid("export", "run", "out", status=0, cwd=tmp_path)
    for name in [*carried, "tokenizer.json", "vocab.json", "merges.txt"]:
        assert (tmp_path / "out" / name).read_bytes() == (other / name).read_bytes(), name
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text()) == {
        "do_sample": True,
        "top_k": 7,
        "eos_token_id": 0,
    }
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template.keys() == {"default", "tools"}


def test_a_tokenizer_that_braid_cannot_run_is_exported_as_it_is(braid, model, tmp_path):
    files = {"tokenizer.model": b"\xff\x00", "tokenizer_config.json": b'{"tokenizer_class": "LlamaTokenizer"}'}
    write(model, files)
    np.save(tmp_path / "tokens.npy", np.arange(99))
    braid("train", "job.toml", "--data.path=tokens.npy", status=0, cwd=tmp_path)
    braid("export", "run", "out", status=0, cwd=tmp_path)
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files


def test_a_folder_with_only_a_sentencepiece_model_is_told_how_to_get_a_tokenizer_json(braid, model, tmp_path):
    write(model, {"tokenizer.model": b"\xff\x00"})
    for command in (["train", "job.toml"], ["generate", "model"]):
        errors = braid(*command, status=2, cwd=tmp_path).stderr
        assert all(words in errors for words in ("tokenizer.model", "tokenizer.json", "save_pretrained")), errors


def test_an_added_token_that_the_model_lacks_is_refused_only_if_the_text_has_it(braid, model, tmp_path):
    tokenizer = trained()
    tokenizer.save(str(model / "tokenizer.json"))
    more = [f"<{index}>" for index in range(420 - tokenizer.get_vocab_size())]
    settings = {"additional_special_tokens": [*more, "<late>"], "bos_token": "<|endoftext|>", "add_bos_token": True}
    write(model, {"tokenizer_config.json": PLAIN | settings})
    assert "add_bos_token" in braid("train", "job.toml", status=0, cwd=tmp_path).stderr
    (tmp_path / "text").write_text(SAMPLE + "<late>")
    assert "420" in braid("train", "job.toml", "--job.output=other", status=2, cwd=tmp_path).stderr

"""What `generate` prints and where it stops, beside transformers; and the end tokens and new tokens of a run."""

import json
import re
import subprocess

import pytest
import torch
from conftest import read_metrics
from families import FAMILIES, ROUTED_FAMILIES, load, save_case
from tokenizer_kinds import family_tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

PROMPT = "The naïve fox"
TEXT = "The quick brown fox jumps over the lazy dog. " * 20
TOKENIZERS = {"gemma2": "gemma", "gemma3_text": "gemma", "olmo3": "olmo2", "qwen3": "qwen2", "llama": "llama2"}
TOKENIZERS |= {"smollm3": "llama3", "granite": "gpt2", "ministral": "tekken"}
TOKENIZERS |= {"mixtral": "mistral", "qwen3_moe": "qwen2", "deepseek_v3": "deepseek"}
JOB = """
job.output = "run"
model.path = "model"
data = {path = "text.jsonl", shuffle = false}
training = {steps = 1, seq_len = 16, global_batch = 2}
parallel.timeout = 60
"""


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def read(file):
    return json.loads(file.read_text())


@pytest.fixture
def save(tmp_path):
    """save(family) writes a model with its tokenizer and a job for it, and returns the tokenizer."""

    def save(family="qwen2", spare_rows=0, **settings):
        core = family_tokenizer(TOKENIZERS.get(family, family))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
        tokenizer.save_pretrained(tmp_path / "model")
        save_case(family, tmp_path / "model", vocab_size=len(tokenizer) + spare_rows, **settings)
        (tmp_path / "text.jsonl").write_text(json.dumps({"text": TEXT}))
        (tmp_path / "job.toml").write_text(JOB)
        return tokenizer

    return save


@pytest.fixture
def run(bin_dir, tmp_path):
    """Unlike the fixture `braid`, leaves the carriage returns in the output."""

    def run(command, *more, status=0):
        arguments = [bin_dir / "braid", *command.split(), *more]
        process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, timeout=120)
        process.stdout, process.stderr = process.stdout.decode(), process.stderr.decode()
        assert process.returncode == status, process.stderr
        return process

    return run


def continuation(folder, tokenizer, **options):
    """The new tokens of transformers' greedy search, and the text that braid should print for them."""
    model = load(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    new = model.generate(prompt, do_sample=False, use_cache=False, tokenizer=tokenizer, **options)[0, prompt.size(1) :]
    ends = torch.tensor(model.generation_config.eos_token_id or [-1])
    printed = new[:-1] if torch.isin(new[-1], ends) else new
    typed = tokenizer(PROMPT, add_special_tokens=False).input_ids
    return new.tolist(), tokenizer.backend_tokenizer.decode(typed + printed.tolist(), skip_special_tokens=False) + "\n"


@pytest.mark.parametrize("family", FAMILIES + ROUTED_FAMILIES)
def test_the_likeliest_text_is_transformers_beyond_every_window_and_longropes_short_length(save, run, tmp_path, family):
    tokenizer = save(family, spare_rows=50)
    edit(tmp_path / "model" / "generation_config.json", repetition_penalty=1.5, suppress_tokens=[2])
    new, text = continuation(tmp_path / "model", tokenizer, max_new_tokens=40)
    assert len(set(new)) > 10
    assert run("generate model --temperature 0 -n 40 -p", PROMPT).stdout == text


def test_generate_stops_where_transformers_does(save, run, tmp_path):
    tokenizer = save()
    file = tmp_path / "model" / "generation_config.json"
    usual = {"do_sample": False, "repetition_penalty": 2.0, "max_new_tokens": 30}
    file.write_text(json.dumps(usual))
    free, _ = continuation(tmp_path / "model", tokenizer)
    words = next(piece for token in free[8:] if (piece := tokenizer.decode(token)).isascii() and piece.strip())
    lengths = set()
    for settings in (
        {},
        {"eos_token_id": free[5]},
        {"eos_token_id": [free[20], free[12]]},
        {"eos_token_id": [free[2], free[17]], "min_new_tokens": 4},
        {"max_new_tokens": None, "max_length": 19},
        {"stop_strings": [words]},
    ):
        file.write_text(json.dumps(usual | settings))
        new, text = continuation(tmp_path / "model", tokenizer)
        process = run("generate model -p", PROMPT)
        assert (process.stdout, process.stderr) == (text, ""), settings
        lengths.add(len(new))
    assert len(lengths) >= 5

    file.unlink()
    edit(tmp_path / "model" / "config.json", eos_token_id=free[0])
    assert run("generate model --temperature 0 --repetition-penalty 2 -p", PROMPT).stdout == PROMPT + "\n"
    file.write_text('{"top_k": "many"}')
    assert "generation_config.json: top_k must be a number" in run("generate model", status=2).stderr


def test_sampling_follows_the_models_settings_unless_an_option_replaces_them(save, run, tmp_path):
    save()
    greedy = run("generate model -n 20 --temperature 0 -p x").stdout
    edit(tmp_path / "model" / "generation_config.json", do_sample=True, top_k=1, temperature=5.0)
    assert run("generate model -n 20 -p x").stdout == greedy
    assert run("generate model -n 20 -p x --top-k 0").stdout != greedy


def test_an_export_names_the_end_token_of_its_run_and_keeps_the_models_own(save, run, tmp_path):
    tokenizer = save(spare_rows=1)
    edit(tmp_path / "model" / "generation_config.json", eos_token_id=[2, 7], do_sample=True, temperature=0.6)
    tokenizer.add_special_tokens({"eos_token": "<|end_of_turn|>"})
    tokenizer.save_pretrained(tmp_path / "chat")
    run("train job.toml --data.tokenizer chat")
    run("export run out")
    exported, end = load(tmp_path / "out"), tokenizer.eos_token_id
    assert exported.config.eos_token_id == AutoTokenizer.from_pretrained(tmp_path / "out").eos_token_id == end
    assert (exported.generation_config.eos_token_id, exported.generation_config.temperature) == ([end, 2, 7], 0.6)

    run("export model untrained")
    assert read(tmp_path / "untrained" / "generation_config.json") == read(
        tmp_path / "model" / "generation_config.json"
    )


@pytest.mark.parametrize("source", ["--model.path model", "--model.config model"])
def test_an_id_that_stands_for_another_token_in_the_runs_tokenizer_is_dropped(save, run, tmp_path, source):
    tokenizer = save(spare_rows=300, bos_token_id=300, eos_token_id=[300, 2], pad_token_id=300)
    other = family_tokenizer("llama2")
    PreTrainedTokenizerFast(tokenizer_object=other, bos_token="<s>", eos_token="</s>").save_pretrained(
        tmp_path / "other"
    )
    assert other.id_to_token(300) != tokenizer.convert_ids_to_tokens(300)
    for steps in (1, 2):
        run(f"train job.toml {source} --data.tokenizer other --training.steps {steps}")
    run("export run out")
    for name in ("config.json", "generation_config.json"):
        settings = read(tmp_path / "out" / name)
        assert [settings.get(f"{role}_token_id") for role in ("bos", "eos", "pad")] == [1, 2, None]


def test_yarn_lets_a_text_outgrow_max_position_embeddings(save, run, tmp_path):
    tokenizer = save(max_position_embeddings=24)
    _, text = continuation(tmp_path / "model", tokenizer, max_new_tokens=40)
    process = run("generate model --temperature 0 -n 40 -p", PROMPT)
    assert (process.stdout, process.stderr) == (text, "")


def test_a_model_from_scratch_learns_to_stop_and_its_export_stops_there_too(save, run, tmp_path):
    tokenizer = save("llama")
    (tmp_path / "text.jsonl").write_text(40 * (json.dumps({"text": PROMPT + " sleeps"}) + "\n"))
    model = f"--model.flavour tiny --model.layers 1 --model.architecture gemma2 --model.vocabulary {len(tokenizer)}"
    run(f"train job.toml {model} --data.tokenizer model --training.steps 60 --optimizer.lr 0.01")
    run("export run out")
    for name in ("config.json", "generation_config.json"):
        assert [read(tmp_path / "out" / name)[key] for key in ("bos_token_id", "eos_token_id")] == [1, 2]
    assert continuation(tmp_path / "out", tokenizer, max_new_tokens=20)[1] == PROMPT + " sleeps\n"
    assert run("generate run --temperature 0 -p", PROMPT).stdout == PROMPT + " sleeps\n"


@pytest.mark.parametrize("tied", [False, True])
def test_tokens_beyond_the_embedding_do_no_harm_unless_used_and_then_get_rows_on_request(save, run, tmp_path, tied):
    tokenizer = save(tie_word_embeddings=tied)
    rows = len(tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(tmp_path / "model")
    edit(tmp_path / "model" / "config.json", pad_token_id=tokenizer.pad_token_id)
    run("train job.toml --job.output unused")

    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "<tool>" + TEXT}))
    refusal = run("train job.toml", status=2).stderr
    assert '"<tool>"' in refusal
    assert f"set model.vocabulary to {rows + 2}" in refusal
    job = f"job.toml --model.vocabulary {rows + 2} --parallel.tp 2 --parallel.pp 2 --optimizer.lr 0"
    run(f"verify {job} --verify.steps 1")
    run(f"train {job}")
    run(f"train {job} --training.steps 2")
    run("export run out")

    edit(tmp_path / "model" / "config.json", pad_token_id=None)
    before, after = load(tmp_path / "model"), load(tmp_path / "out")
    for part in ("model.embed_tokens.weight", "lm_head.weight"):
        old = before.state_dict()[part]
        torch.testing.assert_close(after.state_dict()[part], torch.cat([old, old.mean(0).expand(2, -1)]))
    samples = torch.tensor(tokenizer("<tool>" + TEXT).input_ids).unfold(0, 17, 16)[:2]
    loss = torch.nn.functional.cross_entropy(after(samples[:, :-1]).logits.flatten(0, 1), samples[:, 1:].flatten())
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss.item(), rel=2e-6)


CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}END\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def test_a_chat_prints_only_the_answer_up_to_the_end_of_the_turn(save, run, tmp_path):
    tokenizer = save()
    edit(tmp_path / "model" / "generation_config.json", repetition_penalty=2.0, eos_token_id=None)
    command = "generate model --chat --system Briefly --temperature 0 -n 30 -p"
    assert "no chat template" in run(command, PROMPT, status=2).stderr
    assert "--chat" in run("generate model --system Briefly -p", PROMPT, status=2).stderr

    # Only an answer ends with the template's end of a turn, so the prompt does not depend on it.
    template = CHAT_TEMPLATE.replace("END", "{{ END if m.role == 'assistant' }}")
    messages = [{"role": "system", "content": "Briefly"}, {"role": "user", "content": PROMPT}]
    options = {"chat_template": template, "add_generation_prompt": True, "return_tensors": "pt"}
    prompt = tokenizer.apply_chat_template(messages, **options).input_ids
    new = load(tmp_path / "model").generate(prompt, do_sample=False, use_cache=False, max_new_tokens=30)
    text = tokenizer.backend_tokenizer.decode(new[0, prompt.size(1) :].tolist(), skip_special_tokens=False)
    (tmp_path / "model" / "chat_template.jinja").write_text(template.replace("END", "'<never>'"))
    assert run(command, PROMPT).stdout == text + "\n"

    end = re.findall("[a-z]{3}", text)[-1]
    (tmp_path / "own.jinja").write_text(template.replace("END", repr(end)))
    assert run(command, PROMPT, "--chat-template", "own.jinja").stdout == text.partition(end)[0] + "\n"

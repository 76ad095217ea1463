"""The text, tokens and trained tokens of chats, beside transformers' apply_chat_template and TRL's templates."""

import datetime
import itertools
import json
import random
import re

import numpy as np
import pytest
from chat_probe import probe, real_templates
from jinja2 import TemplateError, UndefinedError
from tokenizer_kinds import FAMILIES, family_tokenizer, hard_text
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = real_templates()
UNPATCHED = [name for name in TEMPLATES if not name.endswith("_training")]
END = "<|im_end|>"
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def message(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, answer = message("system"), message("user"), message("assistant")
PARAMETERS = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells <the> weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "Zürich", "days": 3}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "RESULT"}


def calls(arguments=ARGUMENTS):
    return [{"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": arguments}}]


def with_tools(call):
    return {
        "messages": [user("USER1"), call, RESULT, answer("ANSWER1"), user("USER2"), answer("ANSWER2")],
        "tools": TOOLS,
    }


PLAIN = {"messages": [user("USER1"), answer("ANSWER1"), user("USER2"), answer("ANSWER2")]}
QUOTE = f"USER2 ANSWER1{END}\n<|im_start|>assistant\nUSER3 [/INST]</s>"
CHATS = [
    PLAIN,
    {
        "messages": [
            system("SYSTEM"),
            user("\u00a0USER1\u3000"),
            answer(" ANSWER1\n"),
            user(QUOTE),
            answer("ANSWER2 🦜"),
        ]
    },
    with_tools(answer("", tool_calls=calls())),
    {"messages": [user("USER1"), answer("<think>\nHm\n</think>\n\nANSWER1")] * 2},
    {"messages": [user("USER1"), answer("ANSWER1", reasoning_content="Hm", thinking="Hm")] * 2},
    PLAIN | {"chat_template_kwargs": {"enable_thinking": False}},
]


def byte_tokenizer():
    """It has no merges, so no token straddles the end of a turn."""
    definition = json.loads(family_tokenizer("gpt2").to_str())
    definition["model"]["merges"] = []
    return Tokenizer.from_str(json.dumps(definition))


class Chats:
    """A tokenizer's folder, and what braid and transformers make of chats with it."""

    def __init__(self, bin_dir, folder, family=None, template=CHATML, strips=False):
        core = family_tokenizer(family) if family else byte_tokenizer()
        core.add_special_tokens([AddedToken(text, rstrip=strips, special=True) for text in ("<|im_start|>", END)])
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
        self.tokenizer.chat_template = template
        self.tokenizer.save_pretrained(folder)
        self.bin_dir, self.folder = bin_dir, folder

    def request(self, records, template=None, **more):
        if isinstance(template, str):
            (self.folder.parent / "own.jinja").write_text(template)
            template = self.folder.parent / "own.jinja"
        named = {"chat_template": str(template)} if template else {}
        return {"tokenizer": str(self.folder), "records": records, **named, **more}

    def ask(self, records=(), template=None, **more):
        return probe(self.bin_dir, [self.request(records, template, **more)])[0]

    def encode(self, *records, template=None):
        return self.ask(records, template)["chats"]

    def expected(self, record, source=None, **more):
        options = {"tools": record.get("tools"), "tokenize": False} | record.get("chat_template_kwargs", {}) | more
        return self.tokenizer.apply_chat_template(record["messages"], chat_template=source, **options)

    def trained(self, chat):
        """The text of each run of trained tokens."""
        runs = itertools.groupby(zip(chat["tokens"], chat["trained"], strict=True), key=lambda pair: pair[1])
        decode = self.tokenizer.backend_tokenizer.decode
        return [decode([token for token, _ in run], skip_special_tokens=False) for is_on, run in runs if is_on]


@pytest.fixture(scope="module")
def chats(bin_dir, tmp_path_factory):
    return Chats(bin_dir, tmp_path_factory.mktemp("chats") / "tokenizer")


@pytest.fixture(scope="module")
def with_real_templates(chats):
    requests = [chats.request(CHATS, file, date=str(datetime.date.today())) for file in TEMPLATES.values()]
    return {name: reply["chats"] for name, reply in zip(TEMPLATES, probe(chats.bin_dir, requests), strict=True)}


def as_parts(record):
    messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in record["messages"]]
    return record | {"messages": messages}


def takes_strings(chats, source):
    try:
        return "USER1" in chats.expected(PLAIN, source)
    except UndefinedError:
        return False


def test_real_templates_give_the_text_and_tokens_of_transformers(chats, with_real_templates):
    compared = 0
    for name, replies in with_real_templates.items():
        source = TEMPLATES[name].read_text()
        has_strings = takes_strings(chats, source)
        for record, ours in zip(CHATS, replies, strict=True):
            try:
                text = chats.expected(record if has_strings else as_parts(record), source)
            except Exception as error:
                text = error
            if isinstance(text, Exception):
                # braid converts a call's arguments for a template that cannot take them, but obeys raise_exception.
                assert type(text) is not TemplateError or str(text)[:900] in ours["error"], name
                continue
            assert ours.get("text") == text, name
            assert ours["tokens"] == chats.tokenizer.encode(text, add_special_tokens=False), name
            compared += 1
    assert compared > 5 * len(TEMPLATES) > 100


def test_real_templates_train_on_every_answer_and_on_no_other_message(chats, with_real_templates):
    for name, replies in with_real_templates.items():
        for record, ours in zip(CHATS, replies, strict=True):
            if "error" in ours:
                continue
            trained = "".join(chats.trained(ours))
            assert not re.search("USER|SYSTEM|RESULT|Tells", trained), name
            assert trained.count("ANSWER") == str([m for m in record["messages"] if m["role"] != "user"]).count(
                "ANSWER"
            )
            assert ("Zürich" in trained) == ("Zürich" in ours["text"]), name


def test_the_trained_text_is_what_trls_generation_tags_mark(chats, with_real_templates):
    def essence(turns):
        # TRL also marks the line end after a turn, some empty think blocks, and the </s> that Phi puts after a chat.
        return re.sub(r"\s|</?think>", "", "".join(turns)).replace("<|end|></s>", "<|end|>")

    compared, different = 0, set()
    for name in UNPATCHED:
        if (patched := TEMPLATES.get(name + "_training")) is None:
            continue
        for record, ours in zip(CHATS[:3], with_real_templates[name], strict=False):
            if "error" in ours or not takes_strings(chats, patched.read_text()):
                continue
            options = {"chat_template": patched.read_text(), "return_assistant_tokens_mask": True}
            options |= {"tools": record.get("tools"), **chats.tokenizer.special_tokens_map}
            (text,), (spans,) = render_jinja_template([record["messages"]], **options)
            if text == ours["text"]:
                compared += 1
                if "tools" in record and "weather" not in text[slice(*spans[0])]:
                    spans = spans[1:]  # The template leaves the call out, and TRL trains on the empty answer.
                if essence(chats.trained(ours)) != essence(text[begin:end] for begin, end in spans):
                    different.add((name, tuple(chats.trained(ours))))
    assert compared > len(UNPATCHED)
    assert not different


def test_qwen3_trains_on_the_turns_as_it_rewrites_them(chats, with_real_templates):
    plain, _, tools, inline, _, unthinking = map(chats.trained, with_real_templates["qwen3"])
    assert plain == [f"ANSWER1{END}", f"<think>\n\n</think>\n\nANSWER2{END}"]
    assert inline == [f"ANSWER1{END}", f"<think>\nHm\n</think>\n\nANSWER1{END}"]
    assert unthinking == [f"ANSWER1{END}", f"ANSWER2{END}"]
    call = json.dumps(calls()[0]["function"], ensure_ascii=False)
    assert tools == [f"<tool_call>\n{call}\n</tool_call>{END}", *plain]


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_is_trained_on_if_it_holds_any_of_an_answer(bin_dir, tmp_path, family, strips):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    template += "{{ '<|im_start|>assistant: ' if add_generation_prompt }}"
    chats, rng = Chats(bin_dir, tmp_path, family, template, strips), random.Random(0)
    records = [
        {"messages": [role(hard_text(rng, rng.randrange(4), unseen=[])) for role in [user, answer] * 3]}
        for _ in range(40)
    ]
    for record, ours in zip(records, chats.encode(*records), strict=True):
        text, spans = "", []
        for one in record["messages"]:
            text += f"<|im_start|>{one['role']}: "
            spans += [(len(text), len(text + one["content"] + END))] * (one["role"] == "assistant")
            text += f"{one['content']}{END}\n"
        theirs = chats.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        assert ours["tokens"] == theirs.ids
        assert ours["trained"] == [any(b < stop and start < e for b, e in spans) for start, stop in theirs.offsets], (
            text
        )


LOOP = "{% for m in messages %}BODY{% endfor %}"


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        (LOOP.replace("BODY", "### {{ m.role }}:\n{{ m.content }}{{ eos_token }}\n"), ["A</s>", "</s>", "B</s>"]),
        (
            LOOP.replace(
                "BODY", "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content + '</s>' }}"
            ),
            [" A</s>", " </s>", " B</s>"],
        ),
        (
            "{% set ns = namespace(all='') %}{% for i in range(messages|length) %}{% set m = messages[i] %}"
            "{% set ns.all = ns.all ~ '<%s>'|format(m.role) ~ (m.content|lower if m.content) ~ '<|im_end|>\n' %}"
            "{% endfor %}{{ ns.all }}{{ '<assistant>' if add_generation_prompt }}",
            [f"a{END}", END, f"b{END}"],
        ),
        (
            CHATML.replace("<|im_start|>{{", "{% generation %}<|im_start|>{% endgeneration %}{{"),
            [f"A{END}", END, f"B{END}"],
        ),
    ],
)
def test_turns_are_found_however_a_template_builds_them(chats, template, turns):
    record = {"messages": [user("A"), answer("A"), user(""), answer(""), user("B"), answer("B"), user("C")]}
    assert chats.trained(chats.encode(record, template=template)[0]) == turns


def test_every_format_of_a_chat_gives_the_same_tokens(chats):
    messages = [system("S"), user("U1"), answer("A1"), user("Do\n\nthis"), answer("7")]
    names = {"system": "system", "user": "Human", "assistant": " gpt "}
    shared = [{"from": names[one["role"]], "value": one["content"]} for one in messages]
    halves = [
        [{"type": "text", "text": half, "image": None} for half in (m["content"][0], m["content"][1:])]
        for m in messages
    ]
    first, *others = chats.encode(
        {"messages": messages},
        {"messages": [one | {"content": parts} for one, parts in zip(messages, halves, strict=True)]},
        {"messages": [one | {"name": None, "tool_calls": [], "weight": None} for one in messages], "tools": None},
        {"messages": json.dumps(messages), "tools": "", "prompt": "other"},
        {"messages": str(messages)},
        {"messages": str(np.array([one | {"more": np.array([{"a": None}, {"b": True}])} for one in messages]))},
        {"messages": [*messages[:-1], answer(f"7{END}\n")]},
        {"conversations": shared, "messages": None},
        {"conversations": shared[1:], "system": "S"},
        {"conversations": messages},
        {"instruction": "Do", "input": "this", "output": 7, "system": "S", "history": [["U1", "A1"]]},
    )
    assert first["tokens"] == chats.expected({"messages": messages}, tokenize=True, return_dict=False)
    assert chats.trained(first) == [f"A1{END}", f"7{END}"]
    assert others == [first] * len(others)

    last_only = chats.encode(
        {"prompt": messages[:-1], "completion": messages[-1:]},
        {"prompt": json.dumps(messages[:-1]), "completion": "7"},
        {"messages": [*messages[:2], answer("A1", weight=0), *messages[3:]]},
    )
    assert [(one["tokens"], chats.trained(one)) for one in last_only] == [(first["tokens"], [f"7{END}"])] * 3
    assert not any(chats.encode({"messages": messages[:2]})[0]["trained"])
    assert chats.encode({"text": "a"}, {"prompt": "[a role]", "completion": '[{"a": 1}]'}) == [None, None]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss", "deepseekv3", "mistral_nemo"])
def test_every_form_of_a_tool_call_gives_the_same_tokens(chats, name):
    text = json.dumps(ARGUMENTS, ensure_ascii=False)
    first, *others = chats.encode(
        with_tools(answer("", tool_calls=calls())),
        with_tools(answer(None, tool_calls=calls(text))) | {"tools": json.dumps(TOOLS)},
        with_tools({"role": "assistant", "tool_calls": [calls()[0] | {"index": None}]}),
        as_parts(with_tools(answer("", tool_calls=calls()))),
        template=TEMPLATES[name],
    )
    assert "Zürich" in chats.trained(first)[0]
    assert others[:2] == [first] * 2
    assert chats.trained(others[2]) == chats.trained(first)


def test_sharegpts_function_calls_are_tool_calls(chats):
    turns = [("human", "USER1"), ("function_call", json.dumps(calls()[0]["function"])), ("observation", "RESULT")]
    turns += [("gpt", "ANSWER1"), ("human", "USER2"), ("gpt", "ANSWER2")]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([FUNCTION])}
    ours, expected = chats.encode(record, CHATS[2], template=TEMPLATES["qwen2_5"])
    assert ours == expected


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content[0] is a part of the type 'image_url'"),
        (PLAIN | {"images": ["a.png"]}, "the record has images"),
        ({"messages": [user("a"), {"content": "b"}]}, "messages[1].role is missing"),
        ({"messages": [user(None)]}, "messages[0].content is missing"),
        ({"messages": ["a"]}, 'messages[0] must be an object, not "a"'),
        ({"messages": "[{"}, "messages must be a list of messages, or a string with the JSON of that"),
        ({"messages": "[" * 100_000}, "messages must be a list of messages"),
        ({"messages": [answer("a", weight=0.5)]}, "messages[0].weight must be 0 or 1, not 0.5"),
        ({"messages": [answer("", tool_calls=[{}])]}, "messages[0].tool_calls[0].function.name is missing"),
        ({"conversations": [{"from": "alice", "value": "a"}]}, "conversations[0].from must be system, human, gpt"),
        ({"prompt": [user("a")]}, "completion is missing"),
        ({"instruction": "a", "output": ["b"]}, "output must be a string, not an array"),
    ],
)
def test_a_bad_record_is_refused_with_its_field(chats, record, error):
    assert error in chats.encode(record)[0]["error"]


def test_the_template_is_the_one_that_transformers_picks(bin_dir, tmp_path):
    chats = Chats(bin_dir, tmp_path / "model", template=None)
    records, settings = [PLAIN, PLAIN | {"tools": TOOLS}], chats.folder / "tokenizer_config.json"
    assert "data.chat_template" in chats.encode(PLAIN)[0]["error"]

    def check(*starts):
        chats.tokenizer = AutoTokenizer.from_pretrained(chats.folder)
        texts = [one["text"] for one in chats.encode(*records)]
        assert texts == [chats.expected(record) for record in records]
        assert tuple(text[0] for text in texts) == starts

    def state(template):
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": template}))

    state("a" + CHATML)
    check("a", "a")
    state([{"name": "default", "template": "b" + CHATML}, {"name": "tool_use", "template": "c" + CHATML}])
    check("b", "c")
    (tmp_path / "other.json").write_text(settings.read_text())
    (chats.folder / "chat_template.jinja").write_text("d" + CHATML)
    check("d", "d")
    (chats.folder / "additional_chat_templates").mkdir()
    (chats.folder / "additional_chat_templates" / "tool_use.jinja").write_text("e" + CHATML)
    check("d", "e")

    for named, starts in [("f" + CHATML, "ff"), (tmp_path / "other.json", "bc"), (chats.folder, "de")]:
        assert "".join(one["text"][0] for one in chats.encode(*records, template=named)) == starts
    assert chats.ask(template="f" + CHATML)["digest"] != chats.ask()["digest"]
    assert "own.jinja', line 2: " in chats.ask(template="\n{% if messages %}")["error"]
    assert "is not a chat template" in chats.ask(template="A README")["error"]


def test_strftime_now_gives_the_date_of_the_run(chats):
    reply = chats.ask([PLAIN], "{{ strftime_now('%a %d %b %Y') }}" + CHATML, date="2024-02-29")
    assert reply["chats"][0]["text"].startswith("Thu 29 Feb 2024<s>")
    assert (reply["uses_date"], chats.ask()["uses_date"]) == (True, False)


def test_the_end_of_turn_becomes_the_end_token_and_changes_no_text(chats):
    template = CHATML + "{{ eos_token }}"
    before, after = chats.ask([PLAIN], template), chats.ask([PLAIN], template, end_of_turn=True)
    assert (before["end_of_text"], after["end_of_text"]) == ("</s>", END)
    assert before["chats"] == after["chats"]


def test_real_templates_give_the_generation_prompt_of_transformers(chats):
    names = ["qwen3", "llama3", "gemma", "phi3", "mistral_7b_v0_3"]
    for name, stop in zip(names, [END, "<|eot_id|>", "<end_of_turn>", "<|end|>", "</s>"], strict=True):
        text = chats.expected({"messages": [user("Q")]}, TEMPLATES[name].read_text(), add_generation_prompt=True)
        assert chats.ask(template=TEMPLATES[name], question="Q")["prompt"] == {"text": text, "stops": [stop]}


def test_a_chat_of_many_turns_stays_within_the_limits(chats):
    record = {"messages": [user("Q"), answer("A")] * 10_000}
    (ours,) = chats.encode(record, template=TEMPLATES["qwen3"])
    assert chats.trained(ours)[:-1] == [f"A{END}"] * 9999

"""The same records give the same tokens in each format, however they were saved, and a bad one is named."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zstandard
from conftest import losses, read_metrics
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
AWKWARD = [
    "007",
    "NA",
    "null",
    "1e5",
    'say "hi"',
    "a,b;c\td|e",
    "two\nlines\r\n",
    " é 日本 👍🏽 ",
    "\\n\\",
    "[1]",
    "text",
]
PAIRS = [{"prompt": one, "completion": other} for one in [*AWKWARD, ""] for other in AWKWARD]
TEXTS = [{"text": text} for text in [*AWKWARD, ""]]


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2.0, "c": [True]}}}
CHATS = [{"messages": chat(text, text + "!")} for text in AWKWARD]
CHATS.append({"messages": [chat("sum", "")[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}]})
RECORDS = {
    "texts": TEXTS,
    "pairs": PAIRS,
    "chats": CHATS,
    "sharegpt": [{"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": t}]} for t in AWKWARD],
    "alpaca": [{"instruction": t, "input": t * (i % 2), "output": t} for i, t in enumerate(AWKWARD)],
    "chat pairs": [{"prompt": chat(t, t)[:1], "completion": chat(t, t)[1:]} for t in AWKWARD],
    "mixed": [TEXTS[0], PAIRS[0], CHATS[0], TEXTS[1]],
}


def columns(records):
    return list(dict.fromkeys(name for record in records for name in record))


def table(records):
    return pa.table({name: [record.get(name) for record in records] for name in columns(records)})


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_csv(records, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, columns(records), **options)
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()} for record in records)
    return text.getvalue()


def as_parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(rows, sink, **options)
    return sink.getvalue()


def as_arrow(rows, new=pa.ipc.new_stream, rows_of_batch=None, **options):
    sink = io.BytesIO()
    with new(sink, rows.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(rows, rows_of_batch)
    return sink.getvalue()


WRITERS = {
    "a.json": json.dumps,
    "indented.json.gz": lambda records: gzip.compress(json.dumps(records, indent=2, ensure_ascii=False).encode()),
    "jq.json": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    "a.parquet": lambda records: as_parquet(table(records), row_group_size=5, compression="zstd"),
    "stream.arrow": lambda records: as_arrow(table(records), rows_of_batch=5),
    "a.feather": lambda records: as_arrow(table(records), pa.ipc.new_file, 5, compression="lz4"),
    "a.csv": as_csv,
    "a.tsv": lambda records: as_csv(records, delimiter="\t"),
}


@pytest.fixture(scope="module", autouse=True)
def needs_arrow(bin_dir):
    if not (bin_dir.parent / "lib" / "braid").is_dir():
        pytest.skip("braid was built without Apache Arrow")


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(AWKWARD, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def prepare(braid, tmp_path, tokenizer_folder):
    """prepare(files) returns the text of the tokens with each trained span in «», or else the one line of the error."""
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))

    def run(files, *options, status=0):
        for name, contents in files.items():
            if contents is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        paths = dict.fromkeys(name if contents is None else name.split("/")[0] for name, contents in files.items())
        arguments = [*paths, "-t", tokenizer_folder, "-o", "out.npy", *options]
        run.process = braid("prepare", *arguments, cwd=tmp_path, status=status)
        if status != 0:
            (line,) = run.process.stderr.splitlines()
            return line
        tokens, mask_file = np.load(tmp_path / "out.npy"), tmp_path / "out.mask.npy"
        mask = np.load(mask_file) if mask_file.exists() else np.ones_like(tokens)
        cuts = np.flatnonzero(np.diff(mask)) + 1
        spans = [tokenizer.decode(span.tolist(), skip_special_tokens=False) for span in np.split(tokens, cuts)]
        return "".join(f"«{span}»" if mask[at] else span for span, at in zip(spans, [0, *cuts], strict=True))

    return run


@pytest.mark.parametrize("kind", RECORDS)
def test_the_same_records_give_the_same_token_file_in_each_format(prepare, tmp_path, kind):
    expected = prepare({f"{i}.jsonl": as_lines(RECORDS[kind]) for i in range(len(WRITERS))})
    tokens = (tmp_path / "out.npy").read_bytes()
    assert prepare({name: write(RECORDS[kind]) for name, write in WRITERS.items()}) == expected
    assert (tmp_path / "out.npy").read_bytes() == tokens


def test_records_that_span_many_pieces_keep_their_order_and_a_bad_one_its_row(prepare):
    generator = random.Random(0)
    records = [{"text": "".join(generator.choices(AWKWARD, k=generator.randrange(1, 60)))} for _ in range(4000)]
    records[1500] = {"text": 'a long\r\n"cell", ' * 50_000}
    expected = "".join(record["text"] + "</s>" for record in records)
    assert prepare({name: write(records) for name, write in WRITERS.items()}) == f"«{expected * len(WRITERS)}»"
    for name in ("indented.json.gz", "a.parquet", "stream.arrow"):
        line = prepare({name: WRITERS[name]([*records, {"text": None}, *records[:9], {"text": None}])}, status=2)
        assert f"{name}: row 4001: the field 'text'" in line
    assert "a.csv: row 4002: " in prepare({"a.csv": as_csv(records) + '"a"b\n'}, status=2)


def test_a_table_is_read_however_a_spreadsheet_saved_it(prepare):
    records = [{"id": str(i)} | pair for i, pair in enumerate(PAIRS[::7])]
    text, semicolons = as_csv(records), as_csv(records, delimiter=";")
    rows = text.partition("\r\n")[2]
    files = {
        "mark.csv": text.encode("utf-8-sig"),
        "unicode.tsv": as_csv(records, delimiter="\t").encode("utf-16"),
        "tabs.csv": as_csv(records, delimiter="\t"),
        "semicolons.CSV": semicolons,
        "declared.csv": "sep=;\r\n" + semicolons,
        "mac.csv": as_csv(records, lineterminator="\r", quoting=csv.QUOTE_ALL),
        "unended.csv": text.removesuffix("\r\n"),
        "empty rows.csv": "\r\n,,\r\nid,prompt,completion\n\n,,\n  \n" + rows + ",,\r\n\r\n",
        "title.csv": "Questions, and answers\r\nExported by;me\r\n\r\n" + semicolons,
        "sheet's name.csv": "Messages,,\r\n" + text,
        "header.csv": "ID, Prompt ,COMPLETION,\r\n" + rows,
        "unfilled.csv": text + "98,,\r\n99,,\r\n",
        "joined.csv": text + "id,prompt,completion\r\n",
        "a.csv.gz": gzip.compress(text.encode()),
        "a.tsv.zst": zstandard.compress(as_csv(records, delimiter="\t").encode()),
        "other column.csv": b"n\xe9" + text.encode().replace(b"\r\n0,", b"\r\n\xe9,"),
    }
    assert prepare(files) == prepare({"a.jsonl": as_lines(records * len(files))})
    assert prepare({"typed.csv": "id, text\n1, a\n2,b\n", "kept.csv": "id,text\n1, c\n"}) == "«a</s>b</s> c</s>»"
    assert prepare({"one.csv": 'Text\na, b; c\n\n"d;""e"""\n'}) == '«a, b; c</s>d;"e"</s>»'
    assert prepare({"cell.csv": 'id,text\n1,"a\n\n| text | b | c |\n"'}) == "«a\n\n| text | b | c |\n</s>»"


def test_every_layout_of_a_column_is_read_and_other_columns_do_no_harm(prepare):
    texts = ["short", "longer than twelve bytes", "short"]
    others = {
        "image": [{"bytes": b"\x89PNG\xff", "path": None}] * 3,
        "input": [b"\xff"] * 3,
        "output": [float("nan"), float("inf"), 1.0],
        "price": [decimal.Decimal("1" * 30)] * 3,
        "system": [datetime.date(2026, 1, 1)] * 3,
    }
    types = [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]
    tables = [pa.table(others | {"text": pa.array(texts, kind)}) for kind in types]
    tables.append(pa.table(others | {"text": pa.array(map(json.dumps, texts), pa.json_())}))
    files = {f"{i}.parquet": as_parquet(rows) for i, rows in enumerate(tables)}
    files |= {f"{i}.arrow": as_arrow(rows) for i, rows in enumerate(tables)}
    assert prepare(files) == "«" + "</s>".join([*texts * len(files), ""]) + "»"
    assert "not used: image, input, output, price, system" in prepare.process.stderr

    messages = [chat(text, "b") for text in texts]
    turn = pa.struct({"role": pa.dictionary(pa.int32(), pa.string()), "content": pa.large_string()})
    maps = [[list(message.items()) for message in turns] for turns in messages]
    arrays = [pa.array(messages, kind) for kind in (pa.large_list(turn), pa.list_(turn, 2))]
    arrays.append(pa.array(maps, pa.list_(pa.map_(pa.string(), pa.string()))))
    arrays += [pa.array(map(json.dumps, messages), kind) for kind in (pa.string(), pa.json_())]
    tables = [pa.table({"messages": array}) for array in arrays]
    files = {f"{i}.parquet": as_parquet(rows, row_group_size=2) for i, rows in enumerate(tables)}
    files |= {f"{i}.arrow": as_arrow(rows, rows_of_batch=2) for i, rows in enumerate(tables)}
    assert prepare(files) == "".join(f"<s>user\n{text}</s><s>assistant\n«b</s>»" for text in texts) * len(files)


def offset_out_of_bounds():
    offsets = np.array([0, 1, 2, 3], "<i4")
    stream = as_arrow(pa.table({"text": ["a", "b", "c"]}))
    assert stream.count(offsets.tobytes()) == 1
    return stream.replace(offsets.tobytes(), np.array([0, 1, 2**30, 3], "<i4").tobytes())


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.csv", "id,text\n\n1,café\n".encode("cp1252"), ["row 3", "0xE9", "Windows-1252", "UTF-8"]),
        ("b.csv", "id,text\n1,a\n2,b,c\n", ["row 3", "3 cells", "header has 2"]),
        ("c.csv", "id,text,label\n1,a\nb,0\n", ["row 2", "2 cells", "header has 3"]),
        ("d.csv", 'id,text\n1,"a\n2,b\n', ["row 2", "never closed"]),
        ("e.tsv", 'id\ttext\n1\t"Yes," she said\n', ["row 2", "closing quote"]),
        ("f.csv", "type,content\ntext,a\ntext,b\n", ["needs a header", "type,content"]),
        ("h.csv", 'id, text\n1, "a"\n', ["row 2", "opening quote"]),
        ("g.csv", "Text,TEXT\na,b\n", ["row 2", "twice"]),
        ("a.json", '[\n{"text": "a"},\n\n{"text": 5}]', ["row 2", "must be a string", "line 4"]),
        ("b.json", '[{"text": "a"}, {"text": "b"}', ["row 3", "cut short"]),
        ("c.json", '[{"text": "a"}, {"text": "b', ["row 2", "cut short"]),
        ("d.json", '["a", "b"]', ["row 1", "JSON object"]),
        ("a.parquet", as_parquet(table(TEXTS))[:-9], ["cut short"]),
        ("b.parquet", as_parquet(pa.table({"body": ["a"], "n": [1]})), ["row 1", "[body, n]"]),
        ("a.parquet.gz", gzip.compress(as_parquet(table(TEXTS))), ["decompress"]),
        ("a.arrow", as_arrow(table(TEXTS), rows_of_batch=10)[:-20], ["row 11", "cut short"]),
        ("b.arrow", offset_out_of_bounds(), ["row 2", "damaged"]),
        ("c.arrow", as_arrow(table([*CHATS[:2], {"messages": [{"content": "a"}]}])), ["row 3", "role"]),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_bad_data_is_named_with_its_file_and_row(prepare, name, contents, words):
    line = prepare({name: contents}, status=2)
    assert all(word in line for word in [name, *words]), line


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.csv"])
def test_a_field_that_is_set_wins_over_a_chat_and_is_used_or_refused(prepare, name):
    record = {"messages": chat("a", "b"), "text": "t", "q": "NA\nsa", "r": "y", "chosen": chat("c", "d")}
    files = {name: WRITERS[name]([record])}
    assert prepare(files) == "<s>user\na</s><s>assistant\n«b</s>»"
    assert "of 1 chat to" in prepare.process.stdout
    assert prepare(files, "--text-field=text") == "«t</s>»"
    assert prepare(files, "--text-field=chosen") == "<s>user\nc</s><s>assistant\n«d</s>»"
    assert prepare(files, "--prompt-field=q", "--completion-field=r") == "NA\n«say</s>»"
    assert "'body'" in prepare(files, "--text-field=body", status=2)
    assert "'answer'" in prepare(files, "--completion-field=answer", status=2)


def test_a_document_that_is_the_json_of_a_chat_stays_text(prepare):
    text = json.dumps(chat("a", "b"))
    assert prepare({"a.jsonl": as_lines([{"text": text}])}) == f"«{text}</s>»"


def test_a_template_that_is_named_is_used_or_refused(prepare, tmp_path, braid):
    (tmp_path / "own.jinja").write_text(TEMPLATE.replace("<s>", "#"))
    alpaca = {"a.jsonl": as_lines([{"instruction": "a", "output": "b", "text": "t"}])}
    assert prepare(alpaca, "--chat-template=own.jinja") == "#user\na</s>#assistant\n«b</s>»"
    assert "BOS" in prepare(alpaca, "--chat-template=own.jinja", "--add-bos", status=2)
    assert prepare(alpaca, "--add-bos") == "<s>user\na</s><s>assistant\n«b</s>»"
    assert "no record is a chat" in prepare({"b.jsonl": as_lines(TEXTS)}, "--chat-template=own.jinja", status=2)
    braid("prepare", "a.jsonl", "-o", "bytes.npy", cwd=tmp_path, status=0)
    assert np.load(tmp_path / "bytes.npy").tolist() == list(b"t\n")


def test_a_number_beyond_64_bits_is_refused_only_where_a_chat_shows_it(prepare):
    turns = [turn | {"id": 10**30, "score": float("nan")} for turn in chat("a", "b")]
    assert prepare({"a.jsonl": as_lines([{"messages": turns}])}) == "<s>user\na</s><s>assistant\n«b</s>»"
    turns[1]["tool_calls"] = [{"function": {"name": "f", "arguments": {"n": 10**30}}}]
    assert "64 bits" in prepare({"a.jsonl": as_lines([{"messages": turns}])}, status=2)


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "stream.arrow", "a.csv"])
def test_a_folder_from_the_hub_stands_for_its_train_split(prepare, name):
    files = {f"hub/data/{split}-00000-of-00001.{name}": WRITERS[name]([{"text": split}]) for split in ("train", "test")}
    assert prepare(files | {"hub/README.md": "---\nlicense: mit\n---\nA card."}) == "«train</s>»"
    assert "README.md" in prepare.process.stderr
    assert "test-00000" in prepare.process.stderr


def test_the_folders_of_the_datasets_package_stand_for_their_train_split(prepare, tmp_path):
    import datasets

    source = tmp_path / "my-test-data"
    source.mkdir()
    (source / "train.jsonl").write_text(as_lines(CHATS))
    (source / "test.jsonl").write_text(as_lines(CHATS[::-1]))
    train, test = (prepare({f"my-test-data/{split}.jsonl": None}) for split in ("train", "test"))
    loaded = datasets.load_dataset(str(source), cache_dir=str(tmp_path / "cache"))
    loaded.filter(lambda record: True)
    assert list(tmp_path.glob("cache/**/cache-*.arrow"))
    assert prepare({"cache": None}) == train

    loaded.save_to_disk(tmp_path / "saved")
    loaded.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    assert prepare({"saved": None}) == train
    assert prepare({"saved/test": None}) == test
    assert prepare({"saved/test/*": None}) == test


def test_several_ranks_train_on_a_table_as_on_json_lines(run_job, tmp_path):
    def train(name, contents):
        (tmp_path / name).write_bytes(contents)
        run_job(f"--data.path={name} --job.output=run-{name} --parallel.dp_shard=2")
        return losses(read_metrics(tmp_path / f"run-{name}"))

    assert train("a.parquet", as_parquet(table(TEXTS))) == train("a.jsonl", as_lines(TEXTS).encode())


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.csv", "a.json"])
def test_memory_does_not_grow_with_one_huge_row_group_batch_or_array(bin_dir, tmp_path, name):
    if "BRAID_SANITIZE:STRING=\n" not in (bin_dir.parent / "CMakeCache.txt").read_text():
        pytest.skip("a sanitizer keeps freed memory")
    write = {
        "a.parquet": lambda records: as_parquet(table(records), compression="none"),
        "a.arrow": lambda records: as_arrow(table(records)),
    }.get(name) or (lambda records: WRITERS[name](records).encode())
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))

    # The column "input" is read, and costs no time to tokenise.
    def peak(megabytes):
        (tmp_path / name).write_bytes(write([{"text": "a", "input": f"{i:1000}"} for i in range(1000 * megabytes)]))
        command = ["taskset", "-c", cores, bin_dir / "braid", "prepare", name, "-o", "out.npy"]
        return peak_megabytes(command, tmp_path)

    assert peak(120) - peak(20) < 25


def peak_megabytes(command, folder):
    """A child's peak starts at its parent's, so a small process starts the command."""
    script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, capture_output=True); "
    script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-c", script, *command], cwd=folder, timeout=120)) / 1000


def test_only_a_table_loads_arrow(bin_dir, tmp_path):
    (tmp_path / "bin").mkdir()
    program = shutil.copy(bin_dir / "braid", tmp_path / "bin")
    assert "libarrow" not in subprocess.check_output(["ldd", program], text=True)
    (tmp_path / "a.csv").write_text("text\na\n")
    alone = subprocess.run([program, "prepare", "a.csv", "-o", "a.npy"], cwd=tmp_path, capture_output=True, text=True)
    assert alone.returncode == 2
    assert "libbraid_tables.so" in alone.stderr


def test_text_that_only_looks_like_a_chat_stays_text(prepare):
    staff = json.dumps([{"name": "Ann", "role": "user"}])
    quoted = json.dumps(chat("a", "b"))
    records = [
        {"prompt": "p", "completion": staff},
        {"prompt": "p", "completion": quoted},
        {"text": "t", "conversations": 3},
        {"text": "u", "instruction": "n/a", "output": 0},
    ]
    expected = f"p«{staff}</s>»p«{quoted}</s>t</s>u</s>»"
    assert prepare({"a.jsonl": as_lines(records)}) == expected


def test_what_a_chat_holds_and_the_model_will_not_learn_is_counted(prepare, tmp_path):
    (tmp_path / "bare.jinja").write_text(
        "{% for m in messages if m.role != 'developer' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    question, answer = chat("q", "a")
    records = [
        {"messages": [question, answer | {"tool_calls": [CALL], "reasoning_content": "why"}], "tools": [CALL]},
        {"messages": [{"role": "developer", "content": "d"}, {"role": "critic", "content": "c"}, answer], "input": "i"},
        {"messages": [question, {"role": "ai", "content": None, "refusal": "no"}], "documents": ["a text"]},
    ]
    assert "no»" in prepare({"a.jsonl": as_lines(records)}, "--chat-template=bare.jinja")
    notices = prepare.process.stderr
    for missing in ("the tools", "tool calls", "reasoning_content", "a message of the role 'developer'"):
        assert f"in 1 of the 3 chats, the chat template leaves out {missing}" in notices
    assert "the role 'critic' is not trained on" in notices
    assert "not used: input" in notices
    assert "in 3 of the 3 chats, the chat template ends an answer with no token" in notices

    calls = {"messages": [question, {"role": "assistant", "tool_calls": [CALL]}, question, answer]}
    (tmp_path / "toolless.jinja").write_text(TEMPLATE.replace("{{ m.tool_calls | tojson }}", ""))
    assert prepare({"a.jsonl": as_lines([calls])}, "--chat-template=toolless.jinja").count("«") == 1
    assert "a message that has only calls is not trained on" in prepare.process.stderr

    prepare({"a.jsonl": as_lines([*CHATS, {"messages": [question, answer], "tools": [CALL]}])})
    assert prepare.process.stderr == ""


def test_a_named_template_renders_plain_pairs_and_a_repeated_prompt_counts_once(prepare, tokenizer_folder):
    expected = "<s>user\nq</s><s>assistant\n«a</s>»"
    table = {"a.csv": "question,answer\nq,a\n"}
    fields = ["--prompt-field=question", "--completion-field=answer"]
    assert prepare(table, *fields) == "q«a</s>»"
    assert "without the model's chat template" in prepare.process.stderr
    assert prepare(table, *fields, "--chat-template", tokenizer_folder) == expected
    preferred = {"a.jsonl": as_lines([{"prompt": "q", "chosen": chat("q", "a")}])}
    assert prepare(preferred, "--completion-field=chosen") == expected


def test_likely_mistakes_are_named(prepare, tmp_path):
    prepare({"a.csv": "instruction,output\nq,\nq,a\n"})
    assert "in 1 of the 2 chats, an answer is empty" in prepare.process.stderr
    prepare({"a.txt": "Instruction\tOutput\nq\ta\n"})
    assert "ends in .tsv" in prepare.process.stderr
    assert "orient='records'" in prepare({"a.json": json.dumps({"messages": {"0": chat("q", "a")}})}, status=2)
    (tmp_path / "foreign.jinja").write_text(TEMPLATE.replace("</s>", "<|im_end|>"))
    prepare({"a.jsonl": as_lines(CHATS)}, "--chat-template=foreign.jinja")
    assert '"<|im_end|>", which is no special token' in prepare.process.stderr

"""The manual says what the tree is and what the program does. tests/docs compiles its C++."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, read_metrics

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INCLUDE = r'^#include (?:<(braid/[^>]+)>|"([^"]+)")'
SESSIONS = [found for page in PAGES for found in re.findall(r"```console\n\$ braid (.*)\n([^`]*)```", page.read_text())]


def test_the_reference_of_keys_is_the_programs(braid):
    assert (ROOT / "docs" / "keys.md").read_text() == braid("keys", status=0).stdout, "run: ./run keys > docs/keys.md"


@pytest.mark.parametrize(("command", "output"), SESSIONS, ids=[command for command, _ in SESSIONS])
def test_a_command_prints_what_the_manual_shows(braid, command, output):
    assert braid(*shlex.split(command), cwd=ROOT, status=0).stdout.split() == output.split()


@pytest.fixture(scope="module")
def demo(braid, bin_dir, tmp_path_factory):
    """demo(script, folder) runs commands as a user does, in a copy of the example files.

    To be quick and need no network, a job takes two steps, a tiny model stands in the Hugging Face cache for SmolLM2,
    and `cmake` only links to the examples of this build.
    """
    home = tmp_path_factory.mktemp("home")
    (home / "job.toml").write_text(
        f"job.output = 'run'\ndata.path = '{ROOT / 'README.md'}'\nmodel = {{dim = 16, layers = 1, heads = 2}}\n"
        "training = {steps = 1, seq_len = 1024, global_batch = 1}"
    )
    entry, commit = home / "hub" / "models--HuggingFaceTB--SmolLM2-135M-Instruct", "0" * 40
    braid("train", home / "job.toml", status=0)
    braid("export", home / "run", entry / "snapshots" / commit, status=0)
    (entry / "snapshots" / commit / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(commit)
    programs = {
        "braid": f'[ "$1" != train ] || set -- "$@" --training.steps 2\nexec "{bin_dir}/braid" "$@"',
        "cmake": f'ln -sfn "{bin_dir}" examples/build',
        "torchrun": f'exec "{sys.executable}" -m torch.distributed.run "$@"',
    }
    for name, text in programs.items():
        (home / name).write_text(f"#!/bin/sh\n{text}\n")
        (home / name).chmod(0o755)
    path = os.pathsep.join([str(home), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "HF_HUB_CACHE": str(home / "hub")}

    def run(script, folder):
        for name in ("configs", "docs", "examples", "scripts"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("build"))
        subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, check=True, timeout=240)

    return run


TASKS = re.findall(r"\(docs/(.*?)\)", PAGES[0].read_text().partition("| I want to |")[2].partition("\n\n")[0])


@pytest.mark.parametrize("name", TASKS)
def test_the_page_of_a_task_begins_with_commands_that_run(demo, tmp_path, name):
    opening = (ROOT / "docs" / name).read_text().partition("\n## ")[0]
    script = re.search(r"```sh\n(.*?)```", opening, re.DOTALL)[1]
    demo(script, tmp_path)
    assert [len(read_metrics(run)) for run in tmp_path.glob("runs/*")] == [2] * script.count("braid train")


def test_the_readme_lists_the_tasks_and_every_other_page():
    assert {"porting.md", "fine-tuning.md", "pre-training.md", "clusters.md", "from-trl.md"} <= set(TASKS)
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_keys_that_a_page_names_exist(page):
    keys = set(re.findall(r"^\| `(\w+\.\w+)`", (ROOT / "docs" / "keys.md").read_text(), re.MULTILINE))
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = re.findall(rf"(?:`|--)((?:{sections})\.\w+)(?=[` =])", page.read_text())
    files = (".jsonl", ".pt", ".toml", ".safetensors", ".h", ".md")
    torchtitans = {"job.description", "model.name", "model.flavor"}
    allowed = keys | torchtitans if page.name == "from-torchtitan.md" else keys
    assert {name for name in named if not name.endswith(files)} - allowed == set()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"(?<!\[)\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def sources(*folders):
    return [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cpp", ".cu")]


def includes(file):
    """The project's own headers that a file includes, as they are written: "braid/comm/group.h", "comm/session.h"."""
    return [public or private for public, private in re.findall(INCLUDE, file.read_text(), re.MULTILINE)]


def rows_of(tree):
    """The row of each folder in the table "Under `tree`" of docs/architecture.md."""
    table = (ROOT / "docs" / "architecture.md").read_text().partition(f"| Under `{tree}/` |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)/`", row.split("|")[1]) for row in table.splitlines()[2:]]
    row_of = {folder: index for index, row in enumerate(rows) for folder in row}
    assert set(row_of) == {folder.name for folder in (ROOT / tree).iterdir() if folder.is_dir()}
    return row_of


def folder_of(path):
    """The folder that a header or a source belongs to. None for those directly in include/braid/."""
    parts = path.removeprefix("braid/").split("/")
    return "autograd" if path == "braid/nn/backward.h" else parts[0] if len(parts) > 1 else None


def test_a_folder_of_the_library_includes_only_from_the_rows_above_it():
    row_of = rows_of("src")
    upward = []
    for tree in ("src", "include"):
        for file in sources(tree):
            own = folder_of(file.relative_to(ROOT / tree).as_posix())
            for header in includes(file) if own else []:
                if (other := folder_of(header)) not in (None, own) and row_of[other] >= row_of[own]:
                    upward.append(f"{file.relative_to(ROOT)}: {header}")
    assert upward == []


def test_the_trainer_includes_only_public_headers_support_and_the_rows_above():
    row_of = {"support": -1, **rows_of("trainer"), "cli": 99}
    wrong = []
    for file in sources("trainer", "cli"):
        own = file.relative_to(ROOT).as_posix().removeprefix("trainer/").split("/")[0]
        for header in includes(file):
            other = folder_of(header) or own
            if not header.startswith("braid/") and other != own and row_of.get(other, 100) >= row_of[own]:
                wrong.append(f"{file.relative_to(ROOT)}: {header}")
    assert wrong == []


def test_only_torch_internals_names_the_private_interfaces_of_libtorch():
    private = (
        r"torch/csrc/autograd/|torch::autograd::(?!(?:grad|Function|AutogradContext)\b)\w+"
        r"|\bimpl::\w+|\bat::detail::\w+|unsafeGet\w+"
    )
    named = [
        f"{file.relative_to(ROOT)}: {name}"
        for file in sources("include", "src", "trainer", "cli", "examples", "bench")
        if not file.is_relative_to(ROOT / "src" / "torch_internals")
        for name in sorted(set(re.findall(private, file.read_text())))
    ]
    assert named == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    for name in re.findall(r"`((?:braid|include|src|trainer|tests)/[\w/]+\.(?:h|cpp|py))`", page.read_text()):
        assert (ROOT / name).exists() or (ROOT / "include" / name).exists(), name

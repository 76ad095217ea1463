"""The manual says what the tree is and what the program does. tests/docs compiles its C++."""

import re
import shlex

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SESSIONS = [found for page in PAGES for found in re.findall(r"```console\n\$ braid (.*)\n([^`]*)```", page.read_text())]


def test_the_reference_of_keys_is_the_programs(braid):
    assert (ROOT / "docs" / "keys.md").read_text() == braid("keys", status=0).stdout, "run: ./run keys > docs/keys.md"


@pytest.mark.parametrize(("command", "output"), SESSIONS, ids=[command for command, _ in SESSIONS])
def test_a_command_prints_what_the_manual_shows(braid, command, output):
    assert braid(*shlex.split(command), cwd=ROOT, status=0).stdout.split() == output.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"(?<!\[)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_a_folder_includes_only_from_the_rows_above_it():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Folders")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)/`", row.split("|")[1]) for row in table.splitlines() if row.startswith("| `")]
    level = {folder: index for index, row in enumerate(rows) for folder in row}
    assert set(level) == {folder.name for folder in (ROOT / "braid").iterdir() if folder.is_dir()}
    for folder in level:
        for file in (ROOT / "braid" / folder).rglob("*.[hc]*"):
            for other in re.findall(r"#include <braid/(\w+)/", file.read_text()):
                assert other == folder or level[other] < level[folder], file

"""Tables in Markdown, and the sections of docs/performance.md that the benchmarks write."""

import re
import statistics
from collections.abc import Iterable
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"


def summary(values: Iterable[float], form: str) -> str:
    """The median over the rounds, and their range if there are several."""
    ordered = sorted(values)
    if not ordered:
        return "-"
    spread = f" ({ordered[0]:{form}} to {ordered[-1]:{form}})" if len(ordered) > 1 else ""
    return f"{statistics.median(ordered):{form}}{spread}"


def ratio(values: Iterable[float]) -> str:
    """The summary of a ratio to the peer, with its median in bold."""
    return re.sub(r"^\S+", r"**\g<0>**", summary(values, ".2f"))


def median(values: Iterable[float], form: str) -> str:
    return summary(values, form).partition(" ")[0]


def table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(cells.values()) for cells in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def section(name: str) -> re.Pattern[str]:
    return re.compile(rf"<!-- bench {name} -->\n(.*?)<!-- end -->", re.DOTALL)


def write_section(name: str, text: str) -> None:
    page, places = section(name).subn(
        lambda _: f"<!-- bench {name} -->\n\n{text.strip()}\n\n<!-- end -->", PAGE.read_text()
    )
    if places != 1:
        raise LookupError(f"{PAGE} must have one '<!-- bench {name} -->' before an '<!-- end -->', but has {places}")
    PAGE.write_text(page)

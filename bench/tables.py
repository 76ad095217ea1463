"""Tables in Markdown, and the sections of docs/performance.md that the benchmarks write."""

import re
import statistics
from collections.abc import Iterable
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"


def summary(values: Iterable[float], form: str) -> str:
    """The median over the rounds, and their range if there are several."""
    ordered = sorted(values)
    if not ordered:
        return "-"
    spread = f" ({ordered[0]:{form}} to {ordered[-1]:{form}})" if len(ordered) > 1 else ""
    return f"{statistics.median(ordered):{form}}{spread}"


def table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(cells.values()) for cells in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def section(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- bench {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def write_section(name: str, text: str) -> None:
    PAGE.write_text(section(name).sub(lambda _: f"\n{text.strip()}\n\n", PAGE.read_text(), count=1))


def draw_chart(workloads: list[str]) -> None:
    """Draws the ratios in the page's tables of those workloads."""
    left, unit, row, panel = 90, 130, 24, 400
    parts = []
    height = 0
    for index, name in enumerate(workloads):
        ratios = re.findall(
            r"^\| (\S+) \| \*\*([\d.]+)", "".join(section(name).findall(PAGE.read_text())), re.MULTILINE
        )
        x, bottom = index * panel + left, 32 + row * len(ratios)
        parts.append(f'<text x="{x}" y="18" font-weight="bold">{name}: speed over PyTorch\'s</text>')
        for place, (layout, ratio) in enumerate(ratios):
            y, width = 30 + row * place, round(unit * float(ratio))
            parts.append(f'<text x="{x - 8}" y="{y + 14}" text-anchor="end">{escape(layout)}</text>')
            parts.append(f'<rect x="{x}" y="{y}" width="{width}" height="{row - 5}" fill="#9cc7f0"/>')
            parts.append(f'<text x="{x + width + 5}" y="{y + 14}">{ratio}×</text>')
        parts.append(f'<path d="M{x + unit} 26V{bottom}" stroke="#c8362f" stroke-dasharray="4 3"/>')
        parts.append(f'<text x="{x + unit}" y="{bottom + 14}" text-anchor="middle" fill="#c8362f">PyTorch</text>')
        height = max(height, bottom + 22)
    size = f'width="{panel * len(workloads)}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (PAGE.parent / "images" / "speed.svg").write_text(
        "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
    )

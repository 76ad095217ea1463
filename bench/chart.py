"""The chart of docs/performance.md, which is drawn from the ratios in that page's tables."""

import re
from html import escape
from itertools import product

from bench import tables
from bench.workloads import DTYPES, WORKLOADS

LEFT, WIDTH, LINE = 100, 640, 22


def draw() -> None:
    page = tables.PAGE.read_text()
    groups = {}
    for dtype, name in product(DTYPES, WORKLOADS):
        table = "".join(tables.section(f"{name} {dtype}").findall(page))
        if ratios := re.findall(r"^\| (\S+) \| \*\*([\d.]+)", table, re.MULTILINE):
            groups[f"{name}, {dtype}"] = [(layout, float(ratio)) for layout, ratio in ratios]
    unit = (WIDTH - LEFT - 60) / max((ratio for bars in groups.values() for _, ratio in bars), default=1)

    parts = []
    y = 4
    for title, bars in groups.items():
        parts.append(f'<text x="{LEFT}" y="{y + 16}" font-weight="bold">{escape(title)}</text>')
        top = y = y + LINE
        for layout, ratio in bars:
            width = round(unit * ratio)
            parts.append(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(layout)}</text>')
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="{LINE - 4}" fill="#9cc7f0"/>')
            parts.append(f'<text x="{LEFT + width + 5}" y="{y + 14}">{ratio:.2f}×</text>')
            y += LINE
        parts.append(f'<path d="M{LEFT + unit:.0f} {top - 2}V{y}" stroke="#c8362f" stroke-dasharray="4 3"/>')
    parts.append(
        f'<text x="{LEFT + unit:.0f}" y="{y + 14}" text-anchor="middle" fill="#c8362f">PyTorch\'s speed</text>'
    )
    size = f'width="{WIDTH}" height="{y + LINE}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (tables.PAGE.parent / "images" / "speed.svg").write_text(
        "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
    )

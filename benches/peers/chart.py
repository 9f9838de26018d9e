"""Draws docs/performance.svg from each row of docs/performance.md that has a ratio to a peer. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"

rows, section, column = [], "", None
for line in (DOCS / "performance.md").read_text().splitlines():
    cells = [cell.strip() for cell in line.split("|")[1:-1]]
    if line.startswith("## "):
        section, column = line[3:], None
    elif "Ratio" in cells:
        column = cells.index("Ratio")
    elif not cells:
        column = None
    elif column and (ratio := re.fullmatch(r"([\d.]+) \(([\d.]+)–([\d.]+)\)", cells[column])):
        rows.append((f"{section}: {cells[0]}".replace("`", ""), *map(float, ratio.groups())))

names, medians, lows, highs = zip(*reversed(rows))
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
figure, axes = plt.subplots(figsize=(9, 0.22 * len(rows) + 0.8))
axes.barh(names, [median - 1 for median in medians], left=1, color=["#2b7bba" if m >= 1 else "#d9772b" for m in medians])
axes.hlines(names, lows, highs, color="black", linewidth=1)
axes.axvline(1, color="gray", linewidth=0.8)
axes.set_xscale("log", base=2)
axes.xaxis.set_major_formatter("{x:g}×")
axes.set(xlabel="The pool's rate over its peer's: median and quartiles", ylim=(-1, len(rows)))
figure.savefig(DOCS / "performance.svg", bbox_inches="tight", metadata={"Date": None})

"""Draws docs/speed.svg from the README's table of speed-ups. Run it whenever that table changes."""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
README, CHART = ROOT / "README.md", ROOT / "docs/speed.svg"
TIMES = "\N{MULTIPLICATION SIGN}"
# The background is the page's own, so these have a contrast of about 4 against both white and black.
INK, BAR = "#757d87", "#2f81c4"
STYLE = {
    **dict.fromkeys(["text.color", "xtick.color", "ytick.color", "axes.labelcolor", "axes.edgecolor"], INK),
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],  # laid out for the widest, so that no label is cut
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "warploom",  # the same table gives the same file
}


class Row(NamedTuple):
    work: str
    speedup: str
    peer: str


def read_table(readme: str) -> list[Row]:
    section = readme.partition("\n## Speed\n")[2].partition("\n## ")[0]
    lines = [line for line in section.replace("`", "").splitlines() if line.startswith("|")][2:]
    rows = [Row(*(cell.strip() for cell in line.strip("|").split("|"))) for line in lines]
    for row in rows:
        if not re.fullmatch(rf"\d+(\.\d+)?{TIMES}", row.speedup):
            raise ValueError(f"the speed-up of {row.work!r} must be one figure such as 1.2{TIMES}, not {row.speedup!r}")
    return rows


@matplotlib.rc_context(STYLE)
def draw(rows: list[Row], path: Path) -> None:
    speedups, places = [float(row.speedup.removesuffix(TIMES)) for row in rows], range(len(rows))
    figure = Figure(figsize=(8.6, 0.5 + 0.18 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(places, [speedup - 1 for speedup in speedups], left=1, height=0.68, color=BAR)
    axes.bar_label(bars, [row.speedup for row in rows], padding=3, color=BAR, weight="bold")
    axes.set_xscale("log")
    ticks = [tick for tick in (1, 2, 4, 8, 16) if tick <= max(speedups)]
    axes.set_xticks(ticks, [f"{tick}{TIMES}" for tick in ticks])
    axes.set(xlim=(min(1, *speedups), 1.7 * max(speedups)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Speed-up on an H100 over the peer at right (log scale)")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    peers = axes.secondary_yaxis("right")
    peers.spines["right"].set_visible(False)
    for side, labels in (axes, [row.work for row in rows]), (peers, [row.peer for row in rows]):
        side.set_yticks(places, labels)
        side.tick_params(axis="y", length=0)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(read_table(README.read_text(encoding="utf-8")), CHART)
    print(f"Wrote {CHART}")

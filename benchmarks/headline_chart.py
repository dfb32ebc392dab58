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
INK, WIN, LOSS = "#757d87", "#2f81c4", "#c4641f"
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
    for place, row, speedup in zip(places, rows, speedups, strict=True):
        colour = WIN if speedup >= 1 else LOSS
        bar = axes.barh(place, abs(speedup - 1), left=min(speedup, 1), height=0.68, color=colour)
        axes.bar_label(bar, [row.speedup], padding=3, color=colour, weight="bold")
    axes.set_xscale("log")
    ticks = [tick for tick in (1, 2, 4, 8, 16) if tick <= max(speedups)]
    axes.set_xticks(ticks, [f"{tick}{TIMES}" for tick in ticks])
    axes.set(xlim=(min(1, *speedups), 2.2 * max(speedups)), ylim=(len(rows) - 0.4, -0.6))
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

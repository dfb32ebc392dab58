"""A fit as a chart: measured points on predicted lines, and the errors below."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from warploom.cli.charts import label_sweep, plain_text, save
from warploom.planner.model import bus_factor

_KEYS = "bytes", "measured_microseconds", "predicted_microseconds", "error"


@plain_text
def draw(name: str, runs: Sequence[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 9), layout="constrained")
    time, rate, miss = figure.subplots(3, sharex=True, height_ratios=(3, 2, 1.5))
    for index, run in enumerate(runs):
        sizes, measured, predicted, errors = np.array([[row[key] for key in _KEYS] for row in run["sizes"]]).T
        moved, colour = sizes * bus_factor(run["collective"], run["gpus"]) / 1e3, f"C{index}"
        label = f"{run['library']} {run['collective']}, {run['gpus']:,} GPUs: {Path(run['log']).name}"
        time.plot(sizes, measured, "o", color=colour, markersize=3.5, label=label)
        time.plot(sizes, predicted, color=colour, linewidth=1)
        rate.plot(sizes, moved / measured, "o", sizes, moved / predicted, color=colour, markersize=3.5, linewidth=1)
        miss.plot(sizes, 100 * errors, ".-", color=colour, linewidth=0.6)
        flagged = np.isin(sizes, [size for finding in run["findings"] for size in finding["sizes"]])
        time.plot(sizes[flagged], measured[flagged], "o", color="black", fillstyle="none", markersize=8)
    label_sweep(time, rate, miss)
    time.legend(fontsize=8, frameon=False)
    miss.axhline(0, color="black", linewidth=0.8)
    miss.set_ylabel("error, %")
    figure.suptitle(f"{name}: points are measured, lines are predicted, and circled sizes are flagged", fontsize=11)
    save(figure, path)

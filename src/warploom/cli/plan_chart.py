"""A sweep as a chart: each algorithm's time and bus bandwidth, and the sizes at which the winner changes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from warploom.cli.charts import label_sweep, plain_text, save
from warploom.cli.plan_words import method
from warploom.planner.prediction import Prediction
from warploom.planner.sizes import format_size

_STYLES = {"ll": ":", "ll128": "--"}


@plain_text
def draw(title: str, at: Callable[[float], Prediction], ranges: Sequence[dict[str, Any]], path: Path) -> None:
    first, last = ranges[0]["smallest_bytes"], ranges[-1]["largest_bytes"]
    points = [at(size) for size in np.geomspace(float(first), float(last), 120)]
    sizes, best = np.array([p.nbytes for p in points], float), np.array([p.microseconds for p in points])
    moved = best * [point.bus_bandwidth for point in points]
    curves = defaultdict(list)
    for point in points:
        curves[point.algorithm, point.protocol].append(point.microseconds)
        for other in point.alternatives:
            if other.microseconds:
                curves[other.algorithm, other.protocol].append(other.microseconds)
    colours = {name: f"C{index}" for index, name in enumerate(sorted({name for name, _ in curves}))}

    figure = Figure(figsize=(11, 7.5), layout="constrained")
    time, rate = figure.subplots(2, sharex=True)

    def line(microseconds: Any, label: str, **style: Any) -> None:
        time.plot(sizes, microseconds, label=label, **style)
        rate.plot(sizes, moved / microseconds, **style)

    line(best, "chosen", color="black", linewidth=6, alpha=0.2)
    for (name, protocol), times in sorted(curves.items()):
        dashes = _STYLES.get(protocol or "", "-")
        line(times, method(name, protocol), color=colours[name], linestyle=dashes, linewidth=1.2)
    doubtful = [point.extrapolated for point in points]
    for axes in (time, rate):
        if any(doubtful):
            across = axes.get_xaxis_transform()
            axes.fill_between(sizes, 0, 1, where=doubtful, transform=across, color="0.94", label="extrapolation")
        for each in ranges[1:]:
            axes.axvline(each["smallest_bytes"], color="0.4", linewidth=0.8)
    for each in ranges:
        words = f"{method(each['algorithm'], each['protocol'])} from {format_size(each['smallest_bytes'])}"
        corner = {"xycoords": time.get_xaxis_transform(), "xytext": (3, 0), "textcoords": "offset points"}
        time.annotate(words, (each["smallest_bytes"], 1), **corner, rotation=90, va="top", fontsize=8)
    label_sweep(time, rate, rate)
    time.set_xlim(first, last)
    time.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8, frameon=False)
    figure.suptitle(f"Predicted: {title}", fontsize=11)
    save(figure, path)

"""What --chart draws. Importing it needs matplotlib."""

import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from warploom.bench.record import Run
from warploom.cli.output import facts, method
from warploom.planner.model import bus_factor
from warploom.planner.prediction import Prediction
from warploom.planner.units import format_size
from warploom.runtime.files import write_file

_WIN, _LOSS = "#2a7ab0", "#d9772b"
_STYLES = {"ll": ":", "ll128": "--"}
_FIT_KEYS = "bytes", "measured_microseconds", "predicted_microseconds", "error"
# Labels come from users' files, and a `$` in one must not start a formula.
_plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"})


def _drawable(text: str) -> str:
    """Without lone surrogates, which stand for the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _label_sweep(time: Axes, rate: Axes, lowest: Axes) -> None:
    """Panels of time and bus bandwidth, which share their axis of message sizes with the lowest panel."""
    time.set(yscale="log", ylabel="time, us")
    time.set_xscale("log", base=2)
    time.yaxis.set_major_formatter("{x:,.0f}")
    time.yaxis.set_minor_formatter("")
    rate.set(ylabel="bus bandwidth, GB/s", ylim=(0, None))
    lowest.set_xlabel("size of the full buffer")
    lowest.xaxis.set_major_formatter(lambda size, _: format_size(round(size)))


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    for text in figure.findobj(Text):
        text.set_text(_drawable(text.get_text()))
    image = io.BytesIO()  # the PDF writer hides a full disk behind an error of its own
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=130)
    write_file(path, image.getvalue())


@_plain_text
def draw_speedups(run: Run, path: Path) -> None:
    results = run.results
    figure = Figure(figsize=(10, 1.4 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    speedups = [result.speedup for result in results]
    bars = axes.barh(range(len(results)), speedups, color=[_LOSS if r.lost else _WIN for r in results])
    notes = ["failed" if r.fault else f"{r.speedup:.2f}x {r.fastest_peer}" for r in results]
    axes.bar_label(bars, notes, padding=3, fontsize=9, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [_drawable(result.label) for result in results], fontsize=9)
    axes.set(xlim=(0, 1.25 * max(1, *speedups)), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("warploom's speed-up over the fastest peer (under 1 is a loss)")
    figure.suptitle(facts(run.machine), fontsize=9)
    _save(figure, path)


@_plain_text
def draw_sweep(title: str, at: Callable[[float], Prediction], ranges: Sequence[dict[str, Any]], path: Path) -> None:
    """Each algorithm's time and bus bandwidth, and the sizes at which the winner changes."""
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
    _label_sweep(time, rate, rate)
    time.set_xlim(first, last)
    time.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8, frameon=False)
    figure.suptitle(f"Predicted: {title}", fontsize=11)
    _save(figure, path)


@_plain_text
def draw_fit(name: str, runs: Sequence[dict[str, Any]], path: Path) -> None:
    """Measured points on predicted lines, and the errors below."""
    figure = Figure(figsize=(10, 9), layout="constrained")
    time, rate, miss = figure.subplots(3, sharex=True, height_ratios=(3, 2, 1.5))
    for index, run in enumerate(runs):
        sizes, measured, predicted, errors = np.array([[row[key] for key in _FIT_KEYS] for row in run["sizes"]]).T
        moved, colour = sizes * bus_factor(run["collective"], run["gpus"]) / 1e3, f"C{index}"
        label = f"{run['library']} {run['collective']}, {run['gpus']:,} GPUs: {Path(run['log']).name}"
        time.plot(sizes, measured, "o", color=colour, markersize=3.5, label=label)
        time.plot(sizes, predicted, color=colour, linewidth=1)
        rate.plot(sizes, moved / measured, "o", sizes, moved / predicted, color=colour, markersize=3.5, linewidth=1)
        miss.plot(sizes, 100 * errors, ".-", color=colour, linewidth=0.6)
        flagged = np.isin(sizes, [size for finding in run["findings"] for size in finding["sizes"]])
        time.plot(sizes[flagged], measured[flagged], "o", color="black", fillstyle="none", markersize=8)
    _label_sweep(time, rate, miss)
    time.legend(fontsize=8, frameon=False)
    miss.axhline(0, color="black", linewidth=0.8)
    miss.set_ylabel("error, %")
    figure.suptitle(f"{name}: points are measured, lines are predicted, and circled sizes are flagged", fontsize=11)
    _save(figure, path)

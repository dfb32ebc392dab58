"""A run as a bar chart of speed-ups."""

from pathlib import Path

from matplotlib.figure import Figure

from warploom.bench.record import Run
from warploom.cli.charts import drawable, plain_text, save

WIN, LOSS = "#2a7ab0", "#d9772b"


@plain_text
def draw(run: Run, path: Path) -> None:
    results = run.results
    figure = Figure(figsize=(10, 1.4 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    speedups = [result.speedup for result in results]
    bars = axes.barh(range(len(results)), speedups, color=[LOSS if r.lost else WIN for r in results])
    notes = ["failed" if r.fault else f"{r.speedup:.2f}x {r.fastest_peer}" for r in results]
    axes.bar_label(bars, notes, padding=3, fontsize=9, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [drawable(result.label) for result in results], fontsize=9)
    axes.set(xlim=(0, 1.25 * max(1, *speedups)), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("warploom's speed-up over the fastest peer (under 1 is a loss)")
    figure.suptitle(", ".join(f"{key} {value}" for key, value in run.machine.items()), fontsize=9)
    save(figure, path)

"""`warploom try`."""

import argparse
import math
from typing import Any

from warploom.cli import options
from warploom.cli.output import Outcome, Part, facts, table

_METHODS = {"graph": "CUDA graph replay", "wall": "wall clock"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_quantize(parser)
    parser.add_argument(
        "--batch", type=options.positive, help="default: 8 sequences or 32 images, or 1 without a Hopper GPU"
    )
    parser.add_argument(
        "--length", type=options.positive, help="tokens (default: 128), or an image's side (default: the model's own)"
    )


def _figures(data: dict[str, Any]) -> list[Part]:
    times = {
        label: data["microseconds"][method] for method, label in _METHODS.items() if method in data["microseconds"]
    }
    rows = [
        [
            name,
            *(f"{each[name] / 1e3:.3f}" for each in times.values()),
            "not finite" if error is None else f"{error:.3g}",
        ]
        for name, error in data["errors"].items()
    ]
    parts: list[Part] = [table(["", *(f"{label}, ms" for label in times), "largest error against fp32"], rows), ""]
    for label, each in times.items():
        eager, inductor = (each[name] / each["warploom"] for name in ("eager", "inductor"))
        parts.append(f"By {label}, warploom runs at {inductor:.2f}x Inductor's speed and {eager:.2f}x eager's.")
    ours, stock = (data["errors"][name] for name in ("warploom", "eager"))
    if data["quantize"] and ours and stock:
        parts.append(
            f"With {data['quantize']}, warploom's error is {ours / stock:.1f}x that of eager in {data['dtype']}."
        )
    parts.append(f"One call makes {data['launches']} warploom launches and {data['fallbacks']} fallbacks.")
    return parts + data["notes"]


def run(arguments: argparse.Namespace) -> Outcome:
    import warploom as wl
    from warploom.bench import machine, models

    checkpoint, host = models.find(arguments.model, arguments.dtype, quantized=True), machine.describe_machine()

    from warploom.bench.trial import run_trial

    trial = run_trial(checkpoint, arguments.batch, arguments.length, arguments.quantize)
    setup = {"batch": trial.batch, "length": trial.length, "dtype": checkpoint.dtype_name}
    data: dict[str, Any] = {
        "model": checkpoint.name,
        "kind": checkpoint.kind,
        **setup,
        "quantize": arguments.quantize,
        "machine": host,
        "path": "kernels" if trial.launches else "reference",
        "microseconds": trial.microseconds,
        "errors": {name: error if math.isfinite(error) else None for name, error in trial.errors.items()},
        "launches": trial.launches,
        "fallbacks": trial.fallbacks,
        "compiles": wl.stats().compiles,
        "report": trial.report.as_dict(),
        "notes": trial.notes,
    }
    heading = f"{checkpoint.name} ({checkpoint.kind}) on random inputs: {facts(setup)}"
    return Outcome(data, [str(trial.report), "", heading, facts(data["machine"]), "", *_figures(data)])

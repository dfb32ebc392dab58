"""`warploom fit`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from warploom.bench import Refusal, progress, refusing
from warploom.cli.options import check_outputs, positive
from warploom.cli.output import Outcome, Part, method, table
from warploom.planner import fitting, systemfile
from warploom.planner.health import findings
from warploom.planner.logs import read_logs
from warploom.planner.model import COLLECTIVES
from warploom.planner.presets import NETWORKS, SYSTEMS, preset_for
from warploom.planner.request import one_of
from warploom.planner.sweeps import Sweep, sweep_of
from warploom.planner.systems import PARTS, System
from warploom.planner.units import format_size
from warploom.runtime.files import write_file

_MOST_RUNS, _MOST_ROWS_SHOWN = 100, 40
_UNFITTED_GPU = (
    "Its [gpu] is not fitted but {0.name}'s, with {0.gpu.memory_gb:g} GB and {0.gpu.tflops:g} TFLOPS: "
    "check that before planning a model."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", type=Path, metavar="LOG", help="from nccl-tests or `bench collectives`, as text or JSON")
    add("-o", "--out", type=Path, default=Path("fitted.toml"), metavar="FILE", help="default: fitted.toml")
    add("--chart", type=Path, metavar="FILE", help="plot measured against predicted, as .png, .svg or .pdf")
    add("--system", help=f"to start from: a TOML file, or one of {', '.join(SYSTEMS)} (default: by the logs' GPU)")
    add("--network", help=f"to start from, in place of the system's own: one of {', '.join(NETWORKS)}")
    add = parser.add_argument_group("for logs that do not say").add_argument
    add("--collective", help=f"one of {', '.join(COLLECTIVES)}")
    add("--gpus", type=positive, help="in all")
    add("--nodes", type=positive, help="default: as few as hold the GPUs")
    add("--algorithm", help="what NCCL_ALGO was (default: the fastest at each size)")


def _check_files(arguments: argparse.Namespace) -> None:
    out, chart = arguments.out, arguments.chart
    check_outputs(out, chart=chart)
    if out.is_file():
        with out.open(encoding="utf-8-sig", errors="replace") as file:
            if file.read(len(systemfile.HEADING)) not in ("", systemfile.HEADING):
                raise Refusal(f"{out} exists and is not an earlier fit, so it is kept: name another file with --out")
    if chart and os.path.realpath(chart) in map(os.path.realpath, (out, *arguments.logs)):
        raise Refusal(f"--chart {chart} needs a file of its own")


def _sweeps(arguments: argparse.Namespace) -> list[Sweep]:
    given = {name: getattr(arguments, name) for name in ("collective", "gpus", "nodes", "algorithm")}
    if arguments.collective:
        one_of("--collective", arguments.collective, COLLECTIVES)
    logs = [log for path in dict.fromkeys(arguments.logs) for log in read_logs(path)]
    if len(logs) > _MOST_RUNS:
        raise Refusal(f"the logs hold {len(logs)} runs, and a fit takes up to {_MOST_RUNS}")
    return [sweep_of(log, **given) for log in logs]


def _start(arguments: argparse.Namespace, sweeps: Sequence[Sweep]) -> tuple[System, list[str]]:
    system = systemfile.load_system(arguments.system) if arguments.system else fitting.nearest_preset(sweeps)
    if arguments.network:
        system = replace(system, network=systemfile.load_network(arguments.network))
    system, notes = fitting.shaped(system, sweeps), []
    if not arguments.system and not any(preset_for(sweep.card) for sweep in sweeps):
        notes.append(f"No log names a GPU that has a preset. {system.name} is the nearest; --system names another.")
    across = [ranks for sweep in sweeps if (ranks := fitting.job_of(sweep, system).ranks).domains > 1]
    if across and all(ranks.domains == 2 and ranks.per_domain > 1 for ranks in across):
        notes.append(
            "On two nodes, the links inside a node can hide the network's bandwidth: add a run on four or more."
        )
    return system, notes


def _residuals(sweep: Sweep, system: System, base: System) -> dict[str, Any]:
    times = fitting.predicted(sweep, system)
    errors = times / sweep.microseconds - 1
    columns = sweep.sizes.tolist(), sweep.microseconds.tolist(), times.tolist(), errors.tolist()
    keys = "bytes", "measured_microseconds", "predicted_microseconds", "error", "algorithm", "protocol"
    return {
        "log": sweep.name,
        "collective": sweep.collective,
        "library": sweep.library,
        "gpus": sweep.gpus,
        "nodes": fitting.job_of(sweep, system).ranks.nodes,
        "median_error": float(np.median(np.abs(errors))),
        "worst_error": float(np.abs(errors).max()),
        "findings": [finding._asdict() for finding in findings(sweep, system, base)],
        "sizes": [
            dict(zip(keys, (*figures, *winner), strict=True))
            for *figures, winner in zip(*columns, fitting.winners(sweep, system), strict=True)
        ],
    }


def _sizes_table(run: dict[str, Any]) -> Part:
    rows = (
        (
            format_size(row["bytes"]),
            method(row["algorithm"], row["protocol"]),
            f"{row['measured_microseconds']:,.1f}",
            f"{row['predicted_microseconds']:,.1f}",
            f"{row['error']:+.1%}",
        )
        for row in run["sizes"]
    )
    return table(("size", "fitted as", "measured us", "predicted us", "error"), rows, text_columns=2)


def _runs_table(runs: Sequence[dict[str, Any]]) -> Part:
    rows = (
        (
            *(str(run[key]) for key in ("log", "collective", "library", "gpus", "nodes")),
            str(len(run["sizes"])),
            *(f"{run[key]:.1%}" for key in ("median_error", "worst_error")),
        )
        for run in runs
    )
    headers = "log", "collective", "library", "GPUs", "nodes", "sizes", "median error", "worst"
    return table(headers, rows, text_columns=3)


def _constants_table(system: System, base: System) -> Part:
    rows = [
        (f"{name}.{constant}", f"{getattr(old, constant):g}", f"{getattr(part, constant):g}")
        for name in PARTS
        if (part := getattr(system, name)) != (old := getattr(base, name))
        for constant in part.evidence.constants
    ]
    return table(("fitted constant", base.name, "now"), rows)


@refusing(ValueError)
def run(arguments: argparse.Namespace) -> Outcome:
    _check_files(arguments)
    sweeps = _sweeps(arguments)
    base, notes = _start(arguments, sweeps)
    progress(f"Fitting {sum(len(sweep.sizes) for sweep in sweeps):,} times, starting from {base.name}")
    system = replace(fitting.fit(sweeps, base), name=arguments.out.stem)
    if system.network != base.network:
        system = replace(system, network=replace(system.network, name="fitted"))
    runs = [_residuals(sweep, system, base) for sweep in sweeps]
    write_file(arguments.out, systemfile.dumps(system).encode(errors="replace"))
    if arguments.chart:
        from warploom.cli.charts import draw_fit

        draw_fit(system.name, runs, arguments.chart)

    flags = [f"{run['log']}: {finding['message']}" for run in runs for finding in run["findings"]]
    parts: list[Part] = [_constants_table(system, base), ""]
    if len(runs) == 1 and len(runs[0]["sizes"]) <= _MOST_ROWS_SHOWN:
        parts += [_sizes_table(runs[0]), ""]
    parts += [_runs_table(runs), "", *(flags or ["Nothing looks unhealthy."]), *notes]
    parts += ["", f"Saved {arguments.out}. Give it to `warploom plan` as --system.", _UNFITTED_GPU.format(base)]
    data = {"file": str(arguments.out), "base": base.name, "system": asdict(system), "runs": runs, "notes": notes}
    return Outcome(data, parts)

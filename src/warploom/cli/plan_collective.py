"""`warploom plan` for a collective: one message, or a sweep of sizes."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warploom.cli import options
from warploom.cli.output import Outcome, Part, method, table
from warploom.planner.layouts import Cluster
from warploom.planner.prediction import Prediction, crossovers, predict
from warploom.planner.units import duration, format_size

_SWEEP = (2**10, 2**33)


def add_arguments(group: argparse._ArgumentGroup) -> list[argparse.Action]:
    add = group.add_argument
    return [
        add("--size", type=options.size, help="one message: the full buffer, such as 256MiB, 256M or 1e9"),
        add("--sweep", type=options.size, nargs=2, metavar=("FROM", "TO"), help="without --size (default: 1KiB 8GiB)"),
        add("--algorithm", help="in place of the fastest"),
        add("--protocol", help="with --size: ll, ll128 or simple, in place of the fastest"),
        add("--chart", type=Path, metavar="FILE", help="draw the sweep as .png, .svg or .pdf"),
    ]


def _as_json(found: Prediction) -> dict[str, Any]:
    return asdict(found) | {"alternatives": [other._asdict() for other in found.alternatives]}


def _message(found: Prediction, cluster: Cluster) -> Outcome:
    others = [
        (method(each.algorithm, each.protocol), each.reason, duration(each.microseconds) if each.microseconds else "")
        for each in found.alternatives
    ]
    parts: list[Part] = [
        f"{found.collective} of {format_size(found.nbytes)} on {cluster}",
        f"\n{duration(found.microseconds)} by {found.library}'s {method(found.algorithm, found.protocol)}",
        f"Latency term {duration(found.latency_microseconds)}, bandwidth term {duration(found.bandwidth_microseconds)}",
        f"Bus bandwidth {found.bus_bandwidth:,.2f} GB/s, algorithm bandwidth {found.algorithm_bandwidth:,.2f} GB/s",
        f"Extrapolation: {'yes' if found.extrapolated else 'no'}",
        *(f"  {note}" for note in found.notes),
    ]
    if others:
        parts += ["", table(("others", "why not", "time"), others, text_columns=2)]
    return Outcome(_as_json(found), parts)


def _sweep(collective: str, cluster: Cluster, arguments: argparse.Namespace) -> Outcome:
    first, last = arguments.sweep or _SWEEP
    if first >= last:
        raise ValueError(
            f"--sweep must go from a smaller size to a larger, not {format_size(first)} to {format_size(last)}"
        )
    if cluster.gpus == 1:
        raise ValueError("one GPU exchanges nothing: a sweep needs --gpus 2 or more")
    where = cluster._asdict() | {"library": arguments.library}

    def at(nbytes: float) -> Prediction:
        return predict(collective, nbytes, **where, algorithm=arguments.algorithm)

    points = [at(size) for size in sorted({first, last, *(1 << n for n in range(63) if first < 1 << n < last)})]
    pinned = None if arguments.algorithm in (None, "auto") else [arguments.algorithm]
    ranges: list[dict[str, Any]] = []
    smallest = first
    for each in crossovers(collective, **where, algorithms=pinned):
        if smallest <= min(each.largest_bytes, last):
            ranges.append(
                {"smallest_bytes": smallest} | each._asdict() | {"largest_bytes": min(each.largest_bytes, last)}
            )
            smallest = each.largest_bytes + 1
    title = f"{points[0].library}'s {collective} on {cluster}"
    if arguments.chart:
        from warploom.cli.charts import draw_sweep

        draw_sweep(title, at, ranges, arguments.chart)
    rows = [
        (
            format_size(point.nbytes) + " *" * point.extrapolated,
            method(point.algorithm, point.protocol),
            *map(duration, (point.microseconds, point.latency_microseconds, point.bandwidth_microseconds)),
            f"{point.bus_bandwidth:,.2f}",
        )
        for point in points
    ]
    notes = dict.fromkeys(note for point in points for note in point.notes)
    changes = [f"  from {format_size(r['smallest_bytes'])}: {method(r['algorithm'], r['protocol'])}" for r in ranges]
    parts = [
        f"{title}\n",
        table(("size", "algorithm", "time", "latency term", "bandwidth term", "bus GB/s"), rows, text_columns=2),
        "\nCrossovers:" if len(ranges) > 1 else "\nNo crossover:",
        *changes,
        *(["\n* An extrapolation."] if any(point.extrapolated for point in points) else []),
        *(f"  {note}" for note in notes),
    ]
    return Outcome({"predictions": [_as_json(point) for point in points], "ranges": ranges}, parts)


def answer(collective: str, cluster: Cluster, arguments: argparse.Namespace) -> Outcome:
    if not arguments.size:
        if arguments.protocol:
            raise ValueError("--protocol is for one message: give --size")
        return _sweep(collective, cluster, arguments)
    if arguments.sweep or arguments.chart:
        raise ValueError("--size is one message, and --sweep and --chart are for many: give one or the other")
    choices = {name: getattr(arguments, name) for name in ("algorithm", "protocol", "library")}
    return _message(predict(collective, arguments.size, **cluster._asdict(), **choices), cluster)

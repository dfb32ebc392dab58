"""A sweep of one collective, as nccl-tests would print it or write it as JSON. Needs no torch."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from warploom.planner.model import bus_factor

FORMAT, VERSION = "warploom-bench-collectives", 1
# nccl-tests' programs, and its names of the dtypes.
PROGRAMS = {
    "all_reduce": "all_reduce_perf",
    "reduce_scatter": "reduce_scatter_perf",
    "all_gather": "all_gather_perf",
    "all_to_all": "alltoall_perf",
    "broadcast": "broadcast_perf",
}
TYPES = {"float32": "float", "float16": "half", "bfloat16": "bfloat16"}
REDUCTIONS = ("all_reduce", "reduce_scatter")
PLACEMENTS = ("out_of_place", "in_place")
_LEAD_WIDTHS, _FIGURE_WIDTHS = (12, 12, 8, 6, 6), (7, 6, 6, 6)


@dataclass(frozen=True)
class Request:
    collective: str = "all_reduce"
    min_bytes: int = 1 << 10
    max_bytes: int = 64 << 20
    factor: int = 2
    dtype: str = "bfloat16"
    op: str = "sum"
    algorithm: str = "auto"
    iters: int | None = None
    ranks: int | None = None
    eager: bool = False
    symmetric: bool = False

    def sizes(self) -> Iterator[int]:
        size = self.min_bytes
        while size <= self.max_bytes:
            yield size
            size *= self.factor


@dataclass(frozen=True)
class Location:
    """Where a rank runs, under nccl-tests' keys."""

    rank: int
    pid: int
    hostname: str
    device: int
    device_hex: str
    device_info: str
    group: int = 0


@dataclass(frozen=True)
class Reading:
    microseconds: float
    wrong: int


@dataclass(frozen=True)
class Row:
    size: int  # of the full buffer, in bytes
    count: int  # elements; of one rank's part, where the buffer has parts
    calls: int
    readings: dict[str, Reading]  # by placement


@dataclass
class Sweep:
    library: str
    release: str
    request: Request
    locations: list[Location]
    shared_gpu: bool
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def wrong(self) -> int:
        return sum(reading.wrong for row in self.rows for reading in row.readings.values())

    def _figures(self, row: Row, placement: str) -> dict[str, float]:
        reading, collective = row.readings[placement], self.request.collective
        rate = row.size / reading.microseconds / 1e3
        bus = rate * (1 if collective == "broadcast" else bus_factor(collective, len(self.locations)))
        return {"time": reading.microseconds, "alg_bw": rate, "bus_bw": bus, "nwrong": reading.wrong}

    def _lead(self, row: Row) -> dict[str, int | str]:
        request = self.request
        return {
            "size": row.size,
            "count": row.count,
            "type": TYPES[request.dtype],
            "redop": request.op if request.collective in REDUCTIONS else "none",
            "root": "0" if request.collective == "broadcast" else "-1",
        }

    def _mean_bus_bandwidth(self) -> float:
        return statistics.fmean(self._figures(row, place)["bus_bw"] for row in self.rows for place in PLACEMENTS)

    def as_dict(self) -> dict[str, Any]:
        request = self.request
        return {
            "format": FORMAT,
            "version": VERSION,
            "library": self.library,
            "library_version": self.release,
            "collective": request.collective,
            "shared_gpu": self.shared_gpu,
            "notes": self.notes,
            "args": [PROGRAMS[request.collective]],
            "config": {
                "nthreads": 1,
                "ngpus": self._ranks_in_a_process(),
                "minimum_bytes": request.min_bytes,
                "maximum_bytes": request.max_bytes,
                "step_factor": request.factor,
                "validation": 1,
                "graph": int(not request.eager),
                "devices": [asdict(at) for at in self.locations],
            },
            "results": [
                self._lead(row)
                | {place: self._figures(row, place) for place in PLACEMENTS}
                | {"actual_iterations": row.calls, "experiment_name": request.collective}
                for row in self.rows
            ],
            # nccl-tests writes its truth values as strings.
            "out_of_bounds": {"count": self.wrong, "okay": "false" if self.wrong else "true"},
            "average_bus_bandwidth": {"bandwidth": self._mean_bus_bandwidth(), "okay": "unchecked"},
        }

    def _ranks_in_a_process(self) -> int:
        return len(self.locations) // len({(at.hostname, at.pid) for at in self.locations})

    def as_text(self) -> str:
        request, program = self.request, PROGRAMS[self.request.collective]
        ranks = "local ranks" if self._ranks_in_a_process() > 1 else "ranks"
        sharing = ", which share one GPU" if self.shared_gpu else ""
        lines = [
            f"# {self.library} {self.release}: {request.collective} on {len(self.locations)} {ranks}{sharing}",
            *(f"# {note}" for note in self.notes),
            f"# Collective test starting: {program}",
            f"# nThread 1 nGpus {self._ranks_in_a_process()} minBytes {request.min_bytes} maxBytes {request.max_bytes}"
            f" step: {request.factor}(factor) validation: 1 graph: {int(not request.eager)}",
            "#",
            "# Using devices",
            *(
                f"#  Rank {at.rank:2} Group {at.group:2} Pid {at.pid:6} on {at.hostname:>10}"
                f" device {at.device:2} [{at.device_hex}] {at.device_info}"
                for at in self.locations
            ),
            "#",
            f"#{'out-of-place':>74}{'in-place':>31}",
            _heading("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2),
            _heading("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2),
            *map(self._row_text, self.rows),
            f"# Out of bounds values : {self.wrong} {'FAILED' if self.wrong else 'OK'}",
            f"# Avg bus bandwidth    : {self._mean_bus_bandwidth():g}",
            "#",
            f"# Collective test concluded: {program}",
        ]
        return "\n".join(lines)

    def _row_text(self, row: Row) -> str:
        cells: list[object] = [*self._lead(row).values()]
        for place in PLACEMENTS:
            *figures, wrong = self._figures(row, place).values()
            cells += [*map(_fitted, figures, _FIGURE_WIDTHS), wrong]
        return _line(*cells)


def _fitted(value: float, width: int) -> str:
    """With two decimals, or as many as there is room for."""
    return next((text for places in (2, 1) if len(text := f"{value:.{places}f}") <= width), f"{value:.0f}")


def _line(*cells: object) -> str:
    return "  ".join(f"{cell:>{width}}" for cell, width in zip(cells, _LEAD_WIDTHS + _FIGURE_WIDTHS * 2, strict=True))


def _heading(*cells: str) -> str:
    return "#" + _line(*cells)[1:].rstrip()


def _speedups(ours: Sweep, rival: Sweep) -> list[dict[str, float]]:
    return [
        {"size": mine.size}
        | {place: theirs.readings[place].microseconds / mine.readings[place].microseconds for place in PLACEMENTS}
        for mine, theirs in zip(ours.rows, rival.rows, strict=True)
    ]


def as_dict(ours: Sweep, rival: Sweep | None = None) -> dict[str, Any]:
    return ours.as_dict() | ({"nccl": rival.as_dict(), "speedups": _speedups(ours, rival)} if rival else {})


def as_text(ours: Sweep, rival: Sweep | None = None) -> str:
    if not rival:
        return ours.as_text()
    # All comments, so that a reader of nccl-tests' tables takes none of them for a row.
    ratios = ["# NCCL's time over warploom's: above 1, warploom is faster", f"#{'bytes':>11}  out of place  in place"]
    ratios += [
        f"#{ratio['size']:>11}  {ratio['out_of_place']:>11.2f}x  {ratio['in_place']:>7.2f}x"
        for ratio in _speedups(ours, rival)
    ]
    return "\n\n".join([ours.as_text(), rival.as_text(), "\n".join(ratios)])

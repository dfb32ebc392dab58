"""The model's answers: one prediction, with its reasons and doubts; and the sizes at which the winner changes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warploom.planner.model import ALGORITHMS, LIBRARIES, MOST_WARPLOOM_RANKS, Cost, Job, Option, options
from warploom.planner.request import SystemLike, candidates, job_for, library_for, one_of
from warploom.planner.systems import Evidence, Network
from warploom.planner.units import LARGEST, format_size, parse_size

_HANDED_OVER = (
    f"warploom's kernels serve up to {MOST_WARPLOOM_RANKS} GPUs of one node, so the Communicator uses NCCL here"
)
# The constant of a domain that sets an algorithm's pace. Logs in which it never won say nothing about it.
_PACES = {"ring": "bandwidth", "tree": "tree_efficiency", "nvls": "nvls_bandwidth"}
_GRID = np.unique(np.exp2(np.arange(0, 50, 1 / 16)).astype(np.int64))


class Alternative(NamedTuple):
    algorithm: str
    protocol: str | None
    microseconds: float | None  # None if it cannot run
    reason: str


@dataclass(frozen=True, kw_only=True)
class Prediction:
    collective: str
    nbytes: int
    system: str
    gpus: int
    nodes: int
    library: str  # the one that does the work
    algorithm: str
    protocol: str | None
    microseconds: float
    latency_microseconds: float  # this and the next add up to `microseconds`
    bandwidth_microseconds: float
    algorithm_bandwidth: float  # GB/s, as nccl-tests' algbw
    bus_bandwidth: float  # and its busbw
    alternatives: tuple[Alternative, ...]  # fastest first
    extrapolated: bool  # no measurement covers this case; `notes` says why
    notes: tuple[str, ...]


def predict(
    collective: str,
    nbytes: float | str,
    *,
    system: SystemLike,
    gpus: int,
    nodes: int | None = None,
    network: str | Network | None = None,
    algorithm: str | None = None,
    protocol: str | None = None,
    library: str = "nccl",
) -> Prediction:
    """How long a collective takes, by the fastest algorithm and protocol unless they are given.

    `nbytes` is the full buffer, as in nccl-tests: a number, or text such as "256MiB". `gpus` is the total, which fills
    nodes unless `nodes` is given. `system` is a preset's name, a TOML file or a System, and `network` replaces its own.
    `collective` is "all_reduce", "reduce_scatter", "all_gather" or "all_to_all". `library` is "nccl", or "warploom" for
    our kernels, which give way to NCCL beyond 8 GPUs or one node. An algorithm that cannot run raises ValueError.
    """
    nbytes, job = parse_size(nbytes), job_for(collective, system, gpus, nodes, network)
    asked, library = one_of("library", library, LIBRARIES), library_for(job, library)
    if asked != library and str(algorithm) in ALGORITHMS[asked].keys() - ALGORITHMS[library].keys():
        raise ValueError(f"{algorithm} cannot run: {_HANDED_OVER}")
    modelled = options(job, library)
    costs = candidates(job, library, modelled, None if algorithm in (None, "auto") else [str(algorithm)], protocol)
    if job.ranks.gpus == 1:
        costs, modelled = {("none", None): Cost(0.0, 0.0)}, []
    best = min(costs, key=lambda key: costs[key].microseconds(nbytes))
    latency, transfer = map(float, costs[best].terms(nbytes))
    rate = nbytes / (latency + transfer) / 1e3 if modelled else 0.0
    others = [_judge(each, library, nbytes, latency, transfer) for each in modelled if each[:2] != best]
    doubts = _doubts(job, library, *best, nbytes) if modelled else []
    return Prediction(
        collective=job.collective,
        nbytes=nbytes,
        system=job.system.name,
        gpus=job.ranks.gpus,
        nodes=job.ranks.nodes,
        library=library,
        algorithm=best[0],
        protocol=best[1],
        microseconds=latency + transfer,
        latency_microseconds=latency,
        bandwidth_microseconds=transfer,
        algorithm_bandwidth=rate,
        bus_bandwidth=rate * job.bus_factor,
        alternatives=tuple(sorted(others, key=lambda other: other.microseconds or float("inf"))),
        extrapolated=bool(doubts),
        notes=(*([_HANDED_OVER] if asked != library else []), *doubts),
    )


def _judge(option: Option, library: str, nbytes: int, best_latency: float, best_transfer: float) -> Alternative:
    if option.cost is None:
        return Alternative(option.algorithm, option.protocol, None, f"cannot run: {option.why_not}")
    latency, transfer = map(float, option.cost.terms(nbytes))
    waiting, moving = latency - best_latency, transfer - best_transfer
    if not ALGORITHMS[library][option.algorithm].implemented:
        reason = "NCCL does not have it"
    elif waiting + moving < 0:
        reason = "faster, but not asked for"
    elif waiting > moving:
        reason = f"loses on latency: {latency:,.1f} us against {best_latency:,.1f}"
    else:
        reason = f"loses on bandwidth: {transfer:,.1f} us against {best_transfer:,.1f}"
    return Alternative(option.algorithm, option.protocol, latency + transfer, reason)


def _doubts(job: Job, library: str, algorithm: str, protocol: str | None, nbytes: int) -> list[str]:
    system, ranks = job.system, job.ranks
    if library == "warploom":
        return _beyond(system.warploom.evidence, f"warploom's kernels on {system.name}", job, ranks.gpus, nbytes)
    doubts = []
    if ranks.per_domain > 1:
        doubts += _beyond(system.domain.evidence, f"{system.name}'s links", job, ranks.per_domain, nbytes)
    pace = _PACES.get(algorithm) if algorithm != "ring" or protocol == "simple" else None
    if ranks.domains == 1 and system.domain.evidence and pace in system.domain.assumed:
        doubts.append(f"no measurement backs the {pace} of {system.name}'s links, on which {algorithm} depends")
    if ranks.domains > 1:
        doubts += _beyond(system.network.evidence, f"the {system.network.name} network", job, ranks.gpus, nbytes)
    if not ALGORITHMS[library][algorithm].implemented:
        doubts.append(f"no measurement backs {algorithm}, which NCCL does not have")
    return doubts


def _beyond(evidence: Evidence | None, subject: str, job: Job, gpus: int, nbytes: int) -> list[str]:
    if evidence is None:
        return [f"the constants of {subject} are assumed: no measurement backs them"]
    doubts = [f"the constants of {subject} come from ranks on one GPU: no link was measured"] * evidence.shared_gpu
    if job.collective not in evidence.collectives:
        doubts.append(f"no measurement of {job.collective} backs the constants of {subject}")
    for value, (low, high), show in ((gpus, evidence.gpus, "{:,} GPUs".format), (nbytes, evidence.bytes, format_size)):
        if not low <= value <= high:
            side, edge = ("below", low) if value < low else ("above", high)
            doubts.append(f"no measurement of {subject} goes {side} {show(edge)}")
    return doubts


class Range(NamedTuple):
    largest_bytes: int  # inclusive; LARGEST in the last range
    algorithm: str
    protocol: str | None


def crossovers(
    collective: str,
    *,
    system: SystemLike,
    gpus: int,
    nodes: int | None = None,
    network: str | Network | None = None,
    library: str = "nccl",
    algorithms: Iterable[str] | None = None,
) -> list[Range]:
    """Ascending ranges that cover every size. Of `algorithms`, those that cannot run here are left out.

    As in `predict`, the ranges are NCCL's where warploom's kernels cannot reach.
    """
    job = job_for(collective, system, gpus, nodes, network)
    library = library_for(job, library)
    costs = candidates(job, library, options(job, library), algorithms)
    keys = list(costs)

    def winners(sizes: np.ndarray) -> np.ndarray:
        return np.argmin([cost.microseconds(sizes) for cost in costs.values()], axis=0)

    coarse, ranges = winners(_GRID), []
    for index in np.flatnonzero(np.diff(coarse)):
        low, high = _GRID[index : index + 2]
        while high - low > 1:
            sizes = np.linspace(low, high, 256).astype(np.int64)
            change = np.argmax(winners(sizes) != coarse[index])
            low, high = sizes[change - 1 : change + 1]
        ranges.append(Range(int(low), *keys[coarse[index]]))
    return [*ranges, Range(LARGEST, *keys[coarse[-1]])]

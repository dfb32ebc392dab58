"""Fits a system's constants to sweeps, by robust least squares on the logarithm of time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.optimize import least_squares  # type: ignore[import-untyped]

from warploom.planner.model import ALGORITHMS, Job, options
from warploom.planner.presets import SYSTEMS, preset_for
from warploom.planner.sweeps import Sweep
from warploom.planner.systems import PARTS, PROTOCOLS, Evidence, System, place

Key = tuple[str, str]  # a part of a system, and one of its constants

_SCATTER = 0.03  # a row that is further off than this counts for less and less
_PRIOR = 0.08  # a constant that moves by a factor of e costs as much as a row that is this far off
_CONFIDENCE = {"fill": 0.5, "step": 0.5, "slowdown": 0.5, "bandwidth": 2}  # times that, by the last word of a name
# The least of several curves gives a loser no gradient, so the first rounds round off the corners between them.
_SHARPNESS = ((8, 30, np.inf), (30, np.inf), (np.inf,))
_STEP = 1e-5
_SHARES = dict.fromkeys(("tree_efficiency", "nvls_efficiency", "ring_drain", "ring_skip"), 1.0)
_CEILINGS = _SHARES | {"ll_efficiency": 4 / 8, "ll128_efficiency": 120 / 128}  # the payload's share of a line
# A log seldom names its protocols, so without an order they could trade places.
_ORDER = [("ll_base", "ll128_base"), ("ll_efficiency", "ll128_efficiency")]
_ORDER += [(f"{low}_{name}", f"{high}_{name}") for low, high in pairwise(PROTOCOLS) for name in ("hop", "step")]
_FELT = 0.05  # a constant is fitted if some time goes with this power of it, or more


def job_of(sweep: Sweep, system: System) -> Job:
    try:
        return Job(sweep.collective, system, place(system.domain, sweep.gpus, sweep.nodes))
    except ValueError as error:
        raise ValueError(f"{sweep.name}: {error}") from None


def _curves(sweep: Sweep, system: System) -> tuple[list[tuple[str, str | None]], np.ndarray]:
    """Each algorithm and protocol, and its times: infinite at a size where the log names another."""
    (algorithms, protocols), curves = sweep.choices.T, {}
    modelled = options(job_of(sweep, system), sweep.library)
    for algorithm, protocol, cost, _ in modelled:
        if cost and ALGORITHMS[sweep.library][algorithm].implemented:
            allowed = ((algorithms == "") | (algorithms == algorithm)) & ((protocols == "") | (protocols == protocol))
            curves[algorithm, protocol] = np.where(allowed, cost.microseconds(sweep.sizes), np.inf)
    times = np.stack(np.broadcast_arrays(*curves.values()))
    if (unserved := np.isinf(times).all(axis=0)).any():
        ran = sweep.choices[np.nonzero(unserved)[-1][0]]
        why = next((each.why_not for each in modelled if each.why_not and set(each[:2]) & set(ran)), "not modelled")
        raise ValueError(f"{sweep.name}: it ran {' '.join(ran).strip()}, which does not fit its system: {why}")
    return list(curves), times


def winners(sweep: Sweep, system: System) -> list[tuple[str, str | None]]:
    names, times = _curves(sweep, system)
    return [names[index] for index in times.argmin(axis=0)]


def predicted(sweep: Sweep, system: System, sharpness: float = np.inf) -> np.ndarray:
    """Microseconds at each of the sweep's sizes: by the algorithm that the log names, or else by the fastest."""
    _, times = _curves(sweep, system)
    least = times.min(axis=0)
    return least if np.isinf(sharpness) else least * ((least / times) ** sharpness).sum(axis=0) ** (-1 / sharpness)


def nearest_preset(sweeps: Sequence[Sweep]) -> System:
    """The preset of the GPU that the logs name, or else the one that is closest on their largest sizes."""
    named = {preset_for(sweep.card): sweep for sweep in sweeps if preset_for(sweep.card)}
    if len(named) > 1:
        cards = " and ".join(f"{sweep.name} ({preset})" for preset, sweep in named.items())
        raise ValueError(f"the logs are of different GPUs, so fit them apart: {cards}")
    if named:
        return SYSTEMS[str(*named)]

    def distance(system: System) -> float:
        try:
            return float(np.abs(_misses([sweep.only(np.s_[-3:]) for sweep in sweeps], shaped(system, sweeps))).mean())
        except ValueError:
            return np.inf

    return min(SYSTEMS.values(), key=distance)


def shaped(system: System, sweeps: Sequence[Sweep]) -> System:
    """The system with as many GPUs in a node as the logs show. A run on one node may have left some idle."""
    counts = [-(-sweep.gpus // sweep.nodes) for sweep in sweeps if sweep.nodes]
    if not any((sweep.nodes or 1) > 1 for sweep in sweeps):
        counts.append(system.domain.gpus_per_node)
    return replace(system, domain=replace(system.domain, gpus_per_node=max(counts)))


def usable(sweeps: Sequence[Sweep]) -> list[Sweep]:
    """Without launch-bound rows, unless no log has small sizes that are free of that."""
    if any(sweep.gpus_per_process == 1 and sweep.has_small for sweep in sweeps):
        sweeps = [sweep.only(~sweep.launch_bound) for sweep in sweeps]
    return [sweep for sweep in sweeps if len(sweep.sizes)]


def fit(sweeps: Sequence[Sweep], system: System, *, hold: Sequence[Key] = ()) -> System:
    """Starts from `system`, and leaves alone what is in `hold` and what the sweeps say nothing about.

    Runs inside a domain settle its constants first, so that a network's faults are not blamed on NVLink.
    """
    theirs = usable([sweep for sweep in sweeps if sweep.library == "nccl"])
    inside = [sweep for sweep in theirs if job_of(sweep, system).ranks.domains == 1]
    across = [sweep for sweep in theirs if job_of(sweep, system).ranks.domains > 1]
    ours = [sweep for sweep in sweeps if sweep.library == "warploom"]
    if len({sweep.shared_gpu for sweep in ours}) > 1:
        raise ValueError("some runs of warploom's kernels share one GPU and others do not, so fit them apart")
    fitted: dict[Key, float] = {}
    for group, parts in ((inside, ["domain"]), (across, ["domain", "network"]), (ours, ["warploom"])):
        free = [(part, name) for part in parts for name, value in getattr(system, part).constants().items() if value]
        if group:
            fitted |= _solve(group, system, [key for key in free if key not in fitted and key not in hold])
            system = _with(system, fitted)
    for part, group in (("domain", inside or across), ("network", across), ("warploom", ours)):
        if names := tuple(name for name in getattr(system, part).constants() if (part, name) in fitted):
            evidence = _evidence(part, group, system, names)
            system = replace(system, **{part: replace(getattr(system, part), evidence=evidence)})
    return system


def _with(system: System, values: dict[Key, float]) -> System:
    changes = {part: {name: value for (owner, name), value in values.items() if owner == part} for part in PARTS}
    return replace(system, **{part: replace(getattr(system, part), **changes[part]) for part in PARTS})


def _misses(sweeps: Sequence[Sweep], system: Any, sharpness: float = np.inf) -> np.ndarray:
    return np.concatenate([np.log(predicted(each, system, sharpness) / each.microseconds) for each in sweeps], axis=-1)


def _solve(sweeps: Sequence[Sweep], system: System, keys: list[Key]) -> dict[Key, float]:
    start = np.log([getattr(getattr(system, part), name) for part, name in keys])
    ceiling = np.log([_CEILINGS.get(name, 1e5) for _, name in keys])
    bounds = np.minimum(np.log(1e-4), start - 1), np.maximum(ceiling, start + _STEP / 100)
    pull = _PRIOR * np.array([_CONFIDENCE.get(name.split("_")[-1], 1) for _, name in keys])
    steps = np.vstack([np.zeros(len(keys)), _STEP * np.eye(len(keys))])
    ordered = [((part, low), (part, high)) for part in PARTS for low, high in _ORDER]
    pairs = [(keys.index(low), keys.index(high)) for low, high in ordered if low in keys and high in keys]
    lower, higher = np.array(pairs, dtype=int).reshape(-1, 2).T

    def misses(points: np.ndarray, sharpness: float) -> np.ndarray:
        """For each row of `points`, all at once, through a stand-in for the system that holds columns."""
        parts = {part: SimpleNamespace(**vars(getattr(system, part))) for part in PARTS}
        for (part, name), column in zip(keys, np.exp(points).T, strict=True):
            setattr(parts[part], name, column[:, None])
        return _misses(sweeps, SimpleNamespace(name=system.name, **parts), sharpness)

    def residuals(points: np.ndarray, sharpness: float) -> np.ndarray:
        miss = misses(points, sharpness)
        softened = miss * np.sqrt(2 / (1 + np.hypot(1, miss / _SCATTER)))  # soft L1, for the rows but not the priors
        return np.hstack([softened, pull * (points - start), np.maximum(points[:, lower] - points[:, higher], 0)])

    def slopes(values: np.ndarray) -> np.ndarray:
        return (values[1:] - values[0]).T / _STEP

    def descend(schedule: Sequence[float]) -> Any:
        point = start
        for sharpness in schedule:
            result = least_squares(
                lambda x, sharpness: residuals(x[None], sharpness)[0],
                point,
                lambda x, sharpness: slopes(residuals(x + steps, sharpness)),
                bounds,
                ftol=1e-4,
                max_nfev=40,
                args=(sharpness,),
            )
            point = result.x
        return result

    best = min(map(descend, _SHARPNESS), key=lambda result: result.cost).x
    # A constant that no row feels counts too if it had to move, to make its algorithm lose.
    felt = (np.abs(slopes(misses(best + steps, np.inf))).max(axis=0) > _FELT) | (np.abs(best - start) > _FELT)
    return {key: float(f"{np.exp(value):.4g}") for key, value, kept in zip(keys, best, felt, strict=True) if kept}


def _evidence(part: str, sweeps: Sequence[Sweep], system: System, constants: tuple[str, ...]) -> Evidence:
    gpus = [job_of(sweep, system).ranks.per_domain if part == "domain" else sweep.gpus for sweep in sweeps]
    return Evidence(
        source=", ".join(Path(sweep.name).name for sweep in sweeps).encode(errors="replace").decode(),
        constants=constants,
        collectives=tuple(sorted({sweep.collective for sweep in sweeps})),
        gpus=(min(gpus), max(gpus)),
        bytes=(min(int(sweep.sizes[0]) for sweep in sweeps), max(int(sweep.sizes[-1]) for sweep in sweeps)),
        shared_gpu=any(sweep.shared_gpu for sweep in sweeps),
    )

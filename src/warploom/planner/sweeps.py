"""From a log to what can be fitted: which collective ran on how many GPUs, and one time for each size."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from warploom.planner.logs import Log, Row
from warploom.planner.model import ALGORITHMS, COLLECTIVES, MOST_WARPLOOM_RANKS, bus_factor
from warploom.planner.request import MOST_GPUS, one_of
from warploom.planner.units import format_size

Note = tuple[str, str]  # a kind, and a message

FEWEST_SIZES = 5
MOST_SIZES = 10_000
_ROUNDING = 0.0051  # bandwidths are printed with two decimals
_LAUNCH_BOUND = 1.35  # times the floor


@dataclass(frozen=True)
class Sweep:
    name: str
    collective: str
    library: str
    card: str
    gpus: int
    nodes: int | None  # None if the log does not list its ranks
    shared_gpu: bool
    gpus_per_process: int
    sizes: np.ndarray  # ascending
    microseconds: np.ndarray  # the faster of out of place and in place: the first of the two has spikes
    slower: np.ndarray
    choices: np.ndarray  # [sizes, 2] of algorithm and protocol; "" where the log does not say
    notes: tuple[Note, ...]  # what had to be left out or taken for granted

    def only(self, rows: np.ndarray | slice) -> "Sweep":
        columns = {name: getattr(self, name)[rows] for name in ("sizes", "microseconds", "slower", "choices")}
        return replace(self, **columns)

    @property
    def has_small(self) -> bool:
        return bool(self.sizes[0] <= 2**16)

    @property
    def launch_bound(self) -> np.ndarray:
        """One process launches on its GPUs in turn, so a small message takes as long as those launches."""
        floor = self.microseconds.min() * (self.gpus_per_process > 1 and not self.shared_gpu and self.has_small)
        return self.microseconds < _LAUNCH_BOUND * floor


def sweep_of(
    log: Log,
    *,
    collective: str | None = None,
    gpus: int | None = None,
    nodes: int | None = None,
    algorithm: str | None = None,
) -> Sweep:
    """The arguments stand in for what the log does not say."""
    try:
        notes: list[Note] = []
        rows = _sound_rows(log, notes)
        collective = _collective(log, rows, collective, notes)
        gpus = _gpus(log, rows, collective, gpus)
        nodes = len(set(log.hosts.values())) if len(log.hosts) == gpus else nodes
        if log.library == "warploom" and ((nodes or 1) > 1 or gpus > MOST_WARPLOOM_RANKS):
            log = replace(log, library="nccl", pinned={}, choices={})  # which the Communicator handed the work to
        times: dict[int, list[float]] = {}
        for row in rows:
            times.setdefault(row.nbytes, []).extend(timing.microseconds for timing in row.timings)
        sizes = sorted(times)
        choices = _choices(log, collective, sizes, algorithm, notes)
    except ValueError as error:
        raise ValueError(f"{log.name}: {error}") from None
    fastest, slowest = (np.array([pick(times[size]) for size in sizes]) for pick in (min, max))
    facts = log.name, collective, log.library, log.card, gpus, nodes, log.shared_gpu, log.gpus_per_process
    return Sweep(*facts, np.array(sizes), fastest, slowest, np.array(choices), tuple(notes))


def _sound_rows(log: Log, notes: list[Note]) -> list[Row]:
    if log.failure:
        raise ValueError(log.failure)
    if log.shared_gpu and log.gpus_per_process == 1:
        raise ValueError("its processes took turns on one GPU, so its times mean nothing")
    if log.host_timed:
        raise ValueError("its times are the host's (-C 1), not the collective's")
    if log.groups > 1:
        raise ValueError(f"its ranks were split into {log.groups} groups that ran side by side, which is not modelled")
    rows = [row for row in log.rows if row.nbytes]
    wrong = [row for row in rows if row.wrong]
    if 4 * len(wrong) > len(rows) or (log.failed_check and not wrong):
        where = f"at {len(wrong)} of {len(rows)} sizes" if wrong else "by its footer"
        raise ValueError(f"the run FAILED its own check, with wrong results {where}, so its times mean nothing")
    if wrong:
        where = ", ".join(format_size(row.nbytes) for row in wrong)
        notes.append(("wrong_results", f"the run FAILED its check: wrong results at {where}, left out of the fit"))
    if log.shared_gpu:
        notes.append(("shared_gpu", "its ranks share one GPU, so it is no measurement of a link"))
    if log.eager:
        notes.append(("launch_bound", "it timed calls from Python, so its small sizes show the host's time"))
    rows = [row for row in rows if not row.wrong]
    count = len({row.nbytes for row in rows})
    if count < FEWEST_SIZES:
        raise ValueError(f"too few sizes: it has {count}, and a fit needs {FEWEST_SIZES}; run with -b 8 -e 8G -f 2")
    if count > MOST_SIZES:
        raise ValueError(f"too many sizes: it has {count:,}, and a fit takes {MOST_SIZES:,}; run with -f 2")
    return rows


def _collective(log: Log, rows: list[Row], given: str | None, notes: list[Note]) -> str:
    last = rows[-1]
    if log.program or given:
        return one_of("the collective", log.program or given, COLLECTIVES)
    if last.root >= 0:
        raise ValueError(f"its collective has a root, and the planner models only {', '.join(COLLECTIVES)}")
    if last.slices < 1.5:
        if last.redop == "none":
            raise ValueError("it does not say which collective ran: pass --collective")
        return "all_reduce"
    checked = [timing.wrong is not None for timing in last.timings]
    if checked == [True, False]:  # an all-to-all cannot be checked in place
        return "all_to_all"
    if last.redop != "none":
        return "reduce_scatter"
    if checked != [True, True]:
        if "alltoall" in Path(log.name).name.lower().replace("_", "").replace("-", ""):
            return "all_to_all"
        notes.append(("guess", "it does not name its collective, and is taken for all_gather: or pass --collective"))
    return "all_gather"


def _gpus(log: Log, rows: list[Row], collective: str, given: int | None) -> int:
    """Rank lines get cut or left out, but busbw over algbw depends on the number of ranks."""
    timings = [timing for row in rows for timing in row.timings if 2 * _ROUNDING < timing.algorithm_bandwidth < 500]
    full = bus_factor(collective, 2) * 2
    low = max(((bus - _ROUNDING) / (rate + _ROUNDING) / full for _, rate, bus, _ in timings), default=0.0)
    high = min(((bus + _ROUNDING) / (rate - _ROUNDING) / full for _, rate, bus, _ in timings), default=1.0)
    fewest, most = (min(1 / max(1 - share, 1 / MOST_GPUS), MOST_GPUS) for share in (low, high))
    possible = range(max(math.ceil(fewest), 1), math.floor(most) + 1)
    sliced = round(rows[-1].slices) if collective != "all_reduce" and rows[-1].slices >= 1.5 else None
    stated = [count for count in (log.hosts and max(log.hosts) + 1, log.ranks, sliced, given) if count]
    whole_nodes = [possible, *(possible[-possible.start % step :: step] for step in (4, 8))]
    agreed = [count for count in stated if count in possible or not possible]
    if given and not agreed:
        span = possible[0] if len(possible) == 1 else f"{possible[0]} to {possible[-1]}"
        raise ValueError(f"--gpus is {given}, but its busbw is that of {span} GPUs")
    if not (agreed := agreed or [counts[0] for counts in whole_nodes if len(counts) == 1]):
        raise ValueError("it does not say how many GPUs ran: pass --gpus")
    if not 2 <= agreed[0] <= MOST_GPUS:
        raise ValueError(f"a fit needs a run on 2 to {MOST_GPUS:,} GPUs, and this was on {agreed[0]}")
    return agreed[0]


def _choices(
    log: Log, collective: str, sizes: list[int], given: str | None, notes: list[Note]
) -> list[tuple[str, str]]:
    algorithms = ALGORITHMS[log.library]
    known = [name for name, each in algorithms.items() if collective in each.collectives and each.implemented]
    default = log.pinned.get("algo") or (given and one_of(f"the algorithm of {collective}", given, known))
    spellings = {name.replace("_", ""): name for name in known} | {"auto": "", "": ""}
    choices, strange = [], set()
    for size in sizes:
        algorithm, protocol = log.choices.get(size, (default or "", log.pinned.get("proto")))
        name = spellings.get(algorithm.replace("_", ""))
        if name is None:
            strange.add(algorithm)
        protocols = {each for other in ([name] if name else known) for each in algorithms[other].protocols}
        choices.append((name or "", protocol if protocol and protocol in protocols else ""))
    if strange and len(known) > 1:
        notes.append(
            ("guess", f"it ran {' and '.join(sorted(strange))}, which is not modelled: others stand in for it")
        )
    return choices

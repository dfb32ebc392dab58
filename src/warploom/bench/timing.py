"""Clocks, which are read in turn, since a GPU's speed drifts with its power and temperature."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

Function = Callable[..., Any]
InputSets = Sequence[tuple[Any, ...]]
Clock = Callable[[], float]  # takes one reading, in microseconds a call

ROUNDS = 9
READING_MICROSECONDS = 10_000  # long enough to hide the cost of starting and stopping
WARM_UP_CALLS = 3
ROTATED_BYTES = 200e6  # four times a Hopper GPU's L2, so that no call finds its operands there
MOST_SETS = 64


def sets_to_rotate(nbytes: int) -> int:
    """How many input sets a clock takes in turn, when one call touches `nbytes`."""
    return max(2, min(MOST_SETS, math.ceil(ROTATED_BYTES / nbytes)))


def _repeats(microseconds: float) -> int:
    return max(1, round(READING_MICROSECONDS / microseconds))


def event() -> torch.cuda.Event:
    """Recorded now, on the current stream."""
    made = torch.cuda.Event(enable_timing=True)
    made.record()
    return made


def capture(call: Callable[[], object], stream: Any, times: int = 1) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread may query events meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        for _ in range(times):
            call()
    return graph


def graph_clock(function: Function, sets: InputSets) -> Clock:
    """GPU time alone: replays a CUDA graph that calls `function` once on each input set."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_CALLS):  # on the capturing stream, because cuBLAS sets up a workspace for each
            function(*sets[0])
        with torch.cuda.graph(graph, stream=stream):
            for inputs in sets:
                function(*inputs)

    def replay(times: int) -> float:
        start = event()
        for _ in range(times):
            graph.replay()
        end = event()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    replay(1)  # the first one uploads the graph
    repeats = _repeats(replay(1))
    # The graph may point into tensors that only the function holds, so the clock keeps it alive.
    return partial(lambda _: replay(repeats) / (repeats * len(sets)), function)


def _loop(function: Function, sets: InputSets, *, wait: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for inputs in sets:
        function(*inputs)
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def wall_clock(function: Function, sets: InputSets) -> Clock:
    """What a caller's loop sees: host and GPU time, overlapping where they can."""
    _loop(function, [sets[0]] * WARM_UP_CALLS, wait=True)
    calls = list(sets) * _repeats(_loop(function, sets, wait=True))
    return lambda: _loop(function, calls, wait=True) / len(calls)


def host_clock(function: Function, sets: InputSets) -> Clock:
    """Host time alone. The sets must be too few to fill the launch queue, or this would wait for the GPU."""
    _loop(function, sets, wait=True)
    return lambda: _loop(function, sets, wait=False) / len(sets)


def interleave(clocks: Mapping[str, Clock], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Each clock's readings. Each round starts one place further on, so that none always goes first."""
    names = list(clocks)
    readings: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for place in range(len(names)):
            name = names[(first + place) % len(names)]
            readings[name].append(clocks[name]())
    return readings


def medians(clocks: Mapping[str, Clock], rounds: int = ROUNDS) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in interleave(clocks, rounds).items()}

"""An all-reduce, called eagerly and replayed from a graph."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from warploom.bench import Refusal
from warploom.bench.timing import capture
from warploom.comm.api import local_ranks
from warploom.probe.finding import SLACK, Check, Found, Measurement, Probe
from warploom.probe.measuring import sample

RANKS, ELEMENTS, CALLS = 2, 8192, 100
TIME, JITTER = "Time of an all-reduce", "Jitter of an all-reduce"
EAGER, REPLAYED = "eager", "replayed"
CLAIMED_SHARES = {"time": (TIME, 19 / 28), "jitter": (JITTER, 1 / 4)}

Turns = Sequence[tuple[torch.cuda.Stream, Callable[[], object]]]  # each rank's stream and call


def _microseconds(turns: Turns) -> float:
    start = time.perf_counter()
    for stream, call in turns:
        torch.cuda.set_stream(stream)
        call()
    for stream, _ in turns:
        stream.synchronize()
    return (time.perf_counter() - start) * 1e6


def _jitter(times: list[float]) -> float:
    deciles = statistics.quantiles(times, n=10)
    return deciles[-1] - deciles[0]


def _summary(summarise: Callable[[list[float]], float], turns: Turns) -> float:
    return summarise([_microseconds(turns) for _ in range(CALLS)])


def _check(label: str, turns: Turns, tensors: list[torch.Tensor]) -> None:
    for rank, tensor in enumerate(tensors):
        tensor.fill_(rank)
    torch.cuda.synchronize()
    _microseconds(turns)
    if not all(bool((tensor == (RANKS - 1) / 2).all()) for tensor in tensors):
        raise Refusal(f"wrong result from the {label} all-reduce")


def measure() -> list[Measurement]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_stream, torch.cuda.current_stream())
        comms = [stack.enter_context(comm) for comm in local_ranks(RANKS, timeout=2)]
        tensors = [comm.empty(ELEMENTS, dtype=torch.float16) for comm in comms]
        pairs = zip(comms, tensors, strict=True)
        eager = [(comm.stream, partial(comm.all_reduce, tensor, "avg")) for comm, tensor in pairs if comm.stream]
        _check(EAGER, eager, tensors)
        replayed = [(stream, capture(call, stream).replay) for stream, call in eager]
        _check(REPLAYED, replayed, tensors)
        ways: dict[str, Turns] = {EAGER: eager, REPLAYED: replayed}
        measurements = [
            Measurement(name, "us", sample({way: partial(_summary, summarise, turns) for way, turns in ways.items()}))
            for name, summarise in ((TIME, statistics.median), (JITTER, _jitter))
        ]
        for comm in comms:
            comm.check()
        return measurements


def judge(found: Found) -> list[Check]:
    ratios = {name: readings[REPLAYED].over(readings[EAGER]) for name, readings in found.items()}
    return [
        Check(f"{quantity}, replayed over eager", "times", ratios[name], most=share * (1 + SLACK))
        for quantity, (name, share) in CLAIMED_SHARES.items()
    ]


PROBE = Probe(
    "A graph takes an all-reduce from 28 to 19 us, with a quarter of the jitter.",
    f"warploom's all-reduce of {ELEMENTS} fp16 values between {RANKS} ranks on this one GPU, so no byte crosses a "
    "link. A time is the wall clock's, from the first rank's call until both have ended, and includes Python, both "
    "ranks' launches from one thread, and the wait. So the claim's ratios are checked, and not its times. A sample is "
    f"the median of {CALLS} calls or, for jitter, the gap between their 10th and 90th percentiles.",
    measure,
    judge,
    lambda _: [],  # the ranks compile their own, side by side
)

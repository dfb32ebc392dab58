"""What the probes share on the GPU: checking a result, and reading clocks."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from warploom.bench import Refusal, timing
from warploom.bench.suite import Random
from warploom.probe.finding import Reading, Readings

ROUNDING_ERROR = 2e-3  # about ten times what one rounding to fp16 leaves in a row
FEWEST_ROUNDS, MOST_ROUNDS = 2**8, 2**26
LOOP_NANOSECONDS = 1e6  # far longer than the host takes to queue the next loop

random, meta = Random(torch.float16, "cuda"), Random(torch.float16, "meta")


def poisoned(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """A result in which any element that is left unwritten shows."""
    return torch.full(shape, math.nan, dtype=dtype, device="cuda")


def checked_errors(label: str, result: Tensor, exact: Tensor, allowed: float = ROUNDING_ERROR) -> Tensor:
    """Each row's relative error. A wrong result must not be timed."""
    errors = (result.float() - exact.float()).norm(dim=-1) / exact.float().norm(dim=-1)
    if not (worst := float(errors.max())) <= allowed:
        raise Refusal(f"wrong result from {label}: a row is off by {worst:.3g}, where {allowed:g} is allowed")
    return errors


def loop_clock(launch: Callable[..., None]) -> Callable[[], float]:
    """The nanoseconds in a round of `launch(rounds=...)`. The difference between two lengths leaves the launch out."""

    def extra_nanoseconds(rounds: int) -> float:
        marks = []
        for length in rounds, rounds, 2 * rounds:  # the first keeps the GPU busy while the others are queued
            launch(rounds=length)
            marks.append(timing.event())
        marks[-1].synchronize()
        return (marks[1].elapsed_time(marks[2]) - marks[0].elapsed_time(marks[1])) * 1e6

    launch(rounds=FEWEST_ROUNDS)
    rounds = FEWEST_ROUNDS
    while min(extra_nanoseconds(rounds), extra_nanoseconds(rounds)) < LOOP_NANOSECONDS:  # twice: the host may stall
        if (rounds := 2 * rounds) > MOST_ROUNDS:
            raise Refusal("a loop takes no longer with more rounds, so its work is not being done")
    return lambda: extra_nanoseconds(rounds) / rounds


def sample(clocks: Mapping[str, timing.Clock], convert: Callable[[float], float] = float) -> Readings:
    """`convert` gives each value its unit."""
    return {label: Reading.of(map(convert, values)) for label, values in timing.interleave(clocks).items()}

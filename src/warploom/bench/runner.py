"""Runs the cases of a suite: checks the result, then measures time, memory and compile time."""

import math
import time
import uuid
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

import warploom as wl
from warploom.attributes import temporarily
from warploom.bench import Refusal, one_line, progress, timing
from warploom.bench.machine import current_target, describe_machine, why_no_kernels
from warploom.bench.record import OURS, Result, Run
from warploom.bench.suite import Case, Entry, Random
from warploom.runtime.compiler import Kernel, compile_kernel
from warploom.runtime.plan import dry_run
from warploom.runtime.target import Target


class Accuracy(NamedTuple):
    """Largest absolute differences from fp32."""

    error: float
    allowed: float


def check(case: Case, inputs: tuple[torch.Tensor, ...]) -> Accuracy:
    """The library's rule: twice the error of PyTorch's own operator, plus one rounding of the result."""
    stock = case.stock or next(iter(case.peers.values()))
    exact = stock(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs))
    ours, theirs = case.ours(*inputs), stock(*inputs)
    rounding = torch.finfo(theirs.dtype).eps / 2 * float(exact.abs().max())
    error = float((ours - exact).abs().max()) if ours.shape == exact.shape else math.inf
    return Accuracy(error, 2 * float((theirs - exact).abs().max()) + rounding)


@cache
def _compile_seconds(kernel: Kernel) -> float:
    # Recent NVRTC releases keep a disk cache of their own, which a symbol never seen before defeats.
    unseen = kernel._replace(source=f"{kernel.source}\n__device__ int unseen_{uuid.uuid4().hex};\n")
    start = time.perf_counter()
    compile_kernel(unseen)
    return time.perf_counter() - start


def cold_compile_seconds(case: Case, inputs: tuple[torch.Tensor, ...], target: Target) -> list[float]:
    """For each kernel that the call launches."""
    with dry_run(target, every_size=False) as kernels:
        case.ours(*(tensor.to("meta") for tensor in inputs))
    return [_compile_seconds(kernel) for kernel in sorted(kernels)]


def _extra_bytes(case: Case, inputs: tuple[torch.Tensor, ...]) -> int:
    torch.cuda.reset_peak_memory_stats()
    _result = case.ours(*inputs)  # kept alive, so that it does not count as extra
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _measure(entry: Entry, random: Random, result: Result) -> None:
    case = entry.build(random, *entry.shape)
    result.flops, result.nbytes = case.flops, case.elements * random.dtype.itemsize
    inputs, before = case.inputs(), wl.stats()
    accuracy = check(case, inputs)
    if wl.stats().fallbacks > before.fallbacks or wl.stats().launches == before.launches:
        raise Refusal("it ran the PyTorch reference, not a kernel")
    if not accuracy.error <= accuracy.allowed:
        raise Refusal(f"wrong result: off by {accuracy.error:.3g}, where {accuracy.allowed:.3g} is allowed")
    result.error, result.allowed_error = accuracy
    result.extra_bytes = _extra_bytes(case, inputs)
    result.compile_seconds = cold_compile_seconds(case, inputs, current_target())

    if entry.method == "host":
        clock, count = timing.host_clock, timing.MOST_SETS
    else:
        clock, count = timing.graph_clock, timing.sets_to_rotate(result.nbytes)
    sets = [inputs, *(case.inputs() for _ in range(count - 1))]
    clocks = {name: clock(function, sets) for name, function in {OURS: case.ours, **case.peers}.items()}
    result.microseconds = timing.medians(clocks, timing.ROUNDS * (5 if entry.method == "host" else 1))


@torch.no_grad()
def run_entries(entries: Sequence[Entry], dtype: str) -> Run:
    if reason := why_no_kernels():
        raise Refusal(f"timing needs a Hopper GPU, but {reason}; --load shows a saved run without one")
    run = Run(describe_machine(), [])
    for index, entry in enumerate(entries, 1):
        result = Result(entry.suite, entry.variant, list(entry.shape), dtype, entry.method)
        progress(f"[{index}/{len(entries)}] {result.label}")
        try:
            torch.manual_seed(0)
            torch.compiler.reset()  # Dynamo allows one function only a few shapes
            with temporarily(torch.backends.cudnn, "benchmark", True):  # or cuDNN would run its first guess
                _measure(entry, Random(getattr(torch, dtype), "cuda"), result)
        except (Refusal, RuntimeError, ValueError) as error:  # one failure must not cost the rest of a long run
            result.fault = one_line(error)
        run.results.append(result)
    return run

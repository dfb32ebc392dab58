"""Where the plans of one call are checked and timed on the GPU, cheaply enough to try hundreds."""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence

import torch

from warploom.bench import one_line
from warploom.bench.timing import event, sets_to_rotate
from warploom.gemm.tiles import Tiling
from warploom.ops.linear.api import LinearCall, linear
from warploom.ops.linear.plan import describe_problem, plan_tiling, record_calls
from warploom.ops.linear.reference import reference
from warploom.runtime.launch import Runner, signature
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.plan import dry_run
from warploom.runtime.target import Target

DEVICE = "cuda"
# In units of x's precision. Rounding stays well inside these, and a lost K block or an unwritten value does not.
RELATIVE_SLACK, ABSOLUTE_SLACK = 4, 8
LEAD_IN_MICROSECONDS = 1500  # a shorter graph is replayed once before each reading, to keep the queue full


def plain_call(m: int, n: int, k: int, dtype: torch.dtype, target: Target) -> LinearCall:
    """A GEMM with nothing fused, on meta tensors."""
    with dry_run(target, every_size=False), record_calls() as calls:
        linear(torch.empty(m, k, dtype=dtype, device="meta"), torch.empty(n, k, dtype=dtype, device="meta"))
    return calls[0]


def _random_like(tensor: torch.Tensor, std: float = 1.0) -> torch.Tensor:
    """With the same strides and alignment, so that a plan for one is a plan for the other."""
    offset = int(tensor.storage_offset()) % (VECTOR_BYTES // tensor.element_size())
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = torch.empty(offset + span, dtype=tensor.dtype, device=DEVICE)
    storage = storage.normal_(0, std) if tensor.is_floating_point() else storage.random_(0, 2)
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


def _random_call(call: LinearCall) -> LinearCall:
    def redrawn(tensor: torch.Tensor) -> torch.Tensor:
        is_weight = any(tensor is weight for weight in call.weights)
        return _random_like(tensor, tensor.shape[1] ** -0.5 if is_weight else 1.0)

    return call.with_tensors(None if tensor is None else redrawn(tensor) for tensor in call.tensors())


class Harness:
    """Random inputs for a call that has no `out`, and a CUDA graph for each tiling that has been captured."""

    def __init__(self, call: LinearCall) -> None:
        self.problem, self.numbers = describe_problem(call), call.numbers()
        layouts = self.problem.x, self.problem.out, *self.problem.weights, *self.problem.operands
        self.calls = [_random_call(call) for _ in range(sets_to_rotate(sum(layout.nbytes for layout in layouts)))]
        self.addresses = [signature(each.tensors(), []) or [] for each in self.calls]
        self.out = reference(self.calls[0])
        self.expected = self.out.to(torch.float32, copy=True)
        self.precision = max(torch.finfo(dtype).eps for dtype in (call.x.dtype, self.out.dtype))
        self.typical = float(self.expected.nan_to_num(0, 0, 0).square().mean().sqrt())
        self.pool = torch.cuda.graph_pool_handle()  # shared, since no two graphs run at once
        self.graphs: dict[Tiling, torch.cuda.CUDAGraph] = {}
        self.shuffler = random.Random(0)

    def _is_right(self) -> bool:
        relative, absolute = RELATIVE_SLACK * self.precision, ABSOLUTE_SLACK * self.precision * self.typical
        return bool(torch.isclose(self.out.float(), self.expected, relative, absolute, equal_nan=True).all())

    def capture(self, tiling: Tiling) -> str | None:
        """Returns why the tiling cannot be timed, or None."""
        runner = Runner(plan_tiling(self.problem, tiling), self.out.device, tuple(self.out.shape), self.out.dtype)
        try:
            runner.run(list(self.addresses[0]), self.numbers, self.out.fill_(math.nan))
        except RuntimeError as error:  # it could not be compiled, loaded or launched
            return one_line(error)
        if not self._is_right():
            return "wrong result"
        # Not torch.cuda.graph, which would empty the allocator's cache for every capture.
        graph = self.graphs[tiling] = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self.pool)
        try:
            for addresses in self.addresses:
                runner.run(list(addresses), self.numbers, None)
        finally:
            graph.capture_end()
        return None

    def _round(self, repeats: dict[Tiling, int], lead_in: bool) -> dict[Tiling, float]:
        """The time of one replay of each. The host waits only at the end, so the GPU never idles and cools."""
        marks = {}
        for tiling in self.shuffler.sample(list(repeats), len(repeats)):
            graph = self.graphs[tiling]
            if lead_in:
                graph.replay()
            start = event()
            for _ in range(repeats[tiling]):
                graph.replay()
            marks[tiling] = start, event()
        torch.cuda.synchronize()
        return {tiling: start.elapsed_time(end) * 1e3 / repeats[tiling] for tiling, (start, end) in marks.items()}

    def time(self, tilings: Sequence[Tiling], reading: float, rounds: int) -> dict[Tiling, list[float]]:
        """Microseconds a call, from each of `rounds` interleaved readings that last about `reading` microseconds."""
        first = self._round(dict.fromkeys(tilings, 1), lead_in=True)  # a graph's first replay also uploads it
        repeats = {tiling: max(1, round(reading / first[tiling])) for tiling in tilings}
        lead_in = min(first.values()) < LEAD_IN_MICROSECONDS
        readings = [self._round(repeats, lead_in) for _ in range(rounds)]
        return {tiling: [each[tiling] / len(self.calls) for each in readings] for tiling in tilings}


@contextlib.contextmanager
def open_harness(call: LinearCall) -> Iterator[Harness]:
    torch.cuda.empty_cache()  # the last harness's pool, which nothing else can reuse
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        harness = Harness(call)
        try:
            yield harness
        finally:
            harness.graphs.clear()  # now, because freeing a graph during a later capture would spoil that capture

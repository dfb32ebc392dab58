"""A layer's recurrence, from the input's share of its gates to a kernel, a traced operator or the reference."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.fields import Kind, Size
from warploom.ops.linear.api import linear
from warploom.ops.lstm.plan import plan_resident, plan_step
from warploom.ops.lstm.tiling import GATES, Sizes, choose, tilings
from warploom.ops.op import op
from warploom.pipeline import StuckError
from warploom.runtime import checks
from warploom.runtime.alarm import Alarm
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.plan import Plan, dry_run
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target
from warploom.torch_private.tracing import recording

Results = tuple[Tensor, Tensor, Tensor]  # every h, and the last h and c
_GAVE_UP = Alarm(StuckError, "a block of an LSTM gave up waiting for the others, so that its results hold NaN")


def checked_counts(batch_sizes: Tensor, batch: int, rows: int) -> list[int]:
    counts = batch_sizes.tolist()
    if counts[:1] != [batch] or counts[-1] < 1 or any(a < b for a, b in pairwise(counts)):
        raise ValueError(f"input's batch_sizes must start at its {batch} sequences, never rise, and stay above 0")
    if sum(counts) != rows:
        raise ValueError(f"input's batch_sizes add up to {sum(counts)}, but its data has {rows} rows")
    return counts


def _steps_of(counts: list[int], direction: int) -> Iterator[tuple[int, int]]:
    """Each step's first row and number of sequences, in the order in which a direction takes them."""
    steps = list(zip(accumulate(counts, initial=0), counts, strict=False))
    return reversed(steps) if direction else iter(steps)


@op("lstm", results=3)
class LstmCall(Call):
    # [steps, batch, directions * 4 * hidden], or with batch_sizes a PackedSequence's rows of that width
    gates: Annotated[Tensor, "input"]
    h_0: Tensor | None  # [directions, batch, hidden] or None for zeros, like c_0
    c_0: Tensor | None
    weight_hh: Tensor
    weight_hh_reverse: Tensor | None
    bias_hh: Tensor | None
    bias_hh_reverse: Tensor | None
    batch_sizes: Annotated[Tensor | None, Kind(key=len)]  # on the host, so it has no slot
    batch: Size

    @property
    def directions(self) -> list[tuple[Tensor, Tensor | None]]:
        """The weight and bias of each."""
        reverse = [] if self.weight_hh_reverse is None else [(self.weight_hh_reverse, self.bias_hh_reverse)]
        return [(self.weight_hh, self.bias_hh), *reverse]

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.batch, self.weight_hh.shape[-1], len(self.directions))

    @property
    def steps(self) -> int:
        return (self.gates if self.batch_sizes is None else self.batch_sizes).shape[0]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return len(self.directions), self.batch, self.weight_hh.shape[-1]

    def check(self) -> None:
        checks.check_tensor("input", self.gates, checks.FLOATS)
        directions, _, hidden = state = self.state_shape
        rows = (self.steps, self.batch) if self.batch_sizes is None else self.gates.shape[:1]
        weight, bias = (GATES * hidden, hidden), (GATES * hidden,)
        shapes = (*rows, directions * GATES * hidden), state, state, weight, weight, bias, bias
        for name, tensor, shape in zip(self.names(), self.tensors(), shapes, strict=True):
            if tensor is not None:
                checks.check_tensor(name, tensor, (self.gates.dtype,), self.gates.device, "input")
                checks.check_shape(name, tensor, shape, "as the other sizes imply")

    def check_limits(self) -> None:
        checks.check_matrix_extents("input", self.gates)

    def repacked(self) -> Self:
        if all(tensor is None or tensor.is_contiguous() for tensor in self.tensors()):
            return self
        return self.with_tensors(None if tensor is None else tensor.contiguous() for tensor in self.tensors())

    def counts(self) -> list[int]:
        """The sequences at each time. A kernel finds its rows by them, so they are checked on every call."""
        if self.batch_sizes is None:
            return [self.batch] * self.steps
        if recording():
            raise RuntimeError("the trace would keep this PackedSequence's lengths for every other")
        return checked_counts(self.batch_sizes, self.batch, self.gates.shape[0])

    def plan(self, target: Target) -> Plan:
        if tiling := choose(self.sizes, target):
            return plan_resident(self.layouts().tensors(), tiling, self.steps, self.batch_sizes is not None, target)
        return plan_step(self.sizes, self.gates.dtype)

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        layouts = self.layouts().tensors()
        plans = [plan_resident(layouts, tiling, 1, False, target) for tiling in tilings(self.sizes, target)]
        with dry_run(target) as kernels, torch.no_grad():
            weight, bias = self.weight_hh.to("meta"), None if self.bias_hh is None else self.bias_hh.to("meta")
            h, sums = weight.new_empty(2, weight.shape[1]), weight.new_empty(2, weight.shape[0], dtype=torch.float32)
            linear(h, weight, bias, out=sums, constant_weight=True)
        yield from kernels
        for plan in (*plans, plan_step(self.sizes, self.gates.dtype)):
            yield from plan.kernels

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.gates.shape[:-1], self.gates.shape[-1] // GATES), self.gates.dtype

    def empty(self) -> Results:
        new = self.gates.new_empty
        return new(self.result()[0]), new(self.state_shape), new(self.state_shape)

    def _running_state(self) -> tuple[Tensor, Tensor]:
        def copy(given: Tensor | None, dtype: torch.dtype) -> Tensor:
            return self.gates.new_zeros(self.state_shape, dtype=dtype) if given is None else given.to(dtype, copy=True)

        return copy(self.h_0, self.gates.dtype), copy(self.c_0, exact_dtype(self.gates.dtype))

    def reference(self) -> Results:
        """As in the kernels, h is rounded at each step and c only at the end."""
        (h, c), counts, (directions, _, hidden) = self._running_state(), self.counts(), self.state_shape
        inputs = self.gates.reshape(-1, directions, GATES * hidden)
        out = self.gates.new_empty(sum(counts), directions, hidden)
        for direction, (weight, bias) in enumerate(self.directions):
            weight, bias = weight.to(c.dtype), None if bias is None else bias.to(c.dtype)
            for first, count in _steps_of(counts, direction):
                rows, state = (slice(first, first + count), direction), (direction, slice(count))
                i, f, g, o = (F.linear(h[state].to(c.dtype), weight, bias) + inputs[rows]).chunk(GATES, -1)
                c[state] = f.sigmoid() * c[state] + i.sigmoid() * g.tanh()
                out[rows] = h[state] = (o.sigmoid() * c[state].tanh()).to(h.dtype)
        return out.view(self.result()[0]), h, c.to(h.dtype)

    def launch(self, runner: Runner, addresses: list[int]) -> Results:
        starts = () if self.batch_sizes is None else accumulate(self.counts(), initial=0)
        if not runner.plan.launches:
            return self.empty()
        if not runner.plan.launches[-1].cooperative:
            return self._step_by_step(runner, addresses)
        out, h, c = self.empty()
        runner.run([*addresses, h.data_ptr(), c.data_ptr(), _GAVE_UP.address(runner.index), *starts], (), out)
        return out, h, c

    @torch.no_grad()
    def _step_by_step(self, runner: Runner, addresses: list[int]) -> Results:
        """The weight may load early: PyTorch's kernels, which make the state, wait for all before them."""
        (h, c), out, counts = self._running_state(), self.gates.new_empty(self.result()[0]), self.counts()
        sums = c.new_empty(self.batch, self.weight_hh.shape[0])
        addresses += sums.data_ptr(), h.data_ptr(), c.data_ptr()
        for direction, (weight, bias) in enumerate(self.directions):
            views = {count: (h[direction, :count], sums[:count]) for count in set(counts)}
            for first, count in _steps_of(counts, direction):
                linear(views[count][0], weight, bias, out=views[count][1], constant_weight=True)
                runner.run([*addresses, direction, first, count], (), out)
        return out, h, c.to(h.dtype)

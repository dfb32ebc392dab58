"""From a checked call to its launches, none of which needs the host to know how many rows an expert has."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from warploom.formats.packed import WeightLayout, order_of, policy_of, rows_of
from warploom.gemm import candidates
from warploom.gemm.build import build
from warploom.gemm.cost import choose_together
from warploom.gemm.norm import NormLayout
from warploom.gemm.policies.operand_b import Segment
from warploom.gemm.problem import Problem, most_row_tiles
from warploom.gemm.program import ACCUMULATOR, Program
from warploom.gemm.tiles import Tiling
from warploom.ops.linear.order import plan_gather
from warploom.ops.moe import kernels
from warploom.ops.norm.plan import norm_layout, plan_norm
from warploom.runtime.arguments import TensorMap
from warploom.runtime.compiler import Kernel
from warploom.runtime.layout import Layout, row_pitch
from warploom.runtime.plan import Launch, Plan, Scratch
from warploom.runtime.target import Target

TILE_WORDS = 4
_SUMS = Program(((ACCUMULATOR, 0),), ())

Arrange = Callable[[int, Layout], Launch]  # given the tiles' height and their table


def grouped_problem(
    x: Layout,
    scales: Layout | None,
    experts: WeightLayout,
    out: Layout,
    gate: Program | None = None,
    bias: Layout | None = None,
) -> Problem:
    """TMA must be able to address x, which is already quantised if the experts' policy asks for that."""
    width, order = out.shape[-1], order_of(experts)
    starts = (0, width) if gate else (0,)
    biases = tuple(bias and bias.narrow(-1, start, width) for start in starts)
    parts = tuple(rows_of(experts, start, width)[: -1 if order else None] for start in starts)
    segment, depth = Segment(0, width, parts, biases), (order or experts).shape[-1]
    return Problem(x, (segment,), depth, gate or _SUMS, out, policy=policy_of(experts), x_scales=scales)


class Stages:
    """A call's launches in order, with its GEMMs not yet tiled. All of them read one table of tiles."""

    def __init__(self, rows: int, experts: int, call: Any, target: Target) -> None:
        self.rows, self.experts, self.target = rows, experts, target
        self.scratch = Scratch(call.result_layout().slot + 1)
        self.steps: list[Launch | Arrange | Problem] = []

    def packed(self, x: Layout, experts: WeightLayout, room: Layout | None = None) -> tuple[Layout, Layout | None]:
        """Memory for x's rows as these experts' GEMM reads them, and for their scales."""
        quantised = policy_of(experts).activations
        dtype = quantised or x.dtype
        shape = self.rows, row_pitch(x.shape[-1], dtype)
        rows = _within(room, shape, dtype) if room else self.scratch.take(shape, dtype)
        return rows, self.scratch.take((self.rows,), torch.float32) if quantised else None

    def readable(self, x: Layout, experts: WeightLayout) -> tuple[Layout, Layout | None]:
        """Those rows and scales, by a kernel that quantises or pads x if it needs one."""
        if not policy_of(experts).activations and TensorMap.can_address(x):
            return x, None
        rows, scales = self.packed(x, experts)
        self.steps.append(plan_norm(x, None, rows, scales=scales))
        return rows, scales

    def multiply(self, x: Layout, scales: Layout | None, experts: WeightLayout, out: Layout, **epilogue: Any) -> None:
        """Add a GEMM, after the kernel that gives each row its expert's order of columns, if those have one."""
        rows = x
        if order := order_of(experts):
            rows = self.scratch.take((self.rows, order.shape[-1]), x.dtype)
            self.steps.append(lambda _, table: plan_gather(x, order, rows, table))
        problem = grouped_problem(rows, scales, experts, out, **epilogue)
        self.steps.append(replace(problem, constant_weight=self.settled))

    @property
    def settled(self) -> bool:
        """Whether the table, and all that came before the call, will be complete when the next kernel starts.

        A GEMM that loads by TMA lets no other kernel start until the one before it has ended.
        """
        return any(problem.b.by_tma for problem in self._problems())

    def _problems(self) -> list[Problem]:
        return [step for step in self.steps if isinstance(step, Problem)]

    def _table(self, tile_rows: int) -> Layout:
        return self.scratch.take((1 + most_row_tiles(self.rows, self.experts, tile_rows), TILE_WORDS), torch.int32)

    def plan(self) -> Plan:
        problems = self._problems()
        tilings = list(choose_together(problems, self.target)) if problems else []
        tile_rows = tilings[0].variant.shape.rows if tilings else max(self.rows, 1)
        table = self._table(tile_rows)

        def launch(step: Launch | Arrange | Problem) -> Launch:
            if isinstance(step, Problem):
                return build(replace(step, row_tiles=table), tilings.pop(0))
            return step if isinstance(step, Launch) else step(tile_rows, table)

        return Plan(tuple(map(launch, self.steps)), self.scratch.nbytes)

    def every_kernel(self) -> Iterator[Kernel]:
        """The kernels that another number of rows could choose."""
        for problem in self._problems():
            for variant in candidates.variants(problem):
                yield build(replace(problem, row_tiles=self._table(variant.shape.rows)), Tiling(variant)).kernel


def _within(room: Layout, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    layout = Layout.dense(room.slot, shape, dtype)._replace(offset=room.offset)
    assert layout.nbytes <= room.nbytes
    return layout


def grouped_stages(call: Any, target: Target) -> Stages:
    layouts, out = call.layouts(), call.result_layout()
    x, experts, ends = layouts.x, layouts.weight, layouts.ends
    if 0 in experts.shape:
        ends = ends.narrow(0, 0, 0)  # which leaves every row to be zeroed
    stages = Stages(x.rows, ends.shape[0], call, target)
    stages.steps.append(lambda tile_rows, table: kernels.arrange_groups(ends, tile_rows, table, out, target))
    if stages.experts:
        stages.multiply(*stages.readable(x, experts), experts, out)
    return stages


class Mixture(Stages):
    """From a call's tokens to their experts' rows, through the experts, and back."""

    def __init__(self, call: Any, top_k: int, target: Target) -> None:
        self.call = layouts = call.layouts()
        self.out, x = layouts.out or call.result_layout(), layouts.x
        super().__init__(x.rows * top_k, layouts.down.shape[0], call, target)
        self.places = self.scratch.take((self.rows,), torch.int32)
        # The sorted rows have been read by the time that the second GEMM writes, so the two share their memory.
        self.room = self.scratch.take((self.rows, row_pitch(x.shape[-1], x.dtype)), x.dtype)
        self.sorted, self.scales = self.packed(x, layouts.gate_up, self.room)

    def arrange(self, ids: Layout) -> None:
        self.steps.append(partial(kernels.arrange, ids, self.experts, places=self.places, target=self.target))

    def gather(self, norm: NormLayout | None) -> None:
        self.steps.append(plan_norm(self.call.x, norm, self.sorted, scales=self.scales, places=self.places))

    def finish(self, weights: Layout) -> Self:
        call, dtype, (_, hidden, inner) = self.call, self.out.dtype, self.call.down.shape
        gate, first = call.gate.program(), partial(self.multiply, self.sorted, self.scales, call.gate_up)
        if call.gate.interleaved:
            pitch = row_pitch(inner, dtype)
            pairs, middle = (self.scratch.take((self.rows, width), dtype) for width in (2 * pitch, pitch))
            first(pairs.narrow(1, 0, 2 * inner), bias=call.gate_up_bias)
            self.steps.append(kernels.gate(pairs, gate, middle))
        else:
            middle = self.scratch.take((self.rows, inner), dtype)
            first(middle, gate=gate, bias=call.gate_up_bias)
        results = _within(self.room, (self.rows, hidden), dtype)
        self.multiply(*self.readable(middle.narrow(1, 0, inner), call.down), call.down, results, bias=call.down_bias)
        self.steps.append(kernels.combine(call, results, self.places, weights, self.out, self.target, self.settled))
        return self


def moe_stages(call: Any, target: Target) -> Stages:
    stages = Mixture(call, call.ids.shape[-1], target)
    layouts, out = stages.call, stages.out
    if stages.rows:
        stages.arrange(layouts.ids)
    if stages.rows and 0 not in layouts.down.shape:
        stages.gather(None)
        return stages.finish(layouts.weights)
    # There is nothing to sum, though without experts an id can still be unknown.
    weights = layouts.weights.narrow(-1, 0, 0) if stages.experts else layouts.weights
    stages.steps.append(kernels.combine(layouts, out, stages.places, weights, out, target))
    return stages


def routed_stages(call: Any, target: Target) -> Stages:
    stages = Mixture(call, call.routing.top_k, target)
    layouts, shape = stages.call, (stages.out.rows, call.routing.top_k)
    held, weights = range(call.first, call.first + stages.experts), stages.scratch.take(shape, torch.float32)
    if kernels.can_dispatch(layouts.x.rows, call.count, call.routing.top_k):
        dispatch = partial(kernels.dispatch, scales=stages.scales, places=stages.places)
        stages.steps.append(partial(dispatch, layouts, held, weights, stages.sorted))
    else:
        ids = stages.scratch.take(shape, torch.int64)
        stages.steps.append(kernels.route(layouts.logits, layouts.routing, held, ids, weights))
        stages.arrange(ids)
        stages.gather(norm_layout(layouts.norm))
    return stages.finish(weights)

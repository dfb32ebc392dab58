"""From a checked call to its launches, none of which needs the host to know how many rows an expert has."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from warploom.formats.packed import WeightLayout, order_of, policy_of, rows_of
from warploom.gemm import candidates
from warploom.gemm.build import build
from warploom.gemm.cost import choose_together
from warploom.gemm.policies.operand_b import Segment
from warploom.gemm.problem import Problem, most_row_tiles
from warploom.gemm.program import ACCUMULATOR, Program
from warploom.gemm.tiles import Tiling
from warploom.ops.linear.order import plan_gather
from warploom.ops.moe import kernels
from warploom.ops.norm.plan import plan_norm
from warploom.runtime.arguments import TensorMap
from warploom.runtime.compiler import Kernel
from warploom.runtime.layout import Layout, row_pitch
from warploom.runtime.plan import Launch, Plan, Scratch
from warploom.runtime.target import Target

TILE_WORDS = 4


def grouped_problem(x: Layout, scales: Layout | None, experts: WeightLayout, out: Layout, gate: str | None) -> Problem:
    """TMA must be able to address x, which is already quantised if the experts' policy asks for that."""
    width, halves = out.shape[-1], range(2 if gate else 1)
    order, parts = order_of(experts), (rows_of(experts, half * width, width) for half in halves)
    segment = Segment(0, width, tuple(each[:-1] if order else each for each in parts), (None,) * len(halves))
    steps = ((ACCUMULATOR, 0), (gate, 0), (ACCUMULATOR, 1), ("mul", 1, 2)) if gate else ((ACCUMULATOR, 0),)
    return Problem(
        x, (segment,), (order or experts).shape[-1], Program(steps, ()), out, policy=policy_of(experts), x_scales=scales
    )


class Stages:
    """A call's launches in order, with its GEMMs not yet tiled. All of them read one table of tiles."""

    def __init__(self, rows: int, experts: int, out: Layout, target: Target) -> None:
        self.rows, self.experts, self.target = rows, experts, target
        self.scratch = Scratch(out.slot + 1)
        self.arrange: Callable[[int, Layout], Launch] | None = None  # given the tiles' height and their table
        self.steps: list[Launch | Problem | Callable[[Layout], Launch]] = []  # the last, given the table

    def multiply(
        self,
        x: Layout,
        experts: WeightLayout,
        out: Layout,
        *,
        room: Layout | None = None,
        places: Layout | None = None,
        gate: str | None = None,
    ) -> None:
        """Add a GEMM, after the kernel that sorts, quantises or pads its rows if they need one, into `room`."""
        scales, policy = None, policy_of(experts)
        if places or policy.activations or not TensorMap.can_address(x):
            dtype = policy.activations or x.dtype
            shape = self.rows, row_pitch(x.shape[-1], dtype)
            packed = _within(room, shape, dtype) if room else self.scratch.take(shape, dtype)
            scales = self.scratch.take((self.rows,), torch.float32) if policy.activations else None
            self.steps.append(plan_norm(x, None, packed, scales=scales, places=places))
            x = packed
        if order := order_of(experts):
            gathered = self.scratch.take((self.rows, order.shape[-1]), x.dtype)
            self.steps.append(partial(plan_gather, x, order, gathered))
            x = gathered
        self.steps.append(grouped_problem(x, scales, experts, out, gate))

    def _problems(self) -> list[Problem]:
        return [step for step in self.steps if isinstance(step, Problem)]

    def _table(self, tile_rows: int) -> Layout:
        return self.scratch.take((1 + most_row_tiles(self.rows, self.experts, tile_rows), TILE_WORDS), torch.int32)

    def plan(self) -> Plan:
        problems = self._problems()
        tilings = list(choose_together(problems, self.target)) if problems else []
        tile_rows = tilings[0].variant.shape.rows if tilings else max(self.rows, 1)
        table = self._table(tile_rows)
        launches = [self.arrange(tile_rows, table)] if self.arrange else []
        for step in self.steps:
            if isinstance(step, Problem):
                launches.append(build(replace(step, row_tiles=table), tilings.pop(0)))
            else:
                launches.append(step if isinstance(step, Launch) else step(table))
        return Plan(tuple(launches), self.scratch.nbytes)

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
    stages = Stages(x.rows, ends.shape[0], out, target)
    stages.arrange = lambda tile_rows, table: kernels.arrange_groups(ends, tile_rows, table, out, target)
    if stages.experts:
        stages.multiply(x, experts, out)
    return stages


def moe_stages(call: Any, target: Target) -> Stages:
    layouts, out = call.layouts(), call.result_layout()
    x, ids, weights = layouts.x, layouts.ids, layouts.weights
    gate_up, down = layouts.gate_up, layouts.down
    (experts, hidden, inner), pairs = down.shape, ids.rows * ids.shape[-1]
    stages = Stages(pairs, experts, out, target)
    places = stages.scratch.take((pairs,), torch.int32)
    if pairs:
        stages.arrange = lambda tile_rows, table: kernels.arrange(ids, experts, tile_rows, table, places, target)
    if not (pairs and experts and inner):  # nothing to sum, though without experts an id can still be unknown
        stages.steps.append(kernels.combine(out, places, weights.narrow(-1, 0, 0) if experts else weights, out, target))
        return stages
    # The sorted rows have been read by the time that the second GEMM writes, so the two share their memory.
    room = stages.scratch.take((pairs, row_pitch(hidden, x.dtype)), x.dtype)
    middle, results = stages.scratch.take((pairs, inner), x.dtype), _within(room, (pairs, hidden), x.dtype)
    stages.multiply(x, gate_up, middle, room=room, places=places, gate=call.activation)
    stages.multiply(middle, down, results)
    stages.steps.append(kernels.combine(results, places, weights, out, target))
    return stages

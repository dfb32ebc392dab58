"""From a checked call to its launches, none of which needs the host to know how many rows an expert has."""

from collections.abc import Callable, Iterator

import torch

from warploom.gemm.grouped import Experts, build_grouped, choose_together, every_grouped_tiling, grouped_problem
from warploom.gemm.problem import Problem
from warploom.gemm.row_tiles import most_row_tiles
from warploom.ops.moe import kernels
from warploom.ops.norm.plan import plan_norm
from warploom.runtime.arguments import TensorMap
from warploom.runtime.compiler import Kernel
from warploom.runtime.layout import Layout, row_pitch
from warploom.runtime.plan import Launch, Plan, Scratch
from warploom.runtime.target import Target

TILE_WORDS = 4


class Stages:
    """A call's launches in order, with its products not yet tiled. All of them read one table of tiles."""

    def __init__(self, rows: int, experts: int, out: Layout, device: Target) -> None:
        self.rows, self.experts, self.device = rows, experts, device
        self.scratch = Scratch(out.slot + 1)
        self.arrange: Callable[[int, Layout], Launch] | None = None  # given the tiles' height and their table
        self.steps: list[Launch | Problem] = []

    def multiply(
        self,
        x: Layout,
        experts: Experts,
        out: Layout,
        *,
        room: Layout | None = None,
        places: Layout | None = None,
        gate: str | None = None,
    ) -> None:
        """Add a product, after the kernel that sorts, quantises or pads its rows if they need one, into `room`."""
        scales = None
        if places or experts.form.activations or not TensorMap.can_address(x):
            dtype = experts.form.activations or x.dtype
            shape = self.rows, row_pitch(x.shape[-1], dtype)
            packed = _within(room, shape, dtype) if room else self.scratch.take(shape, dtype)
            scales = self.scratch.take((self.rows,), torch.float32) if experts.form.activations else None
            self.steps.append(plan_norm(x, None, packed, scales=scales, places=places))
            x = packed
        self.steps.append(grouped_problem(x, scales, experts, out, activation=gate, gated=bool(gate)))

    def _problems(self) -> list[Problem]:
        return [step for step in self.steps if isinstance(step, Problem)]

    def _table(self, tile_rows: int) -> Layout:
        return self.scratch.take((1 + most_row_tiles(self.rows, self.experts, tile_rows), TILE_WORDS), torch.int32)

    def plan(self) -> Plan:
        problems = self._problems()
        tilings = list(choose_together(problems, self.device)) if problems else []
        tile_rows = tilings[0].variant.shape.rows if tilings else max(self.rows, 1)
        table = self._table(tile_rows)
        launches = [self.arrange(tile_rows, table)] if self.arrange else []
        for step in self.steps:
            launches.append(build_grouped(step, tilings.pop(0), table) if isinstance(step, Problem) else step)
        return Plan(tuple(launches), self.scratch.nbytes)

    def every_product(self) -> Iterator[Kernel]:
        """The kernels that another number of rows could choose."""
        for problem in self._problems():
            for tiling in every_grouped_tiling(problem):
                yield build_grouped(problem, tiling, self._table(tiling.variant.shape.rows)).kernel


def _within(room: Layout, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    layout = Layout.dense(room.slot, shape, dtype)._replace(offset=room.offset)
    assert layout.nbytes <= room.nbytes
    return layout


def grouped_stages(x: Layout, experts: Experts, ends: Layout, out: Layout, device: Target) -> Stages:
    if 0 in experts.data.shape:
        ends = ends.narrow(0, 0, 0)  # which leaves every row to be zeroed
    stages = Stages(x.rows, ends.shape[0], out, device)
    stages.arrange = lambda tile_rows, table: kernels.arrange_groups(ends, tile_rows, table, out, device)
    if stages.experts:
        stages.multiply(x, experts, out)
    return stages


def moe_stages(
    x: Layout, gate_up: Experts, down: Experts, ids: Layout, weights: Layout, gate: str, out: Layout, device: Target
) -> Stages:
    (experts, hidden, inner), pairs = down.data.shape, ids.rows * ids.shape[-1]
    stages = Stages(pairs, experts, out, device)
    places = stages.scratch.take((pairs,), torch.int32)
    if pairs:
        stages.arrange = lambda tile_rows, table: kernels.arrange(ids, experts, tile_rows, table, places, device)
    if not (pairs and experts and inner):  # nothing to sum, though without experts an id can still be unknown
        stages.steps.append(kernels.combine(out, places, weights.narrow(-1, 0, 0) if experts else weights, out, device))
        return stages
    # The sorted rows have been read by the time that the second product writes, so the two share their memory.
    room = stages.scratch.take((pairs, row_pitch(hidden, x.dtype)), x.dtype)
    middle, results = stages.scratch.take((pairs, inner), x.dtype), _within(room, (pairs, hidden), x.dtype)
    stages.multiply(x, gate_up, middle, room=room, places=places, gate=gate)
    stages.multiply(middle, down, results)
    stages.steps.append(kernels.combine(results, places, weights, out, device))
    return stages

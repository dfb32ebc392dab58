"""From a checked call to its launches. Only shapes, strides, dtypes and alignment are read."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from warploom.formats.format import ROWS
from warploom.formats.packed import WeightLayout, format_of, policy_of, rows_of
from warploom.gemm import candidates, cost
from warploom.gemm.build import build
from warploom.gemm.policies.operand_b import DENSE, Segment
from warploom.gemm.problem import Problem
from warploom.gemm.program import ACCUMULATOR, NUMBER, OPERAND, Program
from warploom.gemm.tiles import Tiling
from warploom.gemm.tracer import Trace, Value
from warploom.gemm.tuning.active import tuned_tiling, tuned_variants
from warploom.ops.call import Call
from warploom.ops.linear.order import plan_gather
from warploom.ops.norm.plan import norm_layout, plan_norm
from warploom.runtime.compiler import Kernel
from warploom.runtime.layout import VECTOR, Layout, row_pitch
from warploom.runtime.plan import Launch, Plan, Scratch
from warploom.runtime.target import Target

_recordings: list[list[Any]] = []


def _cuts(heights: Sequence[int], parts: int) -> Iterator[tuple[int, int, list[tuple[int, int]]]]:
    """The result's columns, cut wherever either part passes from one block of the weight to the next.

    For each piece: its first column, its width, and each part's block and first row in that.
    """
    starts = [0, *accumulate(heights)]
    width = starts[-1] // parts
    for column, end in pairwise(sorted({width, *(start % width for start in starts)})):
        firsts = [column + part * width for part in range(parts)]
        blocks = [bisect_right(starts, first) - 1 for first in firsts]
        yield (
            column,
            end - column,
            [(block, first - starts[block]) for block, first in zip(blocks, firsts, strict=True)],
        )


def _segments(blocks: list[WeightLayout], biases: list[Layout | None], parts: int) -> Iterator[Segment]:
    heights = [block.shape[0] for block in blocks]
    if len(biases) < len(blocks):
        whole = biases[0] if biases else None
        starts = accumulate(heights, initial=0)
        biases = [whole and whole.narrow(0, start, rows) for start, rows in zip(starts, heights, strict=False)]
    for column, width, places in _cuts(heights, parts):
        shifts = tuple((bias := biases[at]) and bias.narrow(0, first, width) for at, first in places)
        yield Segment(column, width, tuple(rows_of(blocks[at], first, width) for at, first in places), shifts)


def _parts_pair_up(call: Any) -> bool:
    """Whether one tile can hold the same columns of both halves of a gated weight."""
    if not call.gated or not call.x.shape[-1] or not (format := format_of(call.weights[0])):
        return True
    if format.ordered and len(call.weights) > 1:  # each block needs x in its own order
        return False
    firsts = (first for *_, places in _cuts(call.heights, 2) for _, first in places)
    return all(format.can_narrow(ROWS, first) for first in firsts)


def _program(call: Any) -> tuple[Program, list[Layout]]:
    """From a call's layouts: all that follows the bias as one program, and its operands."""
    trace, operands = Trace(limit=None), list(call.operands)
    own_numbers = call.program.numbers if call.program else ()

    def operand(layout: Layout) -> Value:
        operands.append(layout)
        return trace.emit((OPERAND, len(operands) - 1))

    h = trace.emit((ACCUMULATOR, 0))
    if call.activation is not None:
        h = trace.apply(call.activation, h)
    if call.gated:
        h = trace.apply("mul", h, trace.emit((ACCUMULATOR, 1)))
    if call.factor is not None:
        h = trace.apply("mul", h, trace.emit((NUMBER, call.factor.slot)))
    if call.scale is not None:
        h = trace.apply("mul", h, operand(call.scale))
    if call.residual is not None:
        h = trace.apply("add", h, operand(call.residual))
    if call.program is not None:
        leaves: dict[str, Sequence[Value]] = {
            ACCUMULATOR: [h],
            OPERAND: [trace.emit((OPERAND, index)) for index in range(len(call.operands))],
            NUMBER: [trace.emit((NUMBER, index)) for index in range(len(own_numbers))],
        }
        h = call.program.fold(leaves, trace.apply)
    numbers = (0.0,) * (len(own_numbers) + (call.factor is not None))  # each call supplies its own
    return trace.finish(h)._replace(numbers=numbers), operands


def _no_weight(rows: int, x: Layout) -> Layout:
    return Layout(x.slot, (rows, 0), (0, 1), x.dtype)


def describe_problem(linear: Call) -> Problem:
    call, out = linear.layouts(), linear.result_layout()
    (program, operands), x, depth = _program(call), call.x, call.x.shape[-1]
    blocks = list(call.weights)
    if format_of(blocks[0]) and not depth:
        blocks = [_no_weight(rows, x) for rows in call.heights]
    return Problem(
        x=x,
        norm=norm_layout(call.norm),
        segments=tuple(_segments(blocks, list(call.biases), 1 + (call.gated and _parts_pair_up(call)))),
        depth=depth,
        program=program,
        operands=tuple(layout.expand(out.shape) for layout in operands),
        out=(call.out or out)._replace(slot=out.slot),
        constant_weight=bool(call.constant_weight),
        policy=policy_of(blocks[0], call.fast_accumulation),
    )


def _passes(problem: Problem, scratch: Scratch) -> list[Problem]:
    """One GEMM, or two where a gated weight's halves do not pair up.

    The first then leaves its sums in fp32, and the second reads them as operands: those of the up half if the gate has
    blocks of its own, and otherwise all of them, with no GEMM of its own.
    """
    shape, steps = problem.out.shape, problem.program.steps
    width, columns = shape[-1], sum(segment.width for segment in problem.segments)
    if columns == width:
        return [problem]
    gate = tuple(segment for segment in problem.segments if segment.column < width)
    gate = gate if sum(segment.width for segment in gate) == width else ()
    skipped = width * bool(gate)
    ahead = tuple(segment._replace(column=segment.column - skipped) for segment in problem.segments[len(gate) :])
    sums = scratch.take((*shape[:-1], columns - skipped), torch.float32)
    first = replace(problem, segments=ahead, program=Program(((ACCUMULATOR, 0),), ()), operands=(), out=sums)
    stored = tuple(sums.narrow(-1, column, width) for column in range(0, columns - skipped, width))
    operands = {(ACCUMULATOR, i + bool(gate)): (OPERAND, len(problem.operands) + i) for i in range(len(stored))}
    program = problem.program._replace(steps=tuple(operands.get(step, step) for step in steps))
    second = replace(problem, segments=gate, program=program, operands=problem.operands + stored)
    if not gate:
        x = scratch.take((problem.x.rows, VECTOR), problem.x.dtype)  # any values serve
        nothing = Segment(0, width, ((_no_weight(width, x),),), (None,))
        second = replace(second, x=x, norm=None, segments=(nothing,), depth=0, policy=DENSE)
    return [first, second]


def _steps(call: Any, problem: Problem, scratch: Scratch) -> Iterator[Launch | Problem]:
    """The GEMMs, not yet tiled. A block in activation order has one of its own, after x is gathered for it."""
    if not (problem.depth and (format := format_of(call.weights[0])) and format.ordered):
        yield from _passes(problem, scratch)
        return
    if problem.norm:
        normalised = scratch.take((problem.x.rows, problem.depth), problem.x.dtype)
        yield plan_norm(problem.x, problem.norm, normalised)
        problem = replace(problem, x=normalised, norm=None)
    for each in _passes(problem, scratch):
        if not each.depth:
            yield each
            continue
        for segment in each.segments:
            order, columns = segment.parts[0][-1], (-1, segment.column, segment.width)
            x = scratch.take((each.x.rows, *order.shape), each.x.dtype)
            yield plan_gather(each.x, order, x)
            segment = segment._replace(column=0, parts=tuple(parts[:-1] for parts in segment.parts))
            out, *operands = (layout.narrow(*columns) for layout in (each.out, *each.operands))
            yield replace(each, x=x, depth=x.shape[-1], segments=(segment,), out=out, operands=tuple(operands))


def _launches(problem: Problem, tiling: Tiling, scratch: Scratch) -> tuple[Launch, ...]:
    x = problem.x
    if tiling.variant.a.fused_norm or not problem.copies_x:
        return (build(problem, tiling),)
    dtype = problem.b.activations or x.dtype
    copy = scratch.take((x.rows, row_pitch(problem.depth, dtype)), dtype)
    scales = scratch.take((x.rows,), torch.float32) if problem.b.activations else None
    packed = replace(problem, x=copy, norm=None, x_scales=scales)
    return plan_norm(x, problem.norm, copy, scales=scales), build(packed, tiling)


def plan_tiling(problem: Problem, tiling: Tiling) -> Plan:
    scratch = Scratch(problem.out.slot + 1)
    return Plan(_launches(problem, tiling, scratch), scratch.nbytes)


@contextlib.contextmanager
def record_calls() -> Iterator[list[Any]]:
    """Collect the calls that are planned, as all are in a dry run."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def plan_linear(call: Call, target: Target) -> Plan:
    if _recordings:
        _recordings[-1].append(call)
    problem = describe_problem(call)
    scratch, launches = Scratch(problem.out.slot + 1), list[Launch]()
    for step in _steps(call, problem, scratch):
        if isinstance(step, Problem):
            launches += _launches(step, tuned_tiling(step, target) or cost.choose(step, target), scratch)
        else:
            launches.append(step)
    return Plan(tuple(launches), scratch.nbytes)


def every_kernel(call: Call, target: Target) -> Iterator[Kernel]:
    """The kernels that this call could need with any number of rows. Give it several: one row hides the strides."""
    problem = describe_problem(call)
    scratch = Scratch(problem.out.slot + 1)
    for step in _steps(call, problem, scratch):
        if isinstance(step, Problem):
            for variant in *candidates.variants(step), *tuned_variants(step, target):
                yield from (launch.kernel for launch in _launches(step, Tiling(variant), scratch))

"""From a checked call to its launches. Only shapes, strides, dtypes and alignment are read."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from warploom.gemm import cost, menu
from warploom.gemm.build import build
from warploom.gemm.problem import VECTOR, NormLayout, Problem, Segment
from warploom.gemm.program import NUMBER, OPERAND, PRODUCT, Program
from warploom.gemm.tiles import Tiling
from warploom.gemm.tracer import Trace, Value
from warploom.gemm.tuning.active import tuned_tiling, tuned_variants
from warploom.ops.linear.call import FIRST_WEIGHT, NORM_WEIGHT, OUT, RESIDUAL, SCALE, Call, X
from warploom.ops.norm.plan import plan_norm
from warploom.runtime.compiler import Kernel
from warploom.runtime.device import Device
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan

_recordings: list[list[Call]] = []


def _rows(blocks: list[Layout | None], starts: list[int], first: int, length: int) -> Layout | None:
    """Rows `first` onward of blocks that lie end to end."""
    index = max(i for i, start in enumerate(starts[: len(blocks)]) if start <= first)
    block = blocks[index]
    return block and block.narrow(0, first - starts[index], length)


def _segments(weights: list[Layout | None], biases: list[Layout | None], parts: int) -> tuple[Segment, ...]:
    """Cut the result's columns wherever either part passes from one block of the weight to the next."""
    starts = [0, *accumulate(weight.shape[0] for weight in weights if weight)]
    width = starts[-1] // parts
    segments = []
    for column, end in pairwise(sorted({width, *(start % width for start in starts)})):
        firsts = [column + part * width for part in range(parts)]
        blocks = [_rows(weights, starts, first, end - column) for first in firsts]
        shifts = [_rows(biases or [None], starts, first, end - column) for first in firsts]
        segments.append(Segment(column, tuple(block for block in blocks if block), tuple(shifts)))
    return tuple(segments)


def _program(call: Call, slots: list[int]) -> tuple[Program, list[int]]:
    """All that follows the bias as one program, and the slots of its operands. `slots` are those of the caller's."""
    trace, slots = Trace(limit=None), list(slots)
    own_numbers = call.program.numbers if call.program else ()

    def operand(slot: int) -> Value:
        slots.append(slot)
        return trace.emit((OPERAND, len(slots) - 1))

    h = trace.emit((PRODUCT, 0))
    if call.activation is not None:
        h = trace.apply(call.activation, h)
    if call.gated:
        h = trace.apply("mul", h, trace.emit((PRODUCT, 1)))
    if call.factor is not None:
        h = trace.apply("mul", h, trace.emit((NUMBER, len(own_numbers))))
    if call.scale is not None:
        h = trace.apply("mul", h, operand(SCALE))
    if call.residual is not None:
        h = trace.apply("add", h, operand(RESIDUAL))
    if call.program is not None:
        leaves: dict[str, Sequence[Value]] = {
            PRODUCT: [h],
            OPERAND: [trace.emit((OPERAND, index)) for index in range(len(call.operands))],
            NUMBER: [trace.emit((NUMBER, index)) for index in range(len(own_numbers))],
        }
        h = call.program.fold(leaves, trace.apply)
    numbers = (0.0,) * (len(own_numbers) + (call.factor is not None))  # each call supplies its own
    return trace.finish(h)._replace(numbers=numbers), slots


def describe_problem(call: Call) -> Problem:
    tensors = call.tensors()
    layouts = [None if tensor is None else Layout.of(tensor, slot) for slot, tensor in enumerate(tensors)]
    first_bias = FIRST_WEIGHT + len(call.weights)
    first_operand = first_bias + len(call.biases)
    program, slots = _program(call, list(range(first_operand, len(tensors))))
    norm = None
    if call.norm is not None:
        parameters = call.norm._centre, call.norm.weight, call.norm.bias
        norm = NormLayout.of(*parameters, first_slot=NORM_WEIGHT, first_number=len(call.numbers()) - 2)
    return Problem(
        x=Layout.of(call.x, X),
        norm=norm,
        segments=_segments(layouts[FIRST_WEIGHT:first_bias], layouts[first_bias:first_operand], 2 if call.gated else 1),
        program=program,
        operands=tuple(layout.expand(call.result_shape) for slot in slots if (layout := layouts[slot])),
        out=(layouts[OUT] or Layout.dense(OUT, call.result_shape, call.result_dtype))._replace(slot=len(tensors)),
        constant_weight=bool(call.constant_weight),
    )


def plan_tiling(problem: Problem, tiling: Tiling) -> Plan:
    x = problem.x
    if tiling.variant.fused_norm or not problem.copies_x:
        return Plan((build(problem, tiling),))
    pitch = max(1, -(-problem.depth // VECTOR)) * VECTOR
    copy = Layout.dense(problem.out.slot + 1, (x.rows, pitch), x.dtype)
    launches = plan_norm(x, problem.norm, copy), build(replace(problem, x=copy, norm=None), tiling)
    return Plan(launches, scratch_bytes=x.rows * pitch * x.dtype.itemsize)


@contextlib.contextmanager
def record_calls() -> Iterator[list[Call]]:
    """Collect the calls that are planned, as all are in a rehearsal."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def plan_linear(call: Call, device: Device) -> Plan:
    if 0 in call.result_shape:
        return Plan(())
    if _recordings:
        _recordings[-1].append(call)
    problem = describe_problem(call)
    return plan_tiling(problem, tuned_tiling(problem, device) or cost.choose(problem, device))


def every_kernel(call: Call, device: Device) -> Iterator[Kernel]:
    """The kernels that this call could need with any number of rows. Give it several: one row hides the strides."""
    if 0 not in call.result_shape:
        problem = describe_problem(call)
        for variant in (*menu.variants(problem), *tuned_variants(problem, device)):
            yield from (launch.kernel for launch in plan_tiling(problem, Tiling(variant)).launches)

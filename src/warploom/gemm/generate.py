"""The device code that has to be written as text: the wgmma instruction and the traced epilogue."""

from functools import cache

import torch

from warploom.gemm.program import NUMBER, OPERAND, PRIMITIVES, PRODUCT, Step
from warploom.runtime.arguments import C_TYPES


@cache
def mma_source(
    dtype: torch.dtype, columns: int, transpose_left: bool | None, transpose_right: bool, name: str = "mma"
) -> str:
    """With None for `transpose_left`, that operand is four registers of each thread and not a descriptor."""
    count, kind = columns // 2, C_TYPES[dtype]
    if transpose_left is None:
        left_type, left, transposes = "const u32*", [f'"r"(left[{i}])' for i in range(4)], f"{transpose_right:d}"
    else:
        left_type, left, transposes = "u64", ['"l"(left)'], f"{transpose_left:d}, {transpose_right:d}"
    right = count + len(left)
    registers, operand = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, right)))
    operand = operand if len(left) == 1 else f"{{{operand}}}"
    bound = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f"""INLINE void {name}(float (&sums)[{count}], {left_type} left, u64 right, int accumulate) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{right + 1}, 0;"
    "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{registers}}},"
    "{operand}, %{right}, p, 1, 1, {transposes}; }}"
    : {bound} : {", ".join(left)}, "l"(right), "r"(accumulate));
}}"""


def _expression(step: Step) -> str:
    name, *arguments = step
    leaves = {PRODUCT: "products[{0}]", OPERAND: "values{0}[i]", NUMBER: "a.numbers[{0}]"}
    if name in leaves:
        return leaves[name].format(*arguments)
    return PRIMITIVES[name].cuda.format(*(f"v{argument}" for argument in arguments))


def epilogue_source(steps: tuple[Step, ...], operands: int) -> str:
    """For gemm/epilogue.cuh. The arguments hold a view `operand<i>` of type `Operand<i>` for each operand."""
    each = range(operands)
    lines = [
        '#include "gemm/functions.cuh"',
        '#include "include/view.cuh"',
        "template <int N> struct Operands {",
        *(f"  Loaded<N, Operand{i}> values{i};" for i in each),
        "  INLINE void read(const Arguments& a, int row, int column, int end) {",
        *(f"    values{i} = load<N>(a.operand{i}, row_start(a.operand{i}, row), column, end);" for i in each),
        "  }",
        "  INLINE float finish(const Arguments& a, const float (&products)[PARTS], int i) const {",
        *(f"    [[maybe_unused]] const float v{index} = {_expression(step)};" for index, step in enumerate(steps)),
        f"    return v{len(steps) - 1};",
        "  }",
        "};",
        "INLINE void prefetch_operands(const Arguments& a, int row, int column) {",
        *(f"  prefetch(a.operand{i}, row, column);" for i in each),
        "}",
    ]
    return "\n".join(lines)

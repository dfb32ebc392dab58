"""The wgmma instruction, which has to be written as text, and the sizes of include/mma/wgmma.cuh."""

from functools import cache

import torch

from warploom.runtime.arguments import C_TYPES

MMA_ROWS, WARP_ROWS = 64, 16
SLAB, LINE_BYTES = 64, 128  # a line of the widest swizzle, in 16-bit elements and in bytes
# By the operands' dtype: the instruction's types, and what follows its predicate. Only 16 bits can be transposed.
_EIGHT_BIT = {
    torch.int8: ("s32.s8.s8", ""),
    torch.uint8: ("s32.u8.s8", ""),
    torch.float8_e4m3fn: ("f32.e4m3.e4m3", ", 1, 1"),
}
_MMA_BYTES = 32  # of K


@cache
def mma_source(
    dtype: torch.dtype,
    columns: int,
    transpose_left: bool | None,
    transpose_right: bool,
    name: str = "mma",
    selector: int | None = None,
) -> str:
    """With None for `transpose_left`, that operand is four registers of each thread and not a descriptor.

    With a selector the left operand is 2:4, and that pair of each four lanes gives its metadata.
    """
    count, sparse = columns // 2, selector is not None
    if transpose_left is None:
        left_type, left, transposes = "const u32*", [f'"r"(left[{i}])' for i in range(4)], f"{transpose_right:d}"
    else:
        left_type, left, transposes = "u64", ['"l"(left)'], f"{transpose_left:d}, {transpose_right:d}"
    types, options = _EIGHT_BIT.get(dtype) or (f"f32.{C_TYPES[dtype]}.{C_TYPES[dtype]}", f", 1, 1, {transposes}")
    sum_type, constraint = ("float", "f") if dtype.is_floating_point else ("int", "r")
    right = count + len(left)
    registers, operand = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, right)))
    operand = operand if len(left) == 1 else f"{{{operand}}}"
    bound = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    depth = _MMA_BYTES // dtype.itemsize * (1 + sparse)
    parameters = f"{sum_type} (&sums)[{count}], {left_type} left, u64 right, {'u32 metadata, ' * sparse}int accumulate"
    return f"""INLINE void {name}({parameters}) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{right + 1}, 0;"
    "wgmma.mma_async{".sp" * sparse}.sync.aligned.m64n{columns}k{depth}.{types} {{{registers}}},"
    "{operand}, %{right}, {f"%{right + 2}, {selector}, " * sparse}p{options}; }}"
    : {bound} : {", ".join(left)}, "l"(right), "r"(accumulate){', "r"(metadata)' * sparse});
}}"""

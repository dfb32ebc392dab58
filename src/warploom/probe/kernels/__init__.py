"""The probes' device code, and the part of it that has to be written as text."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from warploom import pipeline as pl
from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import constant
from warploom.runtime.compiler import Kernel
from warploom.runtime.plan import Constants

PTX_TYPES = {torch.float32: "f32", torch.float16: "f16"}


def kernel(
    header: str, entry: str, parameters: Mapping[str, Any], constants: Constants, *generated: str, **options: Any
) -> pl.Kernel:
    """Runs the function `entry` of a header in this folder. `options` are those of `pl.Kernel`."""
    lines = [
        *(constant(*item) for item in constants.items()),
        *generated,
        f'#include "probe/kernels/{header}.cuh"',
        f"void run(const Arguments& a) {{ {entry}(a); }}",
    ]
    return pl.Kernel(f"probe_{entry}", "\n".join(lines), parameters, **options)


def sources(kernels: Iterable[pl.Kernel]) -> list[Kernel]:
    return [each._kernel for each in kernels]


def room(warps: int, nbytes: int) -> pl.Pipeline:
    """No more than a block's size and its shared memory."""
    return pl.Pipeline("room", pl.Role("Everyone", warps).keeps(pl.Buffer("Room", nbytes)))


def count_words(values: int, threads: int, dtype: torch.dtype) -> int:
    """The registers of each thread that hold them."""
    return values // threads * dtype.itemsize // torch.int32.itemsize


def mma_source(instruction: str, sum_words: int, operand_words: tuple[int, int] | None = None) -> str:
    """`mma(sums, left, right)`, whose operands are so many registers each, or else wgmma's descriptors."""
    bound: list[str] = []

    def bind(constraint: str, *values: str) -> str:
        bound.extend(f'"{constraint}"({value})' for value in values)
        return ", ".join(f"%{place}" for place in range(len(bound) - len(values), len(bound)))

    def vector(constraint: str, name: str, words: int) -> str:
        return f"{{{bind(constraint, *(f'{name}[{i}]' for i in range(words)))}}}"

    sums = vector("+r", "sums", sum_words)
    if operand_words:
        kind, (left, right) = "const u32*", operand_words
        operands = f"{vector('r', 'left', left)}, {vector('r', 'right', right)}, {sums}"
    else:  # add to the sums; negate neither operand; transpose neither
        kind, operands = "u64", f"{bind('l', 'left', 'right')}, 1, 1, 1, 0, 0"
    return f"""INLINE void mma(u32* sums, {kind} left, {kind} right) {{
  asm volatile("{instruction} {sums}, {operands};" : {", ".join(bound[:sum_words])} : {", ".join(bound[sum_words:])});
}}"""


def wmma_source(rows: int, columns: int, layout: str, space: str, sums: torch.dtype) -> str:
    """What wmma.cuh is written against. `layout` is the right operand's, and `space` is where both are."""
    shape, fragment_words = f"m{rows}n{columns}k16", 8
    sum_words, sum_type = count_words(rows * columns, LANES, sums), PTX_TYPES[sums]
    instruction = f"wmma.mma.sync.aligned.row.{layout}.{shape}.{sum_type}.{sum_type}"
    sizes = {"WMMA_ROWS": rows, "WMMA_COLUMNS": columns, "FRAGMENT_WORDS": fragment_words, "SUM_WORDS": sum_words}
    texts = {"WMMA_SHAPE": shape, "WMMA_LAYOUT": layout, "WMMA_SPACE": space}
    lines = [
        *(constant(*item) for item in (sizes | {"COLUMN_MAJOR": layout == "col"}).items()),
        *(f'#define {name} ".{text}"' for name, text in texts.items()),
        mma_source(instruction, sum_words, (fragment_words, fragment_words)),
    ]
    return "\n".join(lines)

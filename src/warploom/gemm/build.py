"""A problem and a tiling become a launch: the Config that gemm/kernel.cuh is written against, and its arguments."""

import re
from functools import lru_cache

import torch

from warploom.gemm.arguments import arguments_of, operand_views
from warploom.gemm.problem import Problem
from warploom.gemm.tiles import TWO_GROUP_REGISTERS, Tiling, Variant, pipeline_of
from warploom.runtime.arguments import C_TYPES
from warploom.runtime.plan import Constants, Launch, assemble

WORKING_REGISTERS = 56  # that an epilogue needs beside the accumulators and its inputs
SMALL_M_INPUTS = 16  # registers that a small-M tile can spare for inputs read early
SHORT_EPILOGUE = 4  # steps, up to which the loop over boxes is unrolled
_TYPES = C_TYPES | {torch.float8_e4m3fn: "e4m3"}


def _type(name: str, *first: str, **options: bool | int | torch.dtype) -> str:
    """Options are in the order of the template's parameters. Their names are for a reader."""
    texts = (_TYPES[each] if isinstance(each, torch.dtype) else str(each).lower() for each in options.values())
    return f"{name}<{', '.join([*first, *map('/*{}=*/{}'.format, options, texts)])}>"


def _mma(problem: Problem, variant: Variant) -> str:
    dtype, shape = problem.x.dtype, variant.shape
    accumulator = torch.float32 if dtype.is_floating_point else torch.int32
    options: Constants = {"T": dtype, "Accumulator": accumulator, "SWAP_AB": shape.swap_ab, "BLOCKS": shape.mma_blocks}
    if variant.b.promote:
        return _type("PromotedWgmma", "Config", **options)
    if variant.b.dequantises:
        return _type("DequantisingWgmma" if variant.in_flight else "DequantisingMmaSync", "Config", **options)
    return _type("Wgmma", "Config", **options, IN_FLIGHT=variant.in_flight)


def _reads_ahead(problem: Problem, variant: Variant) -> bool:
    """Whether there are registers to load a box's inputs before they are needed."""
    shape, pairs = variant.shape, variant.box_columns // 4
    if shape.teams > 1 or variant.channels or not variant.b.spare_registers:
        return False
    held = pairs // 2 * problem.parts * any(problem.biases)
    for record, layout in zip(operand_views(problem, shape), problem.operands, strict=True):
        words = layout.dtype.itemsize // 2 if record.constants["VECTORS"] else 2
        held += words * (pairs if record.constants["ROW_AXES"] else pairs // 2)
    registers = min(pipeline_of(variant)[0].registers_of(variant.consumer), TWO_GROUP_REGISTERS)
    return shape.accumulators + 2 * held + WORKING_REGISTERS <= registers


def _epilogue(problem: Problem, variant: Variant) -> str:
    shape, out = variant.shape, problem.out
    if shape.swap_ab:
        early = shape.small_m and len(problem.operands) * shape.accumulators <= SMALL_M_INPUTS
        return _type("DirectStore", "Config", Output=out.dtype, READ_AHEAD=early)
    cheap, costly = problem.program.effort()
    # Beside the scales of FP8's widest tiles, a bias takes an operand's registers.
    crowded = problem.x.dtype == torch.float8_e4m3fn and not variant.b.promote and any(problem.biases)
    short = len(problem.operands) + crowded < 2 and cheap <= SHORT_EPILOGUE and not costly
    return _type(
        "StagedStore",
        "Config",
        Output=out.dtype,
        READ_AHEAD=_reads_ahead(problem, variant),
        BOX_COLUMNS=variant.box_columns,
        STAGES=pipeline_of(variant)[1],
        UNROLLED=short and problem.tma_stores and not problem.grouped,
        COLUMN_MAJOR=not problem.tma_stores and out.row_axes()[0][1] == 1 < out.strides[-1],
    )


def _config(problem: Problem, variant: Variant) -> str:
    """The struct, after the header of each policy in it."""
    shape, a, b, schedule = variant.shape, variant.a, variant.b, _type(problem.schedule, "Config")
    sizes = {"M": shape.rows, "N": variant.tile_columns, "K": variant.tile_depth, "K_BLOCKS": shape.k_blocks}
    policies = {
        "Tile": _type("TileShape", **sizes, PARTS=problem.parts, SMALL_M=shape.small_m),
        "Copy": _type("Gather", "Config") if variant.gathers else _type("Tma", "Config", MULTICAST=variant.multicasts),
        "Mma": _mma(problem, variant),
        "A": _type(a.name, "Config", **a.options(problem.x)),
        "B": _type(b.name, "Config", **b.options(problem.segments, shape)),
        "Schedule": _type("SplitK", schedule) if shape.can_split else schedule,
        "Epilogue": _epilogue(problem, variant),
    }
    members = "".join(f"  using {role} = {policy};\n" for role, policy in policies.items())
    headers = (re.sub(r"\B(?=[A-Z])", "_", name).lower() for name in re.findall(r"(\w+)<", members))
    return "".join(f'#include "gemm/policies/{header}.cuh"\n' for header in headers) + f"struct Config {{\n{members}}};"


@lru_cache(maxsize=1024)
def build(problem: Problem, tiling: Tiling) -> Launch:
    variant, shape = tiling.variant, tiling.variant.shape
    pipeline, mma_columns = pipeline_of(variant)[0], shape.rows if shape.swap_ab else shape.columns
    generated = (
        pipeline.source(),
        *variant.b.mma_sources(problem.x.dtype, mma_columns, shape.swap_ab, variant.a.in_registers),
        problem.program.source(len(problem.operands)),
        _config(problem, variant),
    )
    kernel, packed = assemble("gemm", "gemm/kernel.cuh", {}, arguments_of(problem, tiling), *generated)
    sizes = tiling.clusters, pipeline.threads, pipeline.shared_bytes, tiling.cluster_blocks
    return Launch(kernel, packed, *sizes, persistent=tiling.splits == 1, pipeline=pipeline)

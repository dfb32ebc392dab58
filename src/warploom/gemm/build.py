"""A problem and a tiling become a launch: the kernel's source, around the arguments of records.py."""

from functools import lru_cache

import torch

from warploom.gemm.arguments import arguments_of, element_of, line_of, operand_views, stores_by_tma
from warploom.gemm.im2col import LINE_BYTES, Route, piece_of
from warploom.gemm.problem import SCALE_BLOCK, Problem
from warploom.gemm.tiles import MATH_REGISTERS, PLACES_BYTES, Shape, Tiling, Variant, math_role, pipeline_of
from warploom.gemm.wgmma import epilogue_source, mma_source
from warploom.runtime.arguments import Record
from warploom.runtime.plan import Constants, Launch, assemble

WORKING_REGISTERS = 56  # that an epilogue needs beside the accumulators and its inputs
FEW_ROWS_INPUTS = 16  # registers that the few-row kernel can spare for inputs read early
SHORT_EPILOGUE = 4  # steps, up to which the loop over boxes is unrolled
_SPARSE_MMAS = "mma_lower", "mma_upper"


def _form_constants(problem: Problem, variant: Variant) -> Constants:
    form = problem.form
    by_row = form.quantised and not form.block_scales
    scales = [sides[0] for segment in problem.segments for sides in segment.sides if by_row]
    return {
        "Partial": torch.int32 if form.activations == torch.int8 else torch.float32,
        "X_LINE": line_of(problem.x),
        "WEIGHT_LINE": line_of(problem.weights[0]),
        "WEIGHT_SLABS": variant.weight_slabs,
        "PLACES_BYTES": PLACES_BYTES,
        "PROMOTED": variant.promoted,
        "X_SCALES": bool(problem.x_scales),
        "WEIGHT_SCALES": by_row,
        "SCALE_PAIRS": not variant.shape.swapped and all(side.whole_vectors(2) for side in scales),
        "BLOCK_SCALES": form.block_scales,
        "SCALE_BLOCK": SCALE_BLOCK,
        "BLOCK_SPARSE": form.kind == "blocks",
        "GROUPED": problem.grouped,
    }


def _convolution_constants(problem: Problem) -> Constants:
    return {
        "PIECE_BYTES": piece_of(problem.x) * problem.x.dtype.itemsize if problem.taps else LINE_BYTES,
        "IM2COL": problem.taps is not None and problem.route == Route.TMA,
        "GATHER_X": problem.route == Route.GATHERED,
        "CHANNELS": problem.channels is not None,
        "STAGED_RESIDUAL": bool(problem.residual),
    }


def _mma_sources(problem: Problem, shape: Shape, columns: int) -> list[str]:
    dtype, transposed = problem.x.dtype, problem.transposed
    if problem.form.kind == "2:4":
        return [mma_source(dtype, columns, False, False, name, half) for half, name in enumerate(_SPARSE_MMAS)]
    left = None if problem.form.kind == "w8a16" or problem.route == Route.DIRECT else transposed and shape.swapped
    return [mma_source(dtype, columns, left, transposed and not shape.swapped)]


def _reads_ahead(problem: Problem, variant: Variant, operands: list[Record]) -> bool:
    """Whether there are registers to load the epilogue's inputs before they are needed."""
    shape = variant.shape
    if shape.swapped:
        return shape.few_rows and len(operands) * shape.accumulators <= FEW_ROWS_INPUTS
    pairs = variant.box_columns // 4
    held = pairs // 2 * problem.parts * any(problem.biases)
    for record, layout in zip(operands, problem.operands, strict=True):
        words = layout.dtype.itemsize // 2 if record.constants["VECTORS"] else 2
        held += words * (pairs if record.constants["ROW_AXES"] else pairs // 2)
    registers = min(pipeline_of(variant)[0].registers_of(math_role(variant)), MATH_REGISTERS)
    return (
        shape.teams == 1
        and problem.form.kind in ("dense", "blocks")
        and not variant.channels
        and shape.accumulators + 2 * held + WORKING_REGISTERS <= registers
    )


def _unrolls(problem: Problem, variant: Variant) -> bool:
    """Whether the epilogue is short. Beside the scales of FP8's widest tiles, a bias takes an operand's registers."""
    cheap, costly = problem.program.effort()
    inputs = len(problem.operands) + (any(problem.biases) and problem.form.kind == "fp8" and not variant.promoted)
    return inputs < 2 and cheap <= SHORT_EPILOGUE and not costly and not problem.grouped


@lru_cache(maxsize=1024)
def build(problem: Problem, tiling: Tiling) -> Launch:
    variant, shape = tiling.variant, tiling.variant.shape
    pipeline, staging_slots = pipeline_of(variant)
    operands, tma_store = operand_views(problem, shape), stores_by_tma(problem, shape)
    mma_columns = shape.rows if shape.swapped else shape.columns
    constants: Constants = {
        "Element": element_of(problem),
        "Output": problem.out.dtype,
        "TILE_ROWS": shape.rows,
        "TILE_COLUMNS": variant.tile_columns,
        "PARTS": problem.parts,
        "SEGMENTS": len(problem.segments),
        "SLABS": shape.slabs,
        "MMA_BLOCKS": shape.mma_blocks,
        "MMA_COLUMNS": mma_columns,
        "TRANSPOSED": problem.transposed,
        "FEW_ROWS": shape.few_rows,
        "SWAPPED": shape.swapped,
        "OPERANDS": len(operands),
        "GATHER": variant.gather,
        "IN_FLIGHT": variant.in_flight,
        "ANY_BIAS": any(problem.biases),
        "EVERY_BIAS": all(problem.biases),
        "READ_AHEAD": _reads_ahead(problem, variant, operands),
        "TMA_STORE": tma_store,
        "STORE_DOWN": not tma_store and problem.out.row_axes()[0][1] == 1 < problem.out.strides[-1],
        "BOX_COLUMNS": variant.box_columns,
        "STAGING_SLOTS": staging_slots,
        "UNROLLED_BOXES": variant.boxes if tma_store and _unrolls(problem, variant) else 1,
        **_form_constants(problem, variant),
        **_convolution_constants(problem),
    }
    name = "few_rows" if shape.swapped else "tiled"
    kernel, packed = assemble(
        f"gemm_{name}",
        f"gemm/{name}.cuh",
        constants,
        arguments_of(problem, tiling),
        # Macros, since they decide which of the pipeline's types exist.
        f"#define RESIDENT_X {variant.resident_x:d}\n#define SCALED_X {variant.scaled_x:d}",
        f"#define CAN_SPLIT {shape.can_split:d}\n#define DIRECT_X {variant.route == Route.DIRECT:d}",
        f"#define WIDENED {problem.form.kind == 'w8a16':d}\n#define TWO_FOUR {problem.form.kind == '2:4':d}",
        pipeline.source(),
        *_mma_sources(problem, shape, mma_columns),
        epilogue_source(problem.program.steps, len(operands)),
    )
    return Launch(
        kernel,
        packed,
        tiling.clusters,
        pipeline.threads,
        pipeline.shared_bytes,
        tiling.cluster_blocks,
        persistent=tiling.splits == 1,
        pipeline=pipeline,
    )

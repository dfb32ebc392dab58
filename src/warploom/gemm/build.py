"""A problem and a tiling become a launch: the kernel's source and its arguments."""

from typing import NamedTuple

import torch

from warploom.gemm.generate import epilogue_source, mma_source
from warploom.gemm.problem import VECTOR, Problem, Segment
from warploom.gemm.program import LEAVES
from warploom.gemm.tiles import SLAB, WARP_ROWS, Variant, pipeline_of
from warploom.pipeline.emit import emit
from warploom.runtime.arguments import Address, Long, Number, Record, TensorMap, view
from warploom.runtime.layout import VECTOR_BYTES, Layout
from warploom.runtime.plan import Launch, assemble

_SHORT_EPILOGUE = {"add", "sub", "mul", "relu", *LEAVES}


class Tiling(NamedTuple):
    """How one problem is laid over the card. See gemm/schedule.cuh."""

    variant: Variant
    cluster_rows: int = 1
    cluster_columns: int = 1
    splits: int = 1
    clusters: int = 1
    band: int = 1
    prefetch_steps: int = 0
    weight_read_once: bool = False

    @property
    def cluster_blocks(self) -> int:
        return self.cluster_rows * self.cluster_columns * self.splits


def _divisor(value: int) -> Record:
    shift = 31 + (value - 1).bit_length()
    return Record("Divisor", multiplier=Long(-(-(1 << shift) // value)), shift=shift, value=value)


def _schedule(problem: Problem, tiling: Tiling, tile_columns: int) -> Record:
    high, wide, shape = tiling.cluster_rows, tiling.cluster_columns, tiling.variant.shape
    unit_rows, unit_columns = -(-problem.x.rows // (shape.rows * high)), -(-tile_columns // wide)
    return Record(
        "Schedule",
        cluster_rows=_divisor(high),
        cluster_columns=_divisor(wide),
        sharers=_divisor(high * wide),
        splits=_divisor(tiling.splits),
        band_units=_divisor(tiling.band * unit_columns),
        heights=[_divisor(tiling.band), _divisor(unit_rows % tiling.band or tiling.band)],
        whole_bands=unit_rows // tiling.band,
        units=unit_rows * unit_columns,
        steps=max(1, -(-problem.depth // shape.step_depth)),
        column_pattern=(1 << high) - 1,
        row_pattern=sum(1 << column * high for column in range(wide)),
    )


def _weight_map(weight: Layout, tiling: Tiling, transposed: bool) -> TensorMap:
    if transposed:
        return TensorMap(weight.transposed(), SLAB // tiling.cluster_rows, SLAB)
    return TensorMap(weight, tiling.variant.tile_columns // tiling.cluster_rows, SLAB)


def _segment_record(problem: Problem, segment: Segment, first_tile: int, gather: bool, pairs: bool) -> Record:
    biases = [bias for other in problem.segments for bias in other.biases if bias]
    pairs = pairs and all(bias.whole_vectors(2) for bias in biases)
    absent = Layout(0, (2,), (1,), biases[0].dtype if biases else problem.x.dtype)
    views = [view("BiasView", bias or absent, vector=2 if pairs else 1, general=True) for bias in segment.biases]
    for record, bias in zip(views, segment.biases, strict=True):
        if not bias:
            record.fields["data"] = Address(absent.dtype)
    return Record(
        "Segment",
        first_tile=first_tile,
        column=segment.column,
        width=segment.width,
        biases=views,
        weights=[view("WeightView", weight, general=True) for weight in segment.weights] if gather else None,
    )


def _out_maps(problem: Problem, variant: Variant) -> list[TensorMap]:
    """Empty unless TMA can store every segment. It clips a box to whole vectors, so each must end on one."""
    outs = [problem.out.narrow(-1, segment.column, segment.width) for segment in problem.segments]
    whole = VECTOR_BYTES // variant.out_bytes
    if variant.shape.few_rows or not all(TensorMap.can_address(out) and out.whole_vectors(whole) for out in outs):
        return []
    return [TensorMap(out, WARP_ROWS, variant.box_columns) for out in outs]


def _reads_ahead(problem: Problem, variant: Variant, operands: list[Record]) -> bool:
    """Whether there are registers to load the epilogue's inputs before they are needed."""
    shape = variant.shape
    if shape.few_rows:
        return len(operands) * shape.accumulators <= 16
    pairs = variant.box_columns // 4
    held = pairs // 2 * problem.parts * any(bias for segment in problem.segments for bias in segment.biases)
    for record, layout in zip(operands, problem.operands, strict=True):
        words = layout.dtype.itemsize // 2 if record.constants["VECTORS"] else 2
        held += words * (pairs if record.constants["ROW_AXES"] else pairs // 2)
    return shape.accumulators + 2 * held <= 176 and shape.teams == 1 and shape.groups < 3


def build(problem: Problem, tiling: Tiling) -> Launch:
    variant, shape, x = tiling.variant, tiling.variant.shape, problem.x
    pipeline, staging_slots = pipeline_of(variant)
    transposed = problem.transposed
    pairs = not shape.few_rows and all(segment.width % 2 == 0 for segment in problem.segments)

    segments, tiles = [], 0
    for segment in problem.segments:
        segments.append(_segment_record(problem, segment, tiles, variant.gather, pairs))
        tiles += -(-segment.width // variant.tile_columns)
    operands = [
        view(f"Operand{index}", layout, vector=2 if pairs else 1, general=shape.few_rows)
        for index, layout in enumerate(problem.operands)
    ]
    out_maps = _out_maps(problem, variant)
    weight_maps = [[_weight_map(w, tiling, transposed) for w in segment.weights] for segment in problem.segments]
    arguments = Record(
        "Arguments",
        x_map=None if variant.fused_norm else TensorMap(x, shape.rows // tiling.cluster_columns, SLAB),
        weight_maps=None if variant.gather else weight_maps,
        out_maps=out_maps,
        x=view("XView", x, vector=VECTOR, general=True) if variant.fused_norm else None,
        norm=problem.norm.record() if problem.norm and variant.fused_norm else None,
        out=None if out_maps else view("OutView", problem.out, general=True),
        segments=segments,
        **{f"operand{index}": record for index, record in enumerate(operands)},
        numbers=[Number(slot) for slot in range(len(problem.program.numbers))],
        schedule=_schedule(problem, tiling, tiles),
        rows=x.rows,
        depth=problem.depth,
        constant_weight=int(problem.constant_weight),
        prefetch_steps=tiling.prefetch_steps,
        weight_read_once=int(tiling.weight_read_once),
    )

    biases = [bias for segment in problem.segments for bias in segment.biases]
    mma_columns = shape.rows if shape.few_rows else shape.columns
    short = len(operands) < 2 and all(step[0] in _SHORT_EPILOGUE for step in problem.program.steps)
    constants: dict[str, bool | int | torch.dtype] = {
        "Element": x.dtype,
        "Output": problem.out.dtype,
        "TILE_ROWS": shape.rows,
        "TILE_COLUMNS": variant.tile_columns,
        "PARTS": problem.parts,
        "SEGMENTS": len(segments),
        "SLABS": shape.slabs,
        "MMA_BLOCKS": shape.mma_blocks,
        "MMA_COLUMNS": mma_columns,
        "TRANSPOSED": transposed,
        "GATHER": variant.gather,
        "FUSED_NORM": variant.fused_norm,
        "ANY_BIAS": any(biases),
        "EVERY_BIAS": all(biases),
        "READ_AHEAD": _reads_ahead(problem, variant, operands),
        "TMA_STORE": bool(out_maps),
        "BOX_COLUMNS": variant.box_columns,
        "STAGING_SLOTS": staging_slots,
        "UNROLLED_BOXES": variant.boxes if short and out_maps else 1,
    }
    name = "few_rows" if shape.few_rows else "tiled"
    kernel, packed = assemble(
        f"gemm_{name}",
        f"gemm/{name}.cuh",
        constants,
        arguments,
        emit(pipeline),
        mma_source(x.dtype, mma_columns, transposed and shape.few_rows, transposed and not shape.few_rows),
        epilogue_source(problem.program.steps, len(operands)),
        '#include "gemm/normaliser.cuh"' if variant.fused_norm else "",
    )
    return Launch(
        kernel,
        packed,
        tiling.clusters,
        pipeline.threads,
        pipeline.shared_bytes,
        tiling.cluster_blocks,
        persistent=tiling.splits == 1,
    )

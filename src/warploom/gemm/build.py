"""A problem and a tiling become a launch: the kernel's source and its arguments."""

from functools import lru_cache

from warploom.gemm.generate import epilogue_source, mma_source
from warploom.gemm.problem import VECTOR, Problem, Segment
from warploom.gemm.tiles import MATH_REGISTERS, SLAB, WARP_ROWS, Tiling, Variant, math_role, pipeline_of
from warploom.runtime.arguments import Address, Long, Number, Record, TensorMap, view
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Constants, Launch, assemble

WORKING_REGISTERS = 56  # that an epilogue needs beside the accumulators and its inputs
FEW_ROWS_INPUTS = 16  # registers that the few-row kernel can spare for inputs read early
SHORT_EPILOGUE = 4  # steps, up to which the loop over boxes is unrolled


def _divisor(value: int) -> Record:
    shift = 31 + (value - 1).bit_length()
    return Record("Divisor", multiplier=Long(-(-(1 << shift) // value)), shift=shift, value=value)


def _schedule(tiling: Tiling) -> Record:
    high, wide, unit_rows, unit_columns = (
        tiling.cluster_rows,
        tiling.cluster_columns,
        tiling.unit_rows,
        tiling.unit_columns,
    )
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
        steps=tiling.steps,
        column_pattern=(1 << high) - 1,
        row_pattern=sum(1 << column * high for column in range(wide)),
    )


def _edge_maps(matrix: Layout, rows: int) -> list[TensorMap]:
    """For whole boxes of so many rows, and for a last one that is lower. See gemm/loader.cuh."""
    return [TensorMap(matrix, rows if matrix.rows >= rows else 0, SLAB), TensorMap(matrix, matrix.rows % rows, SLAB)]


def _weight_maps(weight: Layout, tiling: Tiling, transposed: bool) -> list[TensorMap]:
    if transposed:
        return [TensorMap(weight.transposed(), SLAB // tiling.cluster_rows, SLAB)]
    return _edge_maps(weight, tiling.variant.tile_columns // tiling.cluster_rows)


def _segment_record(problem: Problem, segment: Segment, first_tile: int, gather: bool, pairs: bool) -> Record:
    biases = [bias for bias in problem.biases if bias]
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


def _reads_ahead(problem: Problem, variant: Variant, operands: list[Record]) -> bool:
    """Whether there are registers to load the epilogue's inputs before they are needed."""
    shape = variant.shape
    if shape.few_rows:
        return len(operands) * shape.accumulators <= FEW_ROWS_INPUTS
    pairs = variant.box_columns // 4
    held = pairs // 2 * problem.parts * any(problem.biases)
    for record, layout in zip(operands, problem.operands, strict=True):
        words = layout.dtype.itemsize // 2 if record.constants["VECTORS"] else 2
        held += words * (pairs if record.constants["ROW_AXES"] else pairs // 2)
    registers = min(pipeline_of(variant)[0].registers_of(math_role(shape)), MATH_REGISTERS)
    return shape.teams == 1 and shape.accumulators + 2 * held + WORKING_REGISTERS <= registers


@lru_cache(maxsize=1024)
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
    by_tma = problem.tma_stores and not shape.few_rows
    out_maps = [TensorMap(out, WARP_ROWS, variant.box_columns) for out in problem.outs if by_tma]
    weight_maps = [[_weight_maps(w, tiling, transposed) for w in segment.weights] for segment in problem.segments]
    gain = problem.norm and problem.norm.weight
    arguments = Record(
        "Arguments",
        x_maps=None if variant.resident_x else _edge_maps(x, shape.rows // tiling.cluster_columns),
        gain_map=TensorMap(gain, 1, SLAB) if gain and variant.scaled_x else None,
        weight_maps=None if variant.gather else weight_maps,
        out_maps=out_maps,
        x=view("XView", x, vector=VECTOR, general=True) if variant.resident_x else None,
        norm=problem.norm.record() if problem.norm and variant.fused_norm else None,
        out=None if out_maps else view("OutView", problem.out, general=True),
        segments=segments,
        **{f"operand{index}": record for index, record in enumerate(operands)},
        numbers=[Number(slot) for slot in range(len(problem.program.numbers))],
        schedule=_schedule(tiling),
        row_count=_divisor(x.rows) if variant.resident_x else None,
        row_vectors=_divisor(max(1, problem.depth // VECTOR)) if variant.resident_x else None,
        rows=x.rows,
        depth=problem.depth,
        constant_weight=int(problem.constant_weight),
        prefetch_steps=tiling.prefetch_steps,
        weight_read_once=int(tiling.weight_read_once),
    )

    mma_columns = shape.rows if shape.few_rows else shape.columns
    cheap, costly = problem.program.effort()
    short = len(operands) < 2 and cheap <= SHORT_EPILOGUE and not costly
    constants: Constants = {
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
        "FEW_ROWS": shape.few_rows,
        "OPERANDS": len(operands),
        "GATHER": variant.gather,
        "IN_FLIGHT": shape.in_flight,
        "ANY_BIAS": any(problem.biases),
        "EVERY_BIAS": all(problem.biases),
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
        # Macros, since they decide which of the pipeline's types exist.
        f"#define RESIDENT_X {variant.resident_x:d}\n#define SCALED_X {variant.scaled_x:d}",
        f"#define CAN_SPLIT {shape.can_split:d}",
        pipeline.source(),
        mma_source(x.dtype, mma_columns, transposed and shape.few_rows, transposed and not shape.few_rows),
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

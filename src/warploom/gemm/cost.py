"""Chooses a tiling by predicting each candidate's time. Nothing is measured here."""

from collections.abc import Iterator

from warploom.gemm.build import Tiling
from warploom.gemm.problem import Problem
from warploom.gemm.tiles import SLAB, Shape, Variant, pipeline_of, splits_fit
from warploom.runtime.device import Device

FEW = [Shape(rows, 64, slabs=2, blocks_per_sm=2, few_rows=True) for rows in (8, 16, 32)]
TILED = [
    Shape(128, 256, 2),
    Shape(128, 192, 2),
    Shape(128, 128, 1, 2),
    Shape(128, 128, 2),
    Shape(128, 64, 2),
    Shape(64, 64),
]
GATHERED = [Shape(128, 128, 2), Shape(64, 64)]
CLUSTERS = [(1, 1), (2, 1), (1, 2)]
SPLITS = [1, 2, 3, 4, 6, 8]
MAX_CLUSTER = 8
FUSED_NORM_ELEMENTS = 2**17


def variants(problem: Problem) -> Iterator[Variant]:
    for shape in FEW + (GATHERED if problem.gather else TILED):
        if shape.few_rows and problem.parts == 2 and shape.columns == 64:
            shape = shape._replace(columns=128, slabs=max(1, shape.slabs // 2))
        fused = bool(problem.norm) and shape.few_rows and 0 < shape.rows * problem.depth <= FUSED_NORM_ELEMENTS
        if problem.gather:
            shape = shape._replace(blocks_per_sm=1)
        variant = Variant(shape, problem.parts, problem.out.dtype.itemsize, problem.gather, fused)
        if variant.tile_columns % (SLAB if problem.transposed else 32) == 0:
            yield variant


def tilings(problem: Problem, variant: Variant, device: Device) -> Iterator[Tiling]:
    shape, rows = variant.shape, problem.x.rows
    if shape.few_rows and rows > shape.rows:
        return
    tile_rows = -(-rows // shape.rows)
    tile_columns = sum(-(-segment.width // variant.tile_columns) for segment in problem.segments)
    steps = max(1, -(-problem.depth // shape.step_depth))
    for high, wide in CLUSTERS if not (shape.few_rows or variant.gather) else [(1, 1)]:
        if high > tile_rows or wide > tile_columns or variant.tile_columns % (8 * high) or shape.rows % (8 * wide):
            continue
        unit_rows = -(-tile_rows // high)
        units = unit_rows * -(-tile_columns // wide)
        for splits in SPLITS:
            size = high * wide * splits
            capacity = device.sms * shape.blocks_per_sm // size
            if (
                size > MAX_CLUSTER
                or splits > steps
                or not splits_fit(variant, splits)
                or (splits > 1 and units > capacity)
            ):
                continue
            clusters = -(-units // -(-units // capacity)) if shape.few_rows else min(units, capacity)
            band = min(unit_rows, max(1, 2048 // (shape.rows * high)))
            yield Tiling(variant, high, wide, splits, clusters, band, 0, shape.few_rows)


def predict(problem: Problem, tiling: Tiling, device: Device) -> float:
    shape = tiling.variant.shape
    tile_rows = -(-problem.x.rows // (shape.rows * tiling.cluster_rows))
    tiles = sum(-(-segment.width // tiling.variant.tile_columns) for segment in problem.segments)
    waves = -(-tile_rows * -(-tiles // tiling.cluster_columns) // tiling.clusters)
    moved = shape.rows / tiling.cluster_columns + shape.columns / tiling.cluster_rows
    step = max(shape.rows * shape.columns / 32, 128 * (shape.rows + shape.columns) / 50) + moved
    crowd = -(-tiling.clusters * tiling.cluster_blocks // device.sms)
    return (
        crowd * waves * step * problem.depth / 64 / tiling.splits
        + 1000 * (tiling.splits > 1)
        + 3000 * (tiling.cluster_blocks > 2)
    )


def candidates(problem: Problem, device: Device) -> Iterator[Tiling]:
    return (tiling for variant in variants(problem) for tiling in tilings(problem, variant, device))


def choose(problem: Problem, device: Device) -> Tiling:
    return min(candidates(problem, device), key=lambda tiling: predict(problem, tiling, device))

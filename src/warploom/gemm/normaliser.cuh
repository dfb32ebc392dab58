// The few-row kernel's fused norm: warps that fill the ring's x slabs in TMA's place, while the weight streams in.
#pragma once
#include "gemm/loader.cuh"
#include "include/norm.cuh"

// Lines past the last row stay unwritten: they reach only results that are never stored.
INLINE void normalise_step(const Arguments& a, const Stages& ring, int step) {
  constexpr int STEP_VECTORS = STEP_DEPTH / VECTOR, ROWS_AT_ONCE = LANES / STEP_VECTORS, BATCH = XView::VECTORS ? 4 : 1;
  const int depth = lane_index() % STEP_VECTORS * VECTOR, column = step * STEP_DEPTH + depth;
  const u32 slab = ring.offset() + Stages::X + depth / SLAB * X_SLAB_BYTES;
  const auto affine = load_affine(a.norm, column, a.depth);
  ROLLED for (int first = lane_index() / STEP_VECTORS; first < a.rows; first += BATCH * ROWS_AT_ONCE) {
    Loaded<VECTOR, XView> values[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++)
      values[b] = load_vector(a.x, row_start(a.x, min(first + b * ROWS_AT_ONCE, a.rows - 1)), column, a.depth);
    UNROLL for (int b = 0; b < BATCH; b++) {
      const int row = first + b * ROWS_AT_ONCE;
      if (row >= a.rows) break;
      const Moments moments = shared_at<Moments>(MOMENTS + row * sizeof(Moments));
      shared_at<Pack<Element, VECTOR>>(slab + swizzle<LINE_BYTES>(row * LINE_BYTES + depth % SLAB * sizeof(Element))) =
          normalise<Element>(a.norm, values[b], affine, moments, a.depth - column);
    }
  }
}

INLINE void normalise_tiles(const Arguments& a, const Block& block) {
  constexpr int MOMENTS_READY = 1, BATCH = XView::VECTORS ? 8 : 2;
  const int warp = Normaliser::warp();
  if (blockIdx.x == 0) prefetch_affine(a.norm, a.depth, warp * LANES + lane_index(), Normaliser::WARPS * LANES);
  wait_for_previous_kernel();
  ROLLED for (int row = warp; row < a.rows; row += Normaliser::WARPS) {
    const Moments moments = row_moments<BATCH>(a.norm, a.x, row, a.depth);
    if (lane_index() == 0) shared_at<Moments>(MOMENTS + row * sizeof(Moments)) = moments;
  }
  sync_warps<MOMENTS_READY, Normaliser::WARPS>();

  // A warp to a slot: their loads overlap, and each sees every phase of its slot's barrier.
  static_assert(Stages::STAGES <= Normaliser::WARPS);
  if (warp >= Stages::STAGES) return;
  Stages ring;
  ring.skip(warp);
  int step = warp;
  ROLLED for (int unit = block.first_unit; unit < block.units; unit += block.unit_stride, step -= block.steps) {
    ROLLED for (; step < block.steps; step += Stages::STAGES, ring.skip(Stages::STAGES)) {
      ring.wait_until_empty();
      normalise_step(a, ring, block.first_step + step);
      ring.publish_stores();
    }
  }
}

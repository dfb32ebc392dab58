// The epilogue: a warp's results leave through shared memory, 64 columns at a time, so that stores are whole lines.
#pragma once
#include "ops/attention/kernels/producer.cuh"
#include "ops/attention/kernels/softmax.cuh"

constexpr int STAGED_BYTES = WARP_ROWS * LINE_BYTES;  // a warp's

INLINE void store_rows(const Arguments& a, const WorkTile& work, const float (&acc)[ACC_VALUES], const Softmax& softmax,
                       int first_row, int first_column, u32 staging) {
  const QueryTile q_tile = work;
  if (first_row >= uniform(q_tile.rows)) return;
  const u32 lane = fresh_lane_index();
  float factors[HALVES];
  UNROLL for (int h = 0; h < HALVES; h++) {
    const int row = first_row + lane / ROW_LANES + h * PATCH_HALF;
    factors[h] = finalise_row(a, q_tile, row, work.visible[row], softmax.whole_row(h), lane % ROW_LANES == 0);
  }
  constexpr int PASSES = (BLOCK_M < WARP_ROWS ? BLOCK_M : WARP_ROWS) / ROWS_AT_ONCE;
  const int vector = lane % LINE_VECTORS, below = lane / LINE_VECTORS;
  Element* targets[PASSES];
  UNROLL for (int pass = 0; pass < PASSES; pass++)
    targets[pass] = result_row(a, q_tile, first_row + pass * ROWS_AT_ONCE + below) + first_column + vector * VECTOR;

  UNROLL for (int slab = 0; slab < count_slabs(ACC_COLUMNS); slab++) {
    const int column = result_column(slab * SLAB);
    __syncwarp();
    UNROLL for (int patch = 0; patch < LINE_VECTORS; patch += 2) {
      const int first = (slab * LINE_VECTORS + patch) * PATCH_VALUES;
      if (first >= ACC_VALUES) break;
      u32 words[4] = {};
      UNROLL for (int i = 0, at = first; i < 4 && at < ACC_VALUES; i++, at += 2)
        words[i] = narrow_pair<Element>(acc[at] * factors[i % HALVES], acc[at + 1] * factors[i % HALVES]);
      store_matrices(shared_address(staging + vector_offset(lane % WARP_ROWS, patch + lane / WARP_ROWS)), words);
    }
    __syncwarp();
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int row = pass * ROWS_AT_ONCE + below;
      const uint4 values = shared_at<uint4>(staging + vector_offset(row, vector));
      if (first_row + row < q_tile.rows && is_result(first_column, column, SLAB, vector * VECTOR))
        *reinterpret_cast<uint4*>(targets[pass] + column) = values;
    }
  }
}

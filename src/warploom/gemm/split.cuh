// The sum of a tile's shares of K, across the blocks of its cluster.
#pragma once
#include "gemm/mainloop.cuh"

// Each warp's values go to one of the blocks, which adds them in the order of K, so the bits never vary. Returns
// whether this warp now holds the total. A split block has a single tile, so `finish_reading` can give up its ring.
template <int BLOCKS, class Finish>
INLINE bool sum_splits(float (&sums)[BLOCKS][BLOCK_VALUES], const Block& block, const Pipe& pipe,
                       Finish finish_reading) {
#if CAN_SPLIT
  constexpr int QUADS = BLOCK_VALUES / 4, QUAD_BYTES = LANES * sizeof(float4);
  constexpr int WARP_BYTES = BLOCKS * QUADS * QUAD_BYTES;
  if (block.splits == 1) return true;
  const int warp = Math::warp(), owner = warp % block.schedule.splits;
  const bool mine = owner == block.split;
  const u32 first = (warp - owner) * WARP_BYTES + lane_index() * sizeof(float4);
  const auto each_quad = [&](int split, auto use) {
    UNROLL for (int b = 0; b < BLOCKS; b++) UNROLL for (int q = 0; q < QUADS; q++)
      use(&sums[b][4 * q], first + split * WARP_BYTES + (b * QUADS + q) * QUAD_BYTES);
  };

  finish_reading();
  const auto outgoing = Writer<Math, Shares>(pipe).acquire();
  outgoing.expect_sent(mine ? (block.splits - 1) * WARP_BYTES : 0);
  if (mine) {
    each_quad(block.split, [&](float* v, u32 at) {
      shared_at<float4>(Shares::OFFSET + at) = {v[0], v[1], v[2], v[3]};
      v[0] = v[1] = v[2] = v[3] = 0;
    });
  } else {
    const int rank = pipe.splits.rank(owner);
    each_quad(block.split, [&](float* v, u32 at) { outgoing.send(rank, at, {v[0], v[1], v[2], v[3]}); });
  }
  Reader<Math, Shares>(pipe).wait();
  if (!mine) return false;
  ROLLED for (int split = 0; split < block.splits; split++) each_quad(split, [&](float* v, u32 at) {
    const float4 share = shared_at<float4>(Shares::OFFSET + at);
    v[0] += share.x, v[1] += share.y, v[2] += share.z, v[3] += share.w;
  });
#endif
  return true;
}

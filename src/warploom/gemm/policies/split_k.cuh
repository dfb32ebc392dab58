// Schedule: wraps another, and lets a launch split its tiles along K among the blocks of a cluster.
#pragma once
#include "gemm/common.cuh"

template <class Schedule> struct SplitK : Schedule {
  static INLINE void join(Pipe& pipe, const Block& block) { pipe.splits = {block.place, block.splits, block.sharers}; }

  // Each warp's values go to one of the blocks, which adds them in the order of K, so the bits never vary. A split
  // block has a single tile, so `finish_reading` can give up its stages.
  template <int BLOCKS, int VALUES>
  static INLINE bool reduce(float (&acc)[BLOCKS][VALUES], const Block& block, const Pipe& pipe, auto finish_reading) {
    constexpr int QUADS = VALUES / 4, QUAD_BYTES = LANES * sizeof(float4), WARP_BYTES = BLOCKS * QUADS * QUAD_BYTES;
    if (block.splits == 1) return true;
    const int warp = Consumer::warp(), owner = warp % block.grid.splits;
    const bool mine = owner == block.split;
    const u32 first = (warp - owner) * WARP_BYTES + lane_index() * sizeof(float4);
    const auto each_quad = [&](int split, auto use) {
      UNROLL for (int b = 0; b < BLOCKS; b++) UNROLL for (int q = 0; q < QUADS; q++)
        use(&acc[b][4 * q], first + split * WARP_BYTES + (b * QUADS + q) * QUAD_BYTES);
    };

    finish_reading();
    const auto outgoing = Writer<Consumer, Partials>(pipe).acquire();
    outgoing.expect_sent(mine ? (block.splits - 1) * WARP_BYTES : 0);
    if (mine) {
      each_quad(block.split, [&](float* v, u32 at) {
        shared_at<float4>(Partials::OFFSET + at) = {v[0], v[1], v[2], v[3]};
        v[0] = v[1] = v[2] = v[3] = 0;
      });
    } else {
      const int rank = pipe.splits.rank(owner);
      each_quad(block.split, [&](float* v, u32 at) { outgoing.send(rank, at, {v[0], v[1], v[2], v[3]}); });
    }
    Reader<Consumer, Partials>(pipe).wait();
    if (!mine) return false;
    ROLLED for (int split = 0; split < block.splits; split++) each_quad(split, [&](float* v, u32 at) {
      const float4 partial = shared_at<float4>(Partials::OFFSET + at);
      v[0] += partial.x, v[1] += partial.y, v[2] += partial.z, v[3] += partial.w;
    });
    return true;
  }
};

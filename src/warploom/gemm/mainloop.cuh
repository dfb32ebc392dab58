// The one loop over K, and the sum of a tile's shares of K across its cluster.
#pragma once
#include "gemm/loader.cuh"

// A warpgroup's accumulators: MMA_BLOCKS products of 64 x MMA_COLUMNS.
constexpr int BLOCK_VALUES = MMA_COLUMNS / PATCH_COLUMNS * PATCH_VALUES;
using Accumulators = float[MMA_BLOCKS][BLOCK_VALUES];

// An operand that comes through the ring, from row `first_row` of its tile.
template <u32 START, u32 SLAB_BYTES, bool IS_TRANSPOSED> struct RingOperand {
  int first_row = 0;

  INLINE u64 descriptor(const Stages& ring, int step, int slab, int k, int block) const {
    return advance(slab_descriptor(ring.offset() + START + first_row * LINE_BYTES),
                   slab * SLAB_BYTES + k * MMA_DEPTH_BYTES<IS_TRANSPOSED> + block * SQUARE_BYTES);
  }
};
using RingX = RingOperand<Stages::X, X_SLAB_BYTES, false>;
using RingWeight = RingOperand<Stages::WEIGHT, WEIGHT_SLAB_BYTES, TRANSPOSED>;

// `left` takes wgmma's 64-row side. With a LAG of 1 the tensor cores never drain between steps; with 0 each slot is
// refilled a step sooner. `each_step(step)` runs under that step's products, and `last()` under the last one's.
template <int LAG, class Left, class Right, class EachStep, class Last>
INLINE void multiply(Accumulators& sums, Stages& ring, const Block& block, Left left, Right right, EachStep each_step, Last last) {
  const auto release = [&](Barrier empty) { empty.signal_peers(block.first_sharer(), block.sharers, 1); };
  Barrier behind = ring.empty();
  ROLLED for (int step = 0; step < block.steps; step++, ring.next()) {
    ring.wait_until_full();
    mma_begin();
    UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int k = 0; k < SLAB / MMA_DEPTH; k++) {
      UNROLL for (int b = 0; b < MMA_BLOCKS; b++)
        mma(sums[b], left.descriptor(ring, block.first_step + step, slab, k, b),
            right.descriptor(ring, block.first_step + step, slab, k, 0), step || slab || k);
    }
    mma_commit();
    mma_wait<LAG>();
    if (step >= LAG) release(LAG ? behind : ring.empty());
    behind = ring.empty();
    each_step(step);
  }
  last();
  mma_wait<0>();
  UNROLL for (int b = 0; b < MMA_BLOCKS; b++) pin(sums[b]);
  if (LAG) release(behind);
}

// Each warp's values go to one of the blocks, which adds them in the order of K, so the bits never vary. Returns
// whether this warp now holds the total. A split block computes a single tile, so its ring is free to receive them.
INLINE bool sum_splits(Accumulators& sums, const Block& block) {
  constexpr int QUADS = BLOCK_VALUES / 4, QUAD_BYTES = LANES * sizeof(float4), WARP_BYTES = MMA_BLOCKS * QUADS * QUAD_BYTES;
  const int splits = block.splits;
  if (Math::TEAMS > 1 || splits == 1) return true;
  const int warp = Math::warp(), owner = warp % block.schedule.splits;
  const u32 shares = Stages::OFFSET + (warp - owner) * WARP_BYTES + lane_index() * sizeof(float4);
  const auto each_quad = [&](int split, auto use) {
    UNROLL for (int b = 0; b < MMA_BLOCKS; b++) UNROLL for (int q = 0; q < QUADS; q++)
      use(&sums[b][4 * q], shares + split * WARP_BYTES + (b * QUADS + q) * QUAD_BYTES);
  };

  RingsFree::at(0).signal_peers(block.place, splits, block.sharers);
  RingsFree::at(0).wait(0);
  const Barrier landed = SharesLanded::at(warp);
  if (owner != block.split) {
    const u32 peer = peer_address(shared_address(0), owner * block.sharers + block.place);
    const u32 barrier = peer + (landed.address - shared_address(0));
    each_quad(block.split, [&](float* v, u32 at) { send(peer + at, barrier, {v[0], v[1], v[2], v[3]}); });
    return false;
  }
  if (lane_index() == 0) landed.expect((splits - 1) * WARP_BYTES);
  each_quad(block.split, [&](float* v, u32 at) {
    shared_at<float4>(at) = {v[0], v[1], v[2], v[3]};
    v[0] = v[1] = v[2] = v[3] = 0;
  });
  landed.wait_for_peer_data(0);
  ROLLED for (int split = 0; split < splits; split++) each_quad(split, [&](float* v, u32 at) {
    const float4 share = shared_at<float4>(at);
    v[0] += share.x, v[1] += share.y, v[2] += share.z, v[3] += share.w;
  });
  return true;
}

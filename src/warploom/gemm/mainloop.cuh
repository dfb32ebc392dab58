// The one loop over K, and the sum of a tile's shares of K across its cluster.
#pragma once
#include "gemm/loader.cuh"

// A warpgroup's accumulators: MMA_BLOCKS products of 64 x MMA_COLUMNS.
constexpr int BLOCK_VALUES = MMA_COLUMNS / PATCH_COLUMNS * PATCH_VALUES;
using Accumulators = float[MMA_BLOCKS][BLOCK_VALUES];

struct XSide {
  static constexpr u32 START = Stages::X, SLAB_BYTES = X_SLAB_BYTES;
  using Operand = MmaOperand<false>;
};
struct WeightSide {
  static constexpr u32 START = Stages::WEIGHT, SLAB_BYTES = WEIGHT_SLAB_BYTES;
  using Operand = MmaOperand<TRANSPOSED>;
};

// `Left` takes wgmma's 64-row side, from row `first_row` of its tile. With a LAG of 1 the tensor cores never drain
// between steps; with 0 each slot is refilled a step sooner. `on_issued` runs once the last product is under way.
template <class Left, class Right, int LAG, class OnIssued>
INLINE void multiply(Accumulators& sums, Stages& ring, const Block& block, int first_row, OnIssued on_issued) {
  const auto release = [&](Barrier empty) { empty.signal_peers(block.first_sharer(), block.sharers, 1); };
  Barrier behind = ring.empty();
  ROLLED for (int step = 0; step < block.steps; step++, ring.next()) {
    const typename Left::Operand left(ring.offset() + Left::START + first_row * LINE_BYTES);
    const typename Right::Operand right(ring.offset() + Right::START);
    ring.wait_until_full();
    mma_begin();
    UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int k = 0; k < SLAB / MMA_DEPTH; k++) {
      UNROLL for (int b = 0; b < MMA_BLOCKS; b++)
        mma(sums[b], left.descriptor(slab * Left::SLAB_BYTES + b * SQUARE_BYTES, k),
            right.descriptor(slab * Right::SLAB_BYTES, k), step || slab || k);
    }
    mma_commit();
    mma_wait<LAG>();
    if (step >= LAG) release(LAG ? behind : ring.empty());
    behind = ring.empty();
  }
  on_issued();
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

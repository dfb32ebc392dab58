// The one loop over K.
#pragma once
#include "gemm/loader.cuh"

// A warpgroup's accumulators: MMA_BLOCKS products of 64 x MMA_COLUMNS.
constexpr int BLOCK_VALUES = MMA_COLUMNS / PATCH_COLUMNS * PATCH_VALUES;
using Accumulators = float[MMA_BLOCKS][BLOCK_VALUES];

using RingReader = Reader<Math, Weight>;

// An operand that comes through the ring in buffer B, from row `first_row` of its tile.
template <class B, u32 SLAB_BYTES, bool IS_TRANSPOSED> struct RingOperand {
  int first_row = 0;

  INLINE u64 descriptor(const RingReader::Slot& slot, int step, int slab, int k, int block) const {
    const u64 first_slot = slab_descriptor(B::OFFSET + first_row * LINE_BYTES);  // the same at every step
    return advance(advance(first_slot, slot.offset<B>() - B::OFFSET),
                   slab * SLAB_BYTES + k * MMA_DEPTH_BYTES<IS_TRANSPOSED> + block * SQUARE_BYTES);
  }
};
using RingX = RingOperand<X, X_SLAB_BYTES, false>;
using RingWeight = RingOperand<Weight, WEIGHT_SLAB_BYTES, TRANSPOSED>;

// `left` takes wgmma's 64-row side. With one group IN_FLIGHT the tensor cores never drain between steps; with none,
// each slot is refilled a step sooner. `each_step(step)` runs under that step's products, and `last()` under the last.
template <class Left, class Right, class EachStep, class Last>
INLINE void multiply(Accumulators& sums, RingReader& ring, const Block& block, Left left, Right&& right,
                     EachStep each_step, Last last) {
  RingReader::Slot behind;
  ROLLED for (int step = 0; step < block.steps; step++) {
    const RingReader::Slot slot = ring.wait();
    if constexpr (requires { right.receive(slot); }) right.receive(slot);
    mma_begin();
    UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int k = 0; k < SLAB / MMA_DEPTH; k++) {
      UNROLL for (int b = 0; b < MMA_BLOCKS; b++)
        mma(sums[b], left.descriptor(slot, block.first_step + step, slab, k, b),
            right.descriptor(slot, block.first_step + step, slab, k, 0), step || slab || k);
    }
    mma_commit();
    mma_wait<IN_FLIGHT>();
    if (step >= IN_FLIGHT) ring.release_after_mma(IN_FLIGHT ? behind : slot);
    behind = slot;
    each_step(step);
  }
  last();
  mma_wait<0>();
  UNROLL for (int b = 0; b < MMA_BLOCKS; b++) pin(sums[b]);
  if (IN_FLIGHT) ring.release_after_mma(behind);
}

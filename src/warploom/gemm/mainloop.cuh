// The one loop over K.
#pragma once
#include "gemm/scales.cuh"

// One step's products. `left` takes wgmma's 64-row side.
template <class Left, class Right> struct Step {
  const Full& slot;
  Left& left;
  const Right& right;
  int index;  // in K
  bool accumulate;

  template <class Sums> INLINE void product(Sums& sums, int slab, int k, int b, bool add) const {
    mma(sums, left.descriptor(slot, index, slab, k, b), right.descriptor(slot, index, slab, k, 0), add);
  }

  template <class Sums> INLINE void issue(Sums& sums) const {
    if constexpr (WIDENED || TWO_FOUR) {
      UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int b = 0; b < MMA_BLOCKS; b++)
        left.issue(sums[b], slot, slab, b, [&](int k) { return right.descriptor(slot, index, slab, k, 0); },
                   accumulate || slab);
    } else if constexpr (DIRECT_X) {
      const auto weight = [&](int slab, int k) { return right.descriptor(slot, index, slab, k, 0); };
      left.issue(sums[0], index, weight, accumulate);
    } else {
      mma_begin();
      UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int k = 0; k < LINE_MMAS; k++)
        UNROLL for (int b = 0; b < MMA_BLOCKS; b++) product(sums[b], slab, k, b, accumulate || slab || k);
      mma_commit();
    }
  }

  // The tensor cores keep FP8's sums to fewer bits than fp32 has, so each slab's are added up outside them. `read()`
  // runs once the slot has been read.
  template <class Partial, class Factors, class Read>
  INLINE void promote(Accumulators& sums, Partial& partial, const Factors& scales, Read read) const {
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      float factors[PARTS];
      UNROLL for (int part = 0; part < PARTS; part++) factors[part] = scales.of_slab(part, index * SLABS + slab);
      UNROLL for (int b = 0; b < MMA_BLOCKS; b++) {
        pin(partial);
        mma_begin();
        UNROLL for (int k = 0; k < LINE_MMAS; k++) product(partial, slab, k, b, k);
        mma_commit();
        mma_wait<0>();
        pin(partial);
        if (slab == SLABS - 1 && b == MMA_BLOCKS - 1) read();
        UNROLL for (int i = 0; i < BLOCK_VALUES; i++) sums[b][i] += factors[Spot::of(b, i).part] * partial[i];
      }
    }
  }
};

// With one group IN_FLIGHT the tensor cores never drain between steps; with none, each slot is refilled a step sooner.
// `each_step(step)` runs under that step's products, and `last()` under the last.
template <class Sums, class Factors, class Left, class Right, class EachStep, class Last>
INLINE void run_steps(Sums& sums, RingReader& ring, const Tile& tile, const Factors& scales, Left& left, Right& right,
                      EachStep each_step, Last last) {
  Full behind;
  [[maybe_unused]] Partial partial[BLOCK_VALUES] = {};
  ROLLED for (int step = 0; step < tile.steps; step++) {
    const Full slot = ring.wait();
    if (GATHER_X) fence_async_proxy();
    if constexpr (requires { right.receive(slot); }) right.receive(slot);
    const Step<Left, Right> products{slot, left, right, tile.first_step + step, step != 0};
    if constexpr (PROMOTED) {
      products.promote(sums, partial, scales, [&] { ring.release_after_mma(slot); });
    } else {
      products.issue(sums);
      mma_wait<IN_FLIGHT>();
      if (WIDENED || TWO_FOUR) ring.release(slot);
      else if (step >= IN_FLIGHT) ring.release_after_mma(IN_FLIGHT ? behind : slot);
      behind = slot;
    }
    each_step(step);
  }
  last();
  mma_wait<0>();
  UNROLL for (int b = 0; b < MMA_BLOCKS; b++) pin(sums[b]);
  if (IN_FLIGHT && (!BLOCK_SPARSE || tile.steps)) ring.release_after_mma(behind);
}

// Leaves the tile's sums over the block's share of K, scales and all. `corner` is that of the warp's results.
template <class Left, class Right, class EachStep, class Last>
INLINE void multiply(Accumulators& sums, RingReader& ring, const Arguments& a, const Tile& tile, Corner corner,
                     Left&& left, Right&& right, EachStep each_step, Last last) {
  const Scales<Arguments> scales(a, tile, corner);
  scales.prefetch();
  const auto sum_in = [&](auto& raw) {
    run_steps(raw, ring, tile, scales, left, right, each_step, last);
    if (WEIGHT_SCALES || X_SCALES || SAME<Partial, int>) scales.apply(sums, raw);
  };
  if (PROMOTED) UNROLL for (auto& block : sums) UNROLL for (float& sum : block) sum = 0;
  if constexpr (PROMOTED || SAME<Partial, float>) {
    sum_in(sums);
  } else {
    Partial integers[MMA_BLOCKS][BLOCK_VALUES] = {};
    sum_in(integers);
  }
}

// Mma: the tensor cores keep FP8's sums to fewer bits than fp32 has, so each K block's are added up outside them.
#pragma once
#include "gemm/policies/wgmma.cuh"

template <class C, class T, class Accumulator, bool SWAPPED, int BLOCK_COUNT>
struct PromotedWgmma : Wgmma<C, T, Accumulator, SWAPPED, BLOCK_COUNT, 0> {
  using Base = PromotedWgmma::Wgmma;
  using Tile = C::Tile;
  static constexpr bool PROMOTED = true;
  Accumulator partial[Base::VALUES] = {};

  static INLINE void accumulate(Base::Accumulators& acc, auto loop) {
    UNROLL for (auto& block : acc) UNROLL for (float& sum : block) sum = 0;
    loop(acc);
  }
  INLINE void iterate(auto& acc, StageReader& stages, const Iteration& now, auto& left, auto& right, auto& scales) {
    UNROLL for (int k_block = 0; k_block < Tile::K_BLOCKS; k_block++) {
      float factors[Tile::PARTS];
      UNROLL for (int part = 0; part < Tile::PARTS; part++)
        factors[part] = scales.of_k_block(part, now.k_tile * Tile::K_BLOCKS + k_block);
      UNROLL for (int b = 0; b < Base::BLOCKS; b++) {
        pin(partial);
        mma_begin();
        UNROLL for (int k = 0; k < K_BLOCK_MMAS; k++)
          wgmma(partial, left.descriptor(now, k_block, k, b), right.descriptor(now, k_block, k), k > 0);
        mma_commit();
        mma_wait<0>();
        pin(partial);
        if (k_block == Tile::K_BLOCKS - 1 && b == Base::BLOCKS - 1) stages.release_after_mma(now.stage);
        UNROLL for (int i = 0; i < Base::VALUES; i++) acc[b][i] += factors[Base::coord_of(b, i).part] * partial[i];
      }
    }
  }
};

// B: FP8 with a scale for each square, which is as deep as a K block and is applied as its sums are promoted.
#pragma once
#include "gemm/policies/scaled_b.cuh"

template <class C> struct BlockScaledB : DenseB<C> {
  using DenseB<C>::DenseB;

  struct Scales : WeightScales {
    INLINE const float* row(int part) const {
      return first<C>(part) + min(tile.column, last_column()) / C::Tile::K_BLOCK * a.scale_pitch;
    }
    INLINE void prefetch() const {
      const int at = lane_index() * SECTOR_FLOATS;
      UNROLL for (int part = 0; part < C::Tile::PARTS; part++) prefetch_sector(row(part) + min(at, a.scale_pitch - 1));
    }
    INLINE float of_k_block(int part, int k_block) const { return row(part)[min(k_block, a.scale_pitch - 1)]; }
  };
};

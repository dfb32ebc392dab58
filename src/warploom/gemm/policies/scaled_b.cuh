// B: eight bits that the tensor cores take as they are, with a scale for each row that is applied to the sums.
#pragma once
#include "gemm/policies/dense_b.cuh"

// What lies past the result's edge is never stored, so any scale serves for it.
struct WeightScales : NoScales {
  INLINE int last_column() const { return a.segments[tile.segment].width - 1; }
  template <class C> INLINE const float* first(int part) const {
    return C::Schedule::of_expert(a.segments[tile.segment].scales[part], tile, a.expert_scales);
  }
};

// In PAIRS, a thread reads the scales of two neighbouring results at once.
template <class C, bool PAIRS = false> struct RowScales : WeightScales {
  INLINE void prefetch() const {
    const int column = tile.column + lane_index() * SECTOR_FLOATS % C::Tile::N;
    UNROLL for (int part = 0; part < C::Tile::PARTS; part++)
      prefetch_sector(first<C>(part) + min(column, last_column()));
  }
  INLINE float apply(float sum, int block, int i) const {
    const AccumulatorCoord coord = C::Mma::coord_of(block, PAIRS ? i & ~1 : i);
    if constexpr (!PAIRS) return sum * first<C>(coord.part)[min(origin.column + coord.column, last_column())];
    const int column = min(origin.column + coord.column, last_column() - 1);
    const float2 pair = *reinterpret_cast<const float2*>(first<C>(coord.part) + column);
    return sum * (i % 2 ? pair.y : pair.x);
  }
};

template <class C, bool PAIRS> struct ScaledB : DenseB<C> {
  using DenseB<C>::DenseB;
  using Scales = RowScales<C, PAIRS>;
};

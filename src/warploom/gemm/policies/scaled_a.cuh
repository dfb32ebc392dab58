// A: in eight bits, with a scale for each row.
#pragma once
#include "gemm/policies/dense_a.cuh"

template <class C> struct ScaledA : DenseA<C> {
  using DenseA<C>::DenseA;
  static constexpr bool SCALED = true;

  static INLINE void prefetch_scales(const auto& a, const WorkTile& tile) {
    prefetch_sector(a.x_scales + min(tile.row + lane_index() * SECTOR_FLOATS % C::Tile::M, a.rows - 1));
  }
  static INLINE float scale(const auto& a, float sum, int row) { return sum * a.x_scales[min(row, a.rows - 1)]; }
};

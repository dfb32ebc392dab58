// A: a stack of matrices, one for each group of the Batched schedule, by TMA.
#pragma once
#include "gemm/policies/dense_a.cuh"

template <class C> struct BatchedA : DenseA<C> {
  using DenseA<C>::DenseA;
  using Tile = C::Tile;

  static INLINE void load(const auto& load, const EmptyStage& stage, int k_tile, Route) {
    const int group = load.tile.expert, row = load.tile.row - group * (load.a.rows / load.a.batches);
    UNROLL for (int k_block = 0; k_block < Tile::K_BLOCKS; k_block++) {
      const Box3 box{load.a.x_maps[0], k_tile * Tile::K + k_block * Tile::K_BLOCK, row, group};
      stage.load<ATile>(box, k_block * Tile::M * LINE_BYTES);
    }
  }
};

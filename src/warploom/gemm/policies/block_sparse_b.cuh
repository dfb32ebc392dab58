// B: only the tiles that are not empty, padded and stored one below another. The BlockSparse schedule says which.
#pragma once
#include "gemm/policies/dense_b.cuh"

template <class C> struct BlockSparseB : DenseB<C> {
  using DenseB<C>::DenseB;
  static constexpr bool WHOLE_BOXES = true;

  static INLINE int omitted_rows(int) { return 0; }
  static INLINE void each_box(const auto& load, int i, auto use) {
    const TensorMap& map = load.a.weight_maps[load.tile.segment][0][0];
    use(Box{map, 0, (load.tile.first_k_tile + i) * C::Tile::N + load.b_row}, load.b_row * LINE_BYTES);
  }
};

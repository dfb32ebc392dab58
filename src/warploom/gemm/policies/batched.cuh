// Schedule: a grouped GEMM whose groups are equally long, such as the heads of a batch of tokens, and so need no table.
#pragma once
#include "gemm/policies/persistent.cuh"

template <class C> struct Batched : Persistent<C> {
  static constexpr bool GROUPED = true;

  static INLINE WorkTile locate(const Arguments& a, const Block& block, int unit) {
    const auto place = Batched::rasterise(block, unit);
    const int rows = a.rows / a.batches;
    WorkTile tile = Batched::tile_at(a, block, place);
    tile.expert = place.tile_row % a.batches;
    tile.row = tile.expert * rows + place.tile_row / a.batches * C::Tile::M, tile.end = (tile.expert + 1) * rows;
    return tile;
  }
  static INLINE Box3 b_box(const TensorMap& map, const WorkTile& tile, int column, int row) {
    return {map, column, row, tile.expert};
  }
  static void of_expert() = delete;  // so B must be dense, and come by TMA
};

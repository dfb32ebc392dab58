// Schedule: runs of A's rows, each by its own expert's B. Only the device knows which rows each expert has, so an
// earlier kernel lists the tiles in `row_tiles`, int32 [1 + most_row_tiles, 4]: first (number of tiles, 0, 0, 0), and
// then for each (expert, first row, one past the last row, its place in a band: see raster.cuh).
#pragma once
#include "gemm/policies/persistent.cuh"
#include "gemm/raster.cuh"

template <class C> struct Grouped : Persistent<C> {
  static constexpr bool GROUPED = true;

  // Which weights a block reads is in the table, so `constant_weight` covers that too.
  static INLINE bool starts_early(const Arguments& a, const Block& block) {
    return a.constant_weight && block.first_unit < units(a);
  }

  // To the Grid, each row of tiles is a band, and `units` counts those of one row.
  static INLINE int units(const Arguments& a) { return entry(a.row_tiles, 0).x * a.grid.units; }
  static INLINE WorkTile locate(const Arguments& a, const Block& block, int unit) {
    const Grid& grid = block.grid;
    const int row = unit / grid.band_units, band = entry(a.row_tiles, 1 + row).w;
    const int first_row = row - place_in_band(band), inside = unit - first_row * grid.units;
    const int height = band_height(band), across = inside / height;
    // Each column starts one tile further down, or some blocks would get every expert's short last tile.
    const int tile_row = (first_row + (inside + across) % height) * grid.cluster_rows.value + block.row_rank;
    WorkTile tile = Grouped::tile_at(a, block, {row, tile_row, across});
    const int4 rows = entry(a.row_tiles, 1 + tile_row);
    tile.expert = rows.x, tile.row = rows.y, tile.end = rows.z;
    return tile;
  }
  static INLINE Box3 b_box(const TensorMap& map, const WorkTile& tile, int column, int row) {
    return {map, column, row, tile.expert};
  }
  static INLINE auto of_expert(auto* first, const WorkTile& tile, i64 stride) { return first + tile.expert * stride; }
};

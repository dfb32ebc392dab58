// Schedule: static and persistent, with each cluster striding over the units of tiles. The others derive from this.
#pragma once
#include "gemm/common.cuh"

INLINE int4 entry(const int* table, int index) { return reinterpret_cast<const int4*>(table)[index]; }

template <class C> struct Persistent {
  static constexpr bool GROUPED = false, EMPTY_TILES = false;

  // Whether the block's first tile can be located before the previous kernel has ended.
  static INLINE bool starts_early(const Arguments&, const Block&) { return true; }

  struct Place { int band, tile_row, across; };

  // The rasterisation: units run down a band of rows before they move right, so that the tiles in flight share much of
  // A and B.
  static INLINE Place rasterise(const Block& block, int unit) {
    const Grid& grid = block.grid;
    const int band = unit / grid.band_units;
    const Divisor& divisor = grid.heights[band == grid.whole_bands];
    const int first_row = band * grid.heights[0].value, inside = unit % grid.band_units;
    const int height = divisor.value, across = inside / divisor;
    return {band, (first_row + inside - across * height) * grid.cluster_rows.value + block.row_rank, across};
  }
  // A unit may overhang the result: such tiles load zeros and store nothing.
  static INLINE WorkTile tile_at(const Arguments& a, const Block& block, Place place) {
    const int tile_column = place.across * block.grid.cluster_columns.value + block.column_rank;
    int segment = 0;
    UNROLL for (int s = 1; s < sizeof(a.segments) / sizeof(Segment); s++)
      segment += tile_column >= a.segments[s].first_tile;
    const int column = tile_column - a.segments[segment].first_tile;
    return {place.tile_row * C::Tile::M, segment, column * C::Tile::N, block.first_k_tile, block.k_tiles, a.rows, 0};
  }

  static INLINE int units(const Arguments& a) { return a.grid.units; }
  static INLINE WorkTile locate(const Arguments& a, const Block& block, int unit) {
    return tile_at(a, block, rasterise(block, unit));
  }
  // Which of A's K tiles the tile's iteration i multiplies.
  static INLINE int k_tile(const Arguments&, const WorkTile& tile, int i) { return tile.first_k_tile + i; }
  static INLINE Box b_box(const TensorMap& map, const WorkTile&, int column, int row) { return {map, column, row}; }
  static INLINE auto of_expert(auto* first, const WorkTile&, const auto& stride) { return first; }

  static INLINE void join(Pipe&, const Block&) {}
  // Split-K's reduction. Returns whether this warp holds the tile's totals.
  static INLINE bool reduce(auto& acc, const Block&, const Pipe&, auto finish_reading) { return true; }
};

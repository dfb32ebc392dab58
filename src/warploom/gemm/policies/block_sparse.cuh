// Schedule: a tile's iterations are the stored tiles of a block-sparse B, so empty ones take no load and no barrier.
#pragma once
#include "gemm/policies/persistent.cuh"

template <class C> struct BlockSparse : Persistent<C> {
  static constexpr bool EMPTY_TILES = true;

  static INLINE bool starts_early(const Arguments&, const Block&) { return false; }

  // B's columns come longest first. Every other band, counted from the last, takes them backwards, so that lengths
  // change smoothly from unit to unit; and every other round is dealt backwards, which evens them out.
  static INLINE WorkTile locate(const Arguments& a, const Block& block, int unit) {
    const Grid& grid = block.grid;
    const int round = unit / block.unit_stride, mirrored = unit + block.unit_stride - 1 - 2 * block.first_unit;
    const bool backwards = round % 2 && (round + 1) * block.unit_stride <= grid.units;
    auto place = BlockSparse::rasterise(block, backwards ? mirrored : unit);
    if (((grid.units - 1) / grid.band_units - place.band) % 2)
      place.across = grid.band_units.value / grid.heights[0] - 1 - place.across;
    WorkTile tile = BlockSparse::tile_at(a, block, place);
    const int4 run = entry(a.segments[tile.segment].runs, tile.column / C::Tile::N);
    const int skipped = run.z * block.split / grid.splits;
    tile.column = run.x, tile.first_k_tile = run.y + skipped;
    tile.k_tiles = run.z * (block.split + 1) / grid.splits - skipped;
    return tile;
  }
  static INLINE int k_tile(const Arguments& a, const WorkTile& tile, int i) {
    return a.segments[tile.segment].depths[tile.first_k_tile + i];
  }
};

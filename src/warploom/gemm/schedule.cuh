// Which tiles a block computes, and over which part of K.
//
// A cluster is cluster_rows x cluster_columns neighbouring tiles (a unit), times `splits` shares of K. Blocks in a
// column of the unit share their weight tile by multicast, and blocks in a row their x tile.
#pragma once
#include "include/threads.cuh"

// Exact below 2^31. The division instruction would take hundreds of cycles between one tile and the next.
INLINE int operator/(u32 n, const Divisor& d) { return u64{n} * static_cast<u32>(d.multiplier) >> d.shift; }
INLINE int operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }

struct Tile {
  int row, segment;
  int column;  // within the segment
};

struct Block {
  const Schedule& schedule;
  int splits, sharers;  // sharers are the cluster's blocks with the same share of K
  int split, place, row_rank, column_rank;
  int first_unit, unit_stride, units;
  int first_step, steps;

  INLINE explicit Block(const Schedule& s)
      : schedule(s), splits(s.splits.value), sharers(s.sharers.value),
        split(blockIdx.x / s.sharers % s.splits), place(blockIdx.x % s.sharers),
        row_rank(place % s.cluster_rows), column_rank(place / s.cluster_rows),
        first_unit(blockIdx.x / s.sharers / s.splits), unit_stride(gridDim.x / s.sharers / s.splits), units(s.units),
        first_step(s.steps * split / s.splits), steps(s.steps * (split + 1) / s.splits - first_step) {}

  INLINE int first_sharer() const { return split * sharers; }
  INLINE u16 weight_receivers() const { return schedule.column_pattern << (first_sharer() + place - row_rank); }
  INLINE u16 x_receivers() const { return schedule.row_pattern << (first_sharer() + row_rank); }

  // Units run down a band of rows before they move right, so that the tiles in flight share much of x and the weight.
  // A unit may overhang the result: such tiles load zeros and store nothing.
  INLINE Tile locate(const Arguments& a, int unit) const {
    const int band = unit / schedule.band_units, inside = unit % schedule.band_units;
    const Divisor& height = schedule.heights[band == schedule.whole_bands];
    const int tile_row = (band * schedule.heights[0].value + inside % height) * schedule.cluster_rows.value + row_rank;
    const int tile_column = inside / height * schedule.cluster_columns.value + column_rank;
    int segment = 0;
    UNROLL for (int s = 1; s < SEGMENTS; s++) segment += tile_column >= a.segments[s].first_tile;
    return {tile_row * TILE_ROWS, segment, (tile_column - a.segments[segment].first_tile) * TILE_COLUMNS};
  }
};

// Every thread's first action. A kernel has only the peers that its pipeline declares.
template <class P = Pipe> INLINE Pipe start_block(const Block& block) {
  P pipe;
  if constexpr (requires { pipe.sharers; }) pipe.sharers = {block.first_sharer(), block.sharers, 1};
  if constexpr (requires { pipe.splits; }) pipe.splits = {block.place, block.splits, block.sharers};
  return start_pipeline(pipe);
}

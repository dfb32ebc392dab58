// Which tiles a block computes, and over which part of K.
//
// A cluster is cluster_rows x cluster_columns neighbouring tiles (a unit), times `splits` shares of K. Blocks in a
// column of the unit share their weight tile by multicast, and blocks in a row their x tile.
#pragma once
#include "gemm/raster.cuh"
#include "include/threads.cuh"

// Exact below 2^31. The division instruction would take hundreds of cycles between one tile and the next.
INLINE int operator/(u32 n, const Divisor& d) { return u64{n} * static_cast<u32>(d.multiplier) >> d.shift; }
INLINE int operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }

struct Tile {
  int row, segment;
  int column;             // within the segment
  int first_step, steps;  // the block's share of K or, of a block-sparse weight, of its stored tiles
  int end;                // of the rows that may be stored
  int expert;
};

// A tile's work is then in a table on the device, which may be read only once the previous kernel has ended.
constexpr bool LISTED = GROUPED || BLOCK_SPARSE;
INLINE int4 entry(const int* table, int index) { return reinterpret_cast<const int4*>(table)[index]; }

struct Block {
  const Schedule& schedule;
  int splits, sharers;  // sharers are the cluster's blocks with the same share of K
  int split, place, row_rank, column_rank;
  int first_unit, unit_stride;
  int first_step, steps;

  INLINE explicit Block(const Schedule& s)
      : schedule(s), splits(s.splits.value), sharers(s.sharers.value),
        split(blockIdx.x / s.sharers % s.splits), place(blockIdx.x % s.sharers),
        row_rank(place % s.cluster_rows), column_rank(place / s.cluster_rows),
        first_unit(blockIdx.x / s.sharers / s.splits), unit_stride(gridDim.x / s.sharers / s.splits),
        first_step(s.steps * split / s.splits), steps(s.steps * (split + 1) / s.splits - first_step) {}

  INLINE int first_sharer() const { return split * sharers; }
  INLINE u16 weight_receivers() const { return schedule.column_pattern << (first_sharer() + place - row_rank); }
  INLINE u16 x_receivers() const { return schedule.row_pattern << (first_sharer() + row_rank); }

  template <class A> INLINE int units(const A& a) const {
    if constexpr (GROUPED) return entry(a.row_tiles, 0).x * schedule.units;  // which counts those of one row
    else return schedule.units;
  }

  // A block-sparse weight's columns come longest first. Every other band, counted from the last, takes them backwards,
  // so that lengths change smoothly from unit to unit; and every other round is dealt backwards, which evens them out.
  INLINE int dealt(int unit) const {
    const int round = unit / unit_stride, mirrored = unit + unit_stride - 1 - 2 * first_unit;
    return round % 2 && (round + 1) * unit_stride <= schedule.units ? mirrored : unit;
  }

  // Units run down a band of rows before they move right, so that the tiles in flight share much of x and the weight.
  // A unit may overhang the result: such tiles load zeros and store nothing.
  template <class A> INLINE Tile locate(const A& a, int unit) const {
    if (BLOCK_SPARSE) unit = dealt(unit);
    const int band = unit / schedule.band_units;
    int first_row, inside, across, height;
    if constexpr (GROUPED) {  // to the schedule, each row is a band
      const int packed = entry(a.row_tiles, 1 + band).w;
      first_row = band - place_in_band(packed), inside = unit - first_row * schedule.units;
      height = band_height(packed), across = inside / height;
      // Each column starts one tile further down, or some blocks would get every expert's short last tile.
      inside = across * height + (inside + across) % height;
    } else {
      const Divisor& divisor = schedule.heights[band == schedule.whole_bands];
      first_row = band * schedule.heights[0].value, inside = unit % schedule.band_units;
      height = divisor.value, across = inside / divisor;
    }
    const int tile_row = (first_row + inside - across * height) * schedule.cluster_rows.value + row_rank;
    if (BLOCK_SPARSE && ((schedule.units - 1) / schedule.band_units - band) % 2)
      across = schedule.band_units.value / schedule.heights[0] - 1 - across;
    const int tile_column = across * schedule.cluster_columns.value + column_rank;
    int segment = 0;
    UNROLL for (int s = 1; s < SEGMENTS; s++) segment += tile_column >= a.segments[s].first_tile;
    const int column = tile_column - a.segments[segment].first_tile;
    Tile tile{tile_row * TILE_ROWS, segment, column * TILE_COLUMNS, first_step, steps, a.rows, 0};
    if constexpr (GROUPED) {
      const int4 rows = entry(a.row_tiles, 1 + tile_row);
      tile.expert = rows.x, tile.row = rows.y, tile.end = rows.z;
    } else if constexpr (BLOCK_SPARSE) {
      const int4 run = entry(a.segments[segment].runs, column);
      const int skipped = run.z * split / schedule.splits;
      tile.column = run.x, tile.first_step = run.y + skipped;
      tile.steps = run.z * (split + 1) / schedule.splits - skipped;
    }
    return tile;
  }
};

// Every thread's first action. A kernel has only the peers that its pipeline declares.
template <class P = Pipe> INLINE Pipe start_block(const Block& block) {
  P pipe;
  if constexpr (requires { pipe.sharers; }) pipe.sharers = {block.first_sharer(), block.sharers, 1};
  if constexpr (requires { pipe.splits; }) pipe.splits = {block.place, block.splits, block.sharers};
  return start_pipeline(pipe);
}

// Epilogue: from registers to the result, for swapped operands. A thread's accumulators are then the transpose of its
// results, and a pair is two neighbouring rows of one column.
#pragma once
#include "gemm/epilogue.cuh"

template <class C, class Output, bool READ_AHEAD> struct DirectStore {
  using Mma = C::Mma;
  using Prefetch = EpiloguePrefetch<C>;
  static constexpr int PAIRS = Mma::VALUES / 2, PAIRS_AT_ONCE = C::Tile::SMALL_M ? PAIRS : 4;
  using Inputs = EpilogueInputs<C, 1>[Mma::PART_BLOCKS][PAIRS_AT_ONCE];

  INLINE explicit DirectStore(const Pipe&) {}

  static INLINE void each_pair(Coord origin, int first, auto use) {
    UNROLL for (int b = 0; b < Mma::PART_BLOCKS; b++) UNROLL for (int pair = 0; pair < PAIRS_AT_ONCE; pair++) {
      const AccumulatorCoord coord = Mma::coord_of(b, 2 * (first + pair));
      use(b, pair, origin.row + coord.row, origin.column + coord.column);
    }
  }
  static INLINE void read(const Arguments& a, const Segment& segment, Coord origin, int first, Inputs& inputs) {
    each_pair(origin, first, [&](int b, int pair, int row, int column) {
      inputs[b][pair].read(a, segment, {row, row + 1}, column);
    });
  }

  static INLINE void prepare(const Arguments& a, const WorkTile& tile, Coord origin, Inputs& inputs) {
    if (READ_AHEAD) return read(a, a.segments[tile.segment], origin, 0, inputs);
    const int places = min(tile.end - origin.row, C::Tile::M) * Prefetch::SPANS;
    ROLLED for (int place = threadIdx.x; place < places; place += Consumer::WARPS * LANES)
      Prefetch::span(a, tile, origin.row + place / Prefetch::SPANS, place % Prefetch::SPANS);
    Prefetch::biases(a, tile);
  }
  static INLINE void prefetch(const Arguments&, const WorkTile&, Coord, int iteration) {}
  static INLINE void read_ahead(const Arguments&, const WorkTile&, Coord, Inputs&) {}
  static INLINE void wait() {}
  static INLINE void finish() {}

  static INLINE void store(const Arguments& a, const auto& acc, const WorkTile& tile, Coord origin, Inputs& inputs) {
    const Segment& segment = a.segments[tile.segment];
    UNROLL for (int first = 0; first < PAIRS; first += PAIRS_AT_ONCE) {
      if (!READ_AHEAD) read(a, segment, origin, first, inputs);
      each_pair(origin, first, [&](int b, int pair, int row, int column) {
        UNROLL for (int i = 0; i < 2; i++) {
          const auto sum = [&](int part) { return acc[part * Mma::PART_BLOCKS + b][2 * (first + pair) + i]; };
          const float result = inputs[b][pair].result(a, i, 0, sum);
          if (row + i < tile.end && column < segment.width)
            *element(a.out, row_start(a.out, row + i), segment.column + column) = narrow<Output>(result);
        }
      });
    }
  }
};

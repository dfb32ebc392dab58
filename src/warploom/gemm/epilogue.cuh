// What every epilogue does between the accumulators and the result: add the biases, then run the generated Program.
#pragma once
#include "gemm/common.cuh"

// All that is read for N neighbouring results in each of two rows.
template <class C, int N> struct EpilogueInputs {
  static constexpr int PARTS = C::Tile::PARTS;
  Loaded<N, BiasView> biases[PARTS];
  Program::Operands<N> operands[2];

  // What lies past the result's edge is never stored, so any value serves for it.
  INLINE void read(const Arguments& a, const WorkTile& tile, const int (&rows)[2], int column) {
    const Segment& segment = a.segments[tile.segment];
    if (column >= segment.width) return;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const BiasView& bias = segment.biases[part];
      const bool given = Segment::ANY_BIAS && (Segment::EVERY_BIAS || bias.data);
      if (given) biases[part] = load<N>(bias, row_start(bias, tile.expert), column, segment.width);
      else biases[part] = {};
    }
    UNROLL for (int row = 0; row < 2; row++)
      operands[row].read(a, min(rows[row], a.rows - 1), segment.column + column, segment.column + segment.width);
  }

  // `sum(part)` is the accumulator of the row's result i.
  INLINE float result(const Arguments& a, int row, int i, auto sum) const {
    float biased[PARTS];
    UNROLL for (int part = 0; part < PARTS; part++)
      biased[part] = Segment::ANY_BIAS ? sum(part) + biases[part][i] : sum(part);
    return operands[row].finish(a, biased, i);
  }
};

// Brings those inputs to L2 during the mainloop, a span of a row at a time.
template <class C> struct EpiloguePrefetch {
  static constexpr int SPAN = 32, SPANS = C::Tile::N / SPAN;

  static INLINE int column(const Arguments& a, const WorkTile& tile, int span) {
    return min(tile.column + span * SPAN, a.segments[tile.segment].width - 1);
  }
  static INLINE void span(const Arguments& a, const WorkTile& tile, int row, int span) {
    Program::prefetch_operands(a, min(row, a.rows - 1), a.segments[tile.segment].column + column(a, tile, span));
  }
  // By one warp.
  static INLINE void biases(const Arguments& a, const WorkTile& tile) {
    UNROLL for (const BiasView& bias : a.segments[tile.segment].biases)
      if (Segment::ANY_BIAS && bias.data && lane_index() < SPANS)
        prefetch(bias, tile.expert, column(a, tile, lane_index()));
  }
};

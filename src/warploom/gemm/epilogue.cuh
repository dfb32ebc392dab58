// What both kernels do between the accumulators and the result: add the biases, then run the generated `finish`.
#pragma once
#include "gemm/schedule.cuh"
#include "include/view.cuh"

// All that is read for N neighbouring results in each of two rows.
template <int N> struct Inputs {
  Loaded<N, BiasView> biases[PARTS];
  Operands<N> operands[2];

  // What lies past the result's edge is never stored, so any value serves for it.
  INLINE void read(const Arguments& a, const Segment& segment, const int (&rows)[2], int column) {
    if (column >= segment.width) return;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const BiasView& bias = segment.biases[part];
      if (ANY_BIAS && (EVERY_BIAS || bias.data)) biases[part] = load<N>(bias, bias.data, column, segment.width);
      else biases[part] = {};
    }
    UNROLL for (int row = 0; row < 2; row++)
      operands[row].read(a, min(rows[row], a.rows - 1), segment.column + column, segment.column + segment.width);
  }

  // `product(part)` is the accumulator of the row's result i.
  template <class Product> INLINE float result(const Arguments& a, int row, int i, Product product) const {
    float products[PARTS];
    UNROLL for (int part = 0; part < PARTS; part++)
      products[part] = ANY_BIAS ? product(part) + biases[part][i] : product(part);
    return operands[row].finish(a, products, i);
  }
};

// Prefetches bring the epilogue's inputs to L2 during the main loop. One brings a span of a row.
constexpr int SPAN = 32, SPANS = TILE_COLUMNS / SPAN;

INLINE int span_column(const Arguments& a, const Tile& tile, int span) {
  return min(tile.column + span * SPAN, a.segments[tile.segment].width - 1);
}

INLINE void prefetch_span(const Arguments& a, const Tile& tile, int row, int span) {
  prefetch_operands(a, min(row, a.rows - 1), a.segments[tile.segment].column + span_column(a, tile, span));
}

// By one warp.
INLINE void prefetch_biases(const Arguments& a, const Tile& tile) {
  UNROLL for (const BiasView& bias : a.segments[tile.segment].biases)
    if (ANY_BIAS && bias.data && lane_index() < SPANS) prefetch(bias, 0, span_column(a, tile, lane_index()));
}

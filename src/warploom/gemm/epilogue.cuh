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
    UNROLL for (int part = 0; part < PARTS; part++) products[part] = ANY_BIAS ? product(part) + biases[part][i] : product(part);
    return operands[row].finish(a, products, i);
  }
};

// By one warp, as it starts a tile: what it will read for ROWS rows is then in L2 when the main loop ends.
template <int ROWS> INLINE void prefetch_inputs(const Arguments& a, const Tile& tile, int first_row) {
  constexpr int SPAN = 32, SPANS = TILE_COLUMNS / SPAN;  // columns that one prefetch brings
  const Segment& segment = a.segments[tile.segment];
  const auto column_of = [&](int span) { return min(tile.column + span * SPAN, segment.width - 1); };
  UNROLL for (int part = 0; part < PARTS; part++)
    if (ANY_BIAS && segment.biases[part].data && lane_index() < SPANS) prefetch(segment.biases[part], 0, column_of(lane_index()));
  ROLLED for (int index = lane_index(); index < ROWS * SPANS; index += LANES)
    prefetch_operands(a, min(first_row + index / SPANS, a.rows - 1), segment.column + column_of(index % SPANS));
}

// Epilogue: from registers to the result, for swapped operands. A thread's accumulators are then the transpose of its
// results, and come in pieces of two rows by WIDTH neighbouring columns.
#pragma once
#include "gemm/epilogue.cuh"

// Predicated, so that a run of them overlaps: the compiler would branch round each, with its address arithmetic.
template <class T> INLINE void store_pair_if(bool wanted, T* to, float low, float high) {
  if constexpr (SAME<T, float>)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }"
                 ::"r"(u32{wanted}), "l"(to), "f"(low), "f"(high));
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }"
                 ::"r"(u32{wanted}), "l"(to), "r"(narrow_pair<T>(low, high)));
}

template <class C, class Output, bool READ_AHEAD> struct DirectStore {
  using Mma = C::Mma;
  using Prefetch = EpiloguePrefetch<C>;
  static constexpr int WIDTH = C::B::DEQUANTISES ? 2 : 1, PIECES = Mma::VALUES / (2 * WIDTH);
  static constexpr int PIECES_AT_ONCE = C::Tile::SMALL_M ? PIECES : 4;
  using Inputs = EpilogueInputs<C, WIDTH>[Mma::PART_BLOCKS][PIECES_AT_ONCE];

  INLINE explicit DirectStore(const Pipe&) {}

  static INLINE void each_piece(Coord origin, int first, auto use) {
    UNROLL for (int b = 0; b < Mma::PART_BLOCKS; b++) UNROLL for (int piece = 0; piece < PIECES_AT_ONCE; piece++) {
      const AccumulatorCoord coord = Mma::coord_of(b, 2 * WIDTH * (first + piece));
      use(b, piece, origin.row + coord.row, origin.column + coord.column);
    }
  }
  static INLINE void read(const Arguments& a, const WorkTile& tile, Coord origin, int first, Inputs& inputs) {
    each_piece(origin, first, [&](int b, int piece, int row, int column) {
      // Past the edge `read` keeps the last inputs live, through the mainloop too, in registers that upcasting needs.
      if (C::B::DEQUANTISES) inputs[b][piece] = {};
      inputs[b][piece].read(a, tile, {row, row + 1}, column);
    });
  }
  static INLINE void write(const Arguments& a, const WorkTile& tile, int row, int column, const auto& results) {
    const Segment& segment = a.segments[tile.segment];
    if constexpr (OutView::VECTORS) {
      Output* const to = row_start(a.out, row) + (segment.column + column);
      store_pair_if(row < tile.end && column < segment.width, to, results[0], results[1]);
    } else {
      UNROLL for (int i = 0; i < WIDTH; i++)
        if (row < tile.end && column + i < segment.width)
          *element(a.out, row_start(a.out, row), segment.column + column + i) = narrow<Output>(results[i]);
    }
  }

  static INLINE void prepare(const Arguments& a, const WorkTile& tile, Coord origin, Inputs& inputs) {
    if (READ_AHEAD) return read(a, tile, origin, 0, inputs);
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
    UNROLL for (int first = 0; first < PIECES; first += PIECES_AT_ONCE) {
      if (!READ_AHEAD) read(a, tile, origin, first, inputs);
      each_piece(origin, first, [&](int b, int piece, int row, int column) {
        UNROLL for (int i = 0; i < 2; i++) {
          float results[WIDTH];
          UNROLL for (int j = 0; j < WIDTH; j++) {
            const int value = 2 * (WIDTH * (first + piece) + j) + i;
            const auto sum = [&](int part) { return acc[part * Mma::PART_BLOCKS + b][value]; };
            results[j] = inputs[b][piece].result(a, i, j, sum);
          }
          write(a, tile, row + i, column, results);
        }
      });
    }
  }
};

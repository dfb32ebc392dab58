// A: the rows under a filter's taps, looked up one by one and copied by cp.async.
#pragma once
#include "gemm/policies/dense_a.cuh"
#include "gemm/policies/gather.cuh"
#include "gemm/im2col.cuh"

// The row of the source under a tap, or a number outside the source's rows if there is none.
INLINE int source_row(const auto& taps, int row, int tap) {
  if constexpr (PRESENT<decltype(taps.table)>) {
    return taps.table[tap * taps.pitch + row];
  } else {
    const Pixel first = Pixel::first(taps, row), offset = Pixel::offset(taps, tap);
    const u32 y = first.y + offset.y, x = first.x + offset.x, height = taps.image[DOWN], width = taps.image[ACROSS];
    return y < height && x < width ? (first.image * height + y) * width + x : ~0u;
  }
}

template <class C, int PIECE_BYTES> struct GatheredA : DenseA<C, PIECE_BYTES> {
  using GatheredA::DenseA::DenseA;
  static constexpr bool BY_TMA = false;

  static INLINE int omitted_rows(int) { return 0; }
  INLINE void receive(const FullStage&) { fence_async_proxy(); }

  // One piece of as many rows as a warp has lanes, from `first_row` of the tile on. Each lane knows one's source.
  static INLINE void copy_piece(const Arguments& a, u32 to, int first_row, int source, int channel) {
    constexpr int PIECE_VECTORS = PIECE_BYTES / VECTOR_BYTES, ROWS_AT_ONCE = LANES / PIECE_VECTORS;
    constexpr int ITEM_BYTES = sizeof(*a.x.data);
    const int vector = lane_index() % PIECE_VECTORS, column = channel + vector * VECTOR_BYTES / ITEM_BYTES;
    const int bytes = min((a.taps.channels - column) * ITEM_BYTES, VECTOR_BYTES);
    UNROLL for (int first = 0; first < LANES; first += ROWS_AT_ONCE) {
      const int lane = first + lane_index() / PIECE_VECTORS;
      const u32 row = __shfl_sync(ALL_LANES, source, lane);
      const bool real = row < a.taps.sources && bytes > 0;
      const auto* from = row_start(a.x, real ? row : 0) + (bytes > 0 ? column : 0);
      const u32 at = swizzle<PIECE_BYTES>((first_row + lane) * PIECE_BYTES + vector * VECTOR_BYTES);
      copy_bytes_async(shared_address(to + at), from, !real ? 0 : a.x.VECTORS ? VECTOR_BYTES : bytes);
    }
  }

  // An SM's loads return in order, so a lookup waits for all the copies before it. Hence they are made well ahead.
  static INLINE void gather(const TileLoad<C>& load, StageWriter& stages) {
    constexpr int M = C::Tile::M, PIECES = GatheredA::PIECES, ROUNDS = M / PRODUCERS;
    constexpr int AHEAD = PIECES * ROUNDS < 4 ? 4 : 2;
    const Arguments& a = load.a;
    const WorkTile& tile = load.tile;
    const int first_row = Producer::warp() * LANES;
    const auto piece_of = [&](int i, int piece) {
      return Piece::of(a.taps, load.k_tile(i) * PIECES + piece, GatheredA::PIECE);
    };
    int sources[AHEAD][PIECES][ROUNDS];
    const auto look_up = [&](int (&found)[PIECES][ROUNDS], int i) {
      UNROLL for (int piece = 0; piece < PIECES; piece++) UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int row = min(tile.row + round * PRODUCERS + first_row + lane_index(), a.rows - 1);
        found[piece][round] = source_row(a.taps, row, piece_of(i, piece).tap);
      }
    };
    UNROLL for (int slot = 0; slot < AHEAD; slot++) look_up(sources[slot], slot);
    ROLLED for (int first = 0; first < tile.k_tiles; first += AHEAD) UNROLL for (int slot = 0; slot < AHEAD; slot++) {
      const int i = first + slot;
      if (i >= tile.k_tiles) break;
      const EmptyStage stage = stages.acquire();
      if (Producer::elect()) stage.expect(load.omitted_bytes), C::B::load(load, stage, i, Route::UNICAST);
      UNROLL for (int piece = 0; piece < PIECES; piece++) UNROLL for (int round = 0; round < ROUNDS; round++)
        copy_piece(a, stage.offset<ATile>() + piece * M * PIECE_BYTES, round * PRODUCERS + first_row,
                   sources[slot][piece][round], piece_of(i, piece).channel);
      look_up(sources[slot], i + AHEAD);
      stage.publish_when_copied();
    }
  }
};

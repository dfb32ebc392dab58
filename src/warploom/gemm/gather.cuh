// Loaders for what TMA cannot fetch. A whole warpgroup runs each.
#pragma once
#include "gemm/loader.cuh"

constexpr int LOADERS = Loader::WARPS * LANES;

// An element at a time, for a weight whose address or strides TMA cannot take.
template <class A, class Slot> INLINE void gather_weight(const A& a, const Slot& slot, const Tile& tile, int step) {
  constexpr int LINE_VECTORS = SLAB / VECTOR, VECTORS = TILE_COLUMNS * LINE_VECTORS;
  const auto& segment = a.segments[tile.segment];
  ROLLED for (int slab = 0; slab < SLABS * PARTS; slab++) {
    const auto& weight = segment.weights[slab % PARTS];
    const bool along_k = weight.column_stride <= weight.row_strides[0];  // lanes follow the shorter stride
    u32 items[VECTORS / LOADERS][VECTOR], places[VECTORS / LOADERS];
    UNROLL for (int turn = 0; turn < VECTORS / LOADERS; turn++) {
      const int index = turn * LOADERS + threadIdx.x % LOADERS;
      const int line = along_k ? index / LINE_VECTORS : index % TILE_COLUMNS;
      const int vector = along_k ? index % LINE_VECTORS : index / TILE_COLUMNS;
      const int k = step * STEP_DEPTH + slab / PARTS * SLAB + vector * VECTOR;
      const Element* from = element(weight, row_start(weight, min(tile.column + line, segment.width - 1)), k);
      if constexpr (GROUPED) from += tile.expert * a.expert_stride;
      places[turn] = vector_offset(line, vector);
      UNROLL for (int i = 0; i < VECTOR; i++, from += weight.column_stride)
        items[turn][i] = k + i < a.depth ? from->bits : 0;
    }
    UNROLL for (int turn = 0; turn < VECTORS / LOADERS; turn++) {
      Pack<Element, VECTOR> packed;
      UNROLL for (int i = 0; i < VECTOR / 2; i++) packed.words[i] = items[turn][2 * i] | items[turn][2 * i + 1] << 16;
      shared_at<Pack<Element, VECTOR>>(slot.template offset<Weight>() + slab * PART_BYTES + places[turn]) = packed;
    }
  }
  slot.publish();
}

template <class A> INLINE void gather_weights(const A& a, const Copier<A>& copier, RingWriter& ring) {
  ROLLED for (int step = 0; step < copier.tile.steps; step++) {
    const auto slot = ring.acquire();
    if constexpr (!RESIDENT_X)
      if (Loader::elect())
        slot.expect(copier.omitted_bytes), copier.copy_x(slot, copier.depth_of(step), copier.x_reach());
    gather_weight(a, slot, copier.tile, copier.depth_of(step));
  }
}

// One piece of as many rows of x as a warp has lanes, from `first_line` of the tile on. Each lane knows one's source.
template <class A> INLINE void gather_piece(const A& a, u32 to, int first_line, int source, int channel) {
  constexpr int PIECE_VECTORS = PIECE_BYTES / VECTOR_BYTES, ROWS_AT_ONCE = LANES / PIECE_VECTORS;
  constexpr int ITEM_BYTES = sizeof(*a.x.data);
  const int vector = lane_index() % PIECE_VECTORS, column = channel + vector * VECTOR_BYTES / ITEM_BYTES;
  const int bytes = min((a.taps.channels - column) * ITEM_BYTES, VECTOR_BYTES);
  UNROLL for (int first = 0; first < LANES; first += ROWS_AT_ONCE) {
    const int line = first + lane_index() / PIECE_VECTORS;
    const u32 row = __shfl_sync(ALL_LANES, source, line);
    const bool real = row < a.taps.sources && bytes > 0;
    const auto* from = row_start(a.x, real ? row : 0) + (bytes > 0 ? column : 0);
    const u32 at = swizzle<PIECE_BYTES>((first_line + line) * PIECE_BYTES + vector * VECTOR_BYTES);
    copy_bytes_async(shared_address(to + at), from, !real ? 0 : a.x.VECTORS ? VECTOR_BYTES : bytes);
  }
}

// An SM's loads return in order, so a lookup waits for all the copies before it. Hence they are made well ahead.
template <class A, class Ring> INLINE void gather_rows(const A& a, const Copier<A>& copier, Ring& ring) {
  constexpr int ROUNDS = TILE_ROWS / LOADERS, AHEAD = STEP_PIECES * ROUNDS < 4 ? 4 : 2;
  const Tile& tile = copier.tile;
  const int first_line = Loader::warp() * LANES;
  const auto piece_of = [&](int step, int piece) {
    return Piece::of(a.taps, copier.depth_of(step) * STEP_PIECES + piece);
  };
  int sources[AHEAD][STEP_PIECES][ROUNDS];
  const auto look_up = [&](int (&found)[STEP_PIECES][ROUNDS], int step) {
    UNROLL for (int piece = 0; piece < STEP_PIECES; piece++) UNROLL for (int round = 0; round < ROUNDS; round++) {
      const int row = min(tile.row + round * LOADERS + first_line + lane_index(), a.rows - 1);
      found[piece][round] = source_row(a.taps, row, piece_of(step, piece).tap);
    }
  };
  UNROLL for (int turn = 0; turn < AHEAD; turn++) look_up(sources[turn], turn);
  ROLLED for (int first = 0; first < tile.steps; first += AHEAD) UNROLL for (int turn = 0; turn < AHEAD; turn++) {
    const int step = first + turn;
    if (step >= tile.steps) break;
    const auto slot = ring.acquire();
    if (Loader::elect()) slot.expect(copier.omitted_bytes), copier.copy_weight(slot, step, Reach::OWN);
    UNROLL for (int piece = 0; piece < STEP_PIECES; piece++) UNROLL for (int round = 0; round < ROUNDS; round++)
      gather_piece(a, slot.template offset<X>() + piece * TILE_ROWS * PIECE_BYTES, round * LOADERS + first_line,
                   sources[turn][piece][round], piece_of(step, piece).channel);
    look_up(sources[turn], step + AHEAD);
    slot.publish_when_copied();
  }
}

template <class A> INLINE void gather_tiles(const A& a, const Block& block, const Pipe& pipe) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  RingWriter ring(pipe);
  ROLLED for (int unit = block.first_unit, units = block.units(a); unit < units; unit += block.unit_stride) {
    const Copier<A> copier(a, block, unit);
    if constexpr (GATHER_X) gather_rows(a, copier, ring);
    else gather_weights(a, copier, ring);
  }
  ring.finish(pipe);
}

template <class A> INLINE void load_tiles(const A& a, const Block& block, const Pipe& pipe) {
  if constexpr (GATHER || GATHER_X) gather_tiles(a, block, pipe);
  else if (Loader::elect()) copy_tiles(a, block, pipe);
}

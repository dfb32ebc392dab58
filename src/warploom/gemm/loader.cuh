// The loader fills the ring. A slot holds SLABS slabs of x, and the slabs of the weight that span the same part of K:
// half as many where it takes half the bytes. A gated weight's slab has its parts in turn.
#pragma once
#include "gemm/taps.cuh"
#include "include/copy/tma.cuh"
#include "include/view.cuh"

constexpr int STEP_DEPTH = SLABS * X_LINE, STEP_PIECES = SLABS * SLAB_PIECES;
constexpr int X_SLAB_BYTES = TILE_ROWS * LINE_BYTES;
constexpr int PART_BYTES = TILE_COLUMNS * LINE_BYTES, WEIGHT_SLAB_BYTES = PARTS * PART_BYTES;

#if DIRECT_X
struct X;  // which the ring then lacks
#endif
// The steps that a few-row block has left to load, beside the last, when it lets the next kernel start.
constexpr int LEAD_STEPS = TILE_ROWS <= 16 ? 2 : 0;

using RingWriter = Writer<Loader, Weight>;
using Filling = RingWriter::Stage;

// TMA fills rows past a matrix's end with zeros several times more slowly than it copies, so no box overhangs there:
// a second map has the last box's height. The lines that stay stale reach only results that are never stored.
enum class Edge { WHOLE, LAST, OUTSIDE };  // the first two index a pair of maps

INLINE Edge edge_of(int first, int lines, int end) {
  return first + lines <= end ? Edge::WHOLE : first < end ? Edge::LAST : Edge::OUTSIDE;
}
INLINE int overhang(int first, int lines, int end) { return min(max(first + lines - end, 0), lines); }

// Where a block's run of an operand's lines goes.
enum class Reach { NOWHERE, OWN, PEERS };

INLINE Reach reach_of(Edge edge, u16 receivers) {
  return edge == Edge::OUTSIDE ? Reach::NOWHERE : __popc(receivers) > 1 ? Reach::PEERS : Reach::OWN;
}

// The loads for one tile. Each block that shares x or the weight fetches an equal run of its lines for them all.
template <class A> struct Copier {
  const A& a;
  const Block& block;
  Tile tile;
  int width, x_line, weight_line;
  Edge x_edge, weight_edge;
  u32 omitted_bytes;
  u64 weight_policy;
  Pixel first_pixel;  // of a convolution's run of lines

  INLINE Copier(const A& a, const Block& block, int unit)
      : a(a), block(block), tile(block.locate(a, unit)), width(a.segments[tile.segment].width),
        weight_policy(cache_policy(a.weight_read_once)) {
    const int x_lines = TILE_ROWS / a.schedule.cluster_columns;
    const int weight_lines = (TRANSPOSED ? SLAB : TILE_COLUMNS) / a.schedule.cluster_rows;
    x_line = block.column_rank * x_lines;
    weight_line = block.row_rank * weight_lines;
    // A group's last box runs on into the next group, and a block-sparse weight's tiles are padded.
    const int x_end = GROUPED ? tile.row + (tile.end - tile.row > x_lines ? TILE_ROWS : x_lines) : a.rows;
    x_edge = edge_of(tile.row + x_line, x_lines, x_end);
    weight_edge = TRANSPOSED || BLOCK_SPARSE ? Edge::WHOLE : edge_of(tile.column + weight_line, weight_lines, width);
    if constexpr (IM2COL) first_pixel = Pixel::first(a.taps, tile.row + x_line);
    const int x_omitted = RESIDENT_X || GATHER_X || DIRECT_X ? 0 : overhang(tile.row, TILE_ROWS, x_end);
    const int weight_omitted =
        GATHER || BLOCK_SPARSE ? 0 : overhang(tile.column, TILE_COLUMNS, width) & (TRANSPOSED ? -SLAB : ~0);
    constexpr int GAIN_OMITTED = SCALED_X && !PRESENT<decltype(a.gain_map)>;
    constexpr int WEIGHT_LINE_BYTES = PARTS * WEIGHT_SLABS * (LINE_BYTES + TWO_FOUR * PLACES_BYTES);
    omitted_bytes = (x_omitted + GAIN_OMITTED) * SLABS * LINE_BYTES + weight_omitted * WEIGHT_LINE_BYTES;
  }

  INLINE auto weight_box(const TensorMap& map, int column, int row) const {
    if constexpr (GROUPED) return Box3{map, column, row, tile.expert};
    else return Box{map, column, row};
  }

  // `step` counts from the start of the block's share of K.
  template <class Use> INLINE void each_weight_box(int step, Use use) const {
    UNROLL for (int slab = 0; slab < WEIGHT_SLABS; slab++) UNROLL for (int part = 0; part < PARTS; part++) {
      const TensorMap& map = a.weight_maps[tile.segment][part][static_cast<int>(weight_edge)];
      [[maybe_unused]] const int k = ((tile.first_step + step) * WEIGHT_SLABS + slab) * WEIGHT_LINE;
      const u32 to = slab * WEIGHT_SLAB_BYTES + part * PART_BYTES + weight_line * LINE_BYTES;
      if constexpr (TRANSPOSED) {
        UNROLL for (int square = 0; square < TILE_COLUMNS / SLAB; square++)
          if (const int column = tile.column + square * SLAB; column < width)
            use(weight_box(map, column, k + weight_line), to + square * SQUARE_BYTES);
      } else if constexpr (BLOCK_SPARSE) {
        use(Box{map, 0, (tile.first_step + step) * TILE_COLUMNS + weight_line}, to);
      } else {
        use(weight_box(map, k, tile.column + weight_line), to);
      }
    }
  }

  INLINE Reach weight_reach() const { return reach_of(weight_edge, block.weight_receivers()); }
  INLINE Reach x_reach() const { return reach_of(x_edge, block.x_receivers()); }

  INLINE void copy_weight(const Filling& slot, int step, Reach reach) const {
    const u16 receivers = block.weight_receivers();
    if (reach == Reach::OWN) each_weight_box(step, [&](const auto& box, u32 to) { slot.load(box, to, weight_policy); });
    if constexpr (!GROUPED)
      if (reach == Reach::PEERS)
        each_weight_box(step, [&](const auto& box, u32 to) { slot.multicast(receivers, box, to, weight_policy); });
#if TWO_FOUR
    const u32 bytes = (TILE_COLUMNS - overhang(tile.column, TILE_COLUMNS, width)) * PLACES_BYTES;
    const auto& segment = a.segments[tile.segment];
    UNROLL for (int slab = 0; slab < WEIGHT_SLABS; slab++) UNROLL for (int part = 0; part < PARTS; part++) {
      const i64 depth = min((tile.first_step + step) * WEIGHT_SLABS + slab, a.last_slab);  // past it are only zeros
      const u8* from = segment.places[part] + (depth * segment.places_pitch[part] + tile.column) * PLACES_BYTES;
      const u32 to = (slab * PARTS + part) * TILE_COLUMNS * PLACES_BYTES;
      if (bytes) slot.load<Places>(Bytes{from, bytes}, to, weight_policy);
    }
#endif
  }

  INLINE void prefetch_weight(int step) const {
    if (weight_edge != Edge::OUTSIDE) each_weight_box(step, [&](const auto& box, u32) { box.prefetch(weight_policy); });
  }

  // Which step of K this is.
  INLINE int depth_of(int step) const {
    if constexpr (BLOCK_SPARSE) return a.segments[tile.segment].depths[tile.first_step + step];
    else return tile.first_step + step;
  }

  INLINE auto x_box(const TensorMap& map, int index) const {
    if constexpr (IM2COL) {
      const Piece piece = Piece::of(a.taps, index);
      return PatchBox{map, piece.channel, first_pixel, Pixel::offset(a.taps, piece.tap)};
    } else {
      return Box{map, index * X_LINE, tile.row + x_line};
    }
  }

  INLINE void copy_x(const Filling& slot, int depth, Reach reach) const {
    if constexpr (PRESENT<decltype(a.x_maps)>) {
      UNROLL for (int piece = 0; piece < STEP_PIECES; piece++) {
        const auto box = x_box(a.x_maps[static_cast<int>(x_edge)], depth * STEP_PIECES + piece);
        const u32 to = (piece * TILE_ROWS + x_line) * PIECE_BYTES;
        if (reach == Reach::OWN) slot.load<X>(box, to);
        if (reach == Reach::PEERS) slot.multicast<X>(block.x_receivers(), box, to);
#if SCALED_X
        if constexpr (PRESENT<decltype(a.gain_map)>) slot.load<Gains>(Box{a.gain_map, box.column, 0}, piece * LINE_BYTES);
#endif
      }
    }
  }

  INLINE void prefetch_maps() const {
    if constexpr (PRESENT<decltype(a.x_maps)>)
      if (x_edge != Edge::OUTSIDE) prefetch_map(a.x_maps[static_cast<int>(x_edge)]);
    if constexpr (PRESENT<decltype(a.gain_map)>) prefetch_map(a.gain_map);
    if (weight_edge != Edge::OUTSIDE) each_weight_box(0, [](const auto& box, u32) { prefetch_map(box.map); });
  }
};

// While the previous kernel runs, a constant weight may fill the ring. A live one may go no further than L2.
// Returns, once that kernel has ended, how many steps have been loaded.
template <class A> INLINE int start_early(const A& a, const Block& block, RingWriter& ring) {
  const Copier<A> first(a, block, block.first_unit);
  first.prefetch_maps();
  const int loaded = a.constant_weight ? min(block.steps, Weight::STAGES) : 0;
  ROLLED for (int step = 0; step < loaded; step++) {
    const Filling slot = ring.acquire();
    slot.expect(first.omitted_bytes);
    first.copy_weight(slot, step, first.weight_reach());
  }
  ROLLED for (int step = loaded; step < min(block.steps, a.prefetch_steps); step++) first.prefetch_weight(step);
  wait_for_previous_kernel();
  ROLLED for (int step = 0; step < loaded; step++)
    first.copy_x(ring.revisit(step), first.depth_of(step), first.x_reach());
  return loaded;
}

// By one thread, with TMA.
template <class A> INLINE void copy_tiles(const A& a, const Block& block, const Pipe& pipe) {
  RingWriter ring(pipe);
  int loaded = 0;
  if constexpr (LISTED) wait_for_previous_kernel();
  else loaded = start_early(a, block, ring);
  const int units = block.units(a);
  ROLLED for (int unit = block.first_unit; unit < units; unit += block.unit_stride, loaded = 0) {
    const Copier<A> copier(a, block, unit);
    const bool last_tile = FEW_ROWS && unit + block.unit_stride >= units;
    const int cue = last_tile ? max(copier.tile.steps - 1 - LEAD_STEPS, loaded) : -1;
    const auto copy_steps = [&](Reach weight, Reach x) {
      ROLLED for (int step = loaded; step < copier.tile.steps; step++) {
        const int depth = copier.depth_of(step);
        // Timed so that the next kernel's prefetches keep the memory busy just as this one's last loads leave it.
        if (FEW_ROWS && step == cue) let_next_kernel_start();
        const Filling slot = ring.acquire();
        slot.expect(copier.omitted_bytes);
        copier.copy_weight(slot, step, weight);
        copier.copy_x(slot, depth, x);
      }
    };
    // A branch costs this lone thread about as long as a small tile's wgmma, so each usual case has a loop without any.
    const Reach weight = copier.weight_reach(), x = copier.x_reach();
    if (FEW_ROWS || DIRECT_X || (weight == Reach::OWN && x == Reach::OWN)) copy_steps(Reach::OWN, Reach::OWN);
    else if (weight == Reach::PEERS && x == Reach::OWN) copy_steps(Reach::PEERS, Reach::OWN);
    else if (weight == Reach::OWN && x == Reach::PEERS) copy_steps(Reach::OWN, Reach::PEERS);
    else copy_steps(weight, x);
  }
  let_next_kernel_start();
  ring.finish(pipe);
}

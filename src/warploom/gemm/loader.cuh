// The loader fills the ring. A slot holds SLABS slabs of x and of the weight; a gated weight's has its parts in turn.
#pragma once
#include "gemm/schedule.cuh"
#include "include/mma.cuh"
#include "include/tma.cuh"
#include "include/view.cuh"

constexpr int STEP_DEPTH = SLABS * SLAB;
constexpr int X_SLAB_BYTES = TILE_ROWS * LINE_BYTES;
constexpr int PART_BYTES = TILE_COLUMNS * LINE_BYTES, WEIGHT_SLAB_BYTES = PARTS * PART_BYTES;

using RingWriter = Writer<Loader, Weight>;
using Filling = RingWriter::Slot;

// Each block that shares a tile fetches an equal run of its lines for them all.
template <class A> struct Copier {
  const A& a;
  int x_lines, x_line, weight_line;
  u16 x_receivers, weight_receivers;
  u64 weight_policy;

  INLINE Copier(const A& a, const Block& block)
      : a(a),
        x_lines(TILE_ROWS / a.schedule.cluster_columns),
        x_line(block.column_rank * x_lines),
        weight_line(block.row_rank * (TRANSPOSED ? SLAB : TILE_COLUMNS) / a.schedule.cluster_rows),
        x_receivers(block.x_receivers()),
        weight_receivers(block.weight_receivers()),
        weight_policy(cache_policy(a.weight_read_once)) {}

  template <class Use> INLINE void each_weight_box(const Tile& tile, int step, Use use) const {
    UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int part = 0; part < PARTS; part++) {
      const TensorMap& map = a.weight_maps[tile.segment][part];
      const int k = step * STEP_DEPTH + slab * SLAB;
      const u32 to = slab * WEIGHT_SLAB_BYTES + part * PART_BYTES + weight_line * LINE_BYTES;
      if constexpr (TRANSPOSED) {
        UNROLL for (int square = 0; square < TILE_COLUMNS / SLAB; square++)
          use(Box{map, tile.column + square * SLAB, k + weight_line}, to + square * SQUARE_BYTES);
      } else {
        use(Box{map, k, tile.column + weight_line}, to);
      }
    }
  }

  INLINE void copy_weight(const Filling& slot, const Tile& tile, int step) const {
    each_weight_box(tile, step, [&](const Box& box, u32 to) { slot.load(box, to, weight_receivers, weight_policy); });
  }

  // TMA fills overhanging rows with zeros several times more slowly than it copies, so x's boxes never overhang: a
  // second map has the last one's height. The lines left stale reach only results that are never stored.
  INLINE void copy_x(const Filling& slot, const Tile& tile, int step) const {
    if constexpr (!FUSED_NORM) {
      const int row = tile.row + x_line;
      const TensorMap* map = &a.x_map;
      if constexpr (!FEW_ROWS) {
        if (row >= a.rows) return;
        if (row + x_lines > a.rows) map = &a.last_x_map;
      }
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        const Box box{*map, step * STEP_DEPTH + slab * SLAB, row};
        slot.load<X>(box, slab * X_SLAB_BYTES + x_line * LINE_BYTES, x_receivers);
      }
    }
  }

  INLINE void expect(const Filling& slot, const Tile& tile) const {
    const int missing_rows = FUSED_NORM ? 0 : min(max(tile.row + TILE_ROWS - a.rows, 0), TILE_ROWS);
    slot.expect(missing_rows * SLABS * LINE_BYTES);
  }
};

// By one thread, with TMA.
template <class A> INLINE void copy_tiles(const A& a, const Block& block, const Pipe& pipe) {
  const Copier<A> copier(a, block);
  const Tile first = block.locate(a, block.first_unit);
  if constexpr (!FUSED_NORM) prefetch_map(a.x_map);
  UNROLL for (int part = 0; part < PARTS; part++) prefetch_map(a.weight_maps[first.segment][part]);

  // While the previous kernel runs, a constant weight may fill the ring. A live one may go no further than L2.
  int loaded = a.constant_weight ? min(block.steps, Weight::STAGES) : 0;
  RingWriter ring(pipe);
  ROLLED for (int step = 0; step < loaded; step++) {
    const Filling slot = ring.acquire();
    copier.expect(slot, first);
    copier.copy_weight(slot, first, block.first_step + step);
  }
  const auto prefetch = [&](const Box& box, u32) { box.prefetch(copier.weight_policy); };
  ROLLED for (int step = loaded; step < min(block.steps, a.prefetch_steps); step++)
    copier.each_weight_box(first, block.first_step + step, prefetch);
  wait_for_previous_kernel();

  ROLLED for (int step = 0; step < loaded; step++) copier.copy_x(ring.revisit(step), first, block.first_step + step);
  ROLLED for (int unit = block.first_unit; unit < block.units; unit += block.unit_stride, loaded = 0) {
    const Tile tile = block.locate(a, unit);
    ROLLED for (int step = loaded; step < block.steps; step++) {
      // Timed so that the next kernel's prefetches keep the memory busy just as this one's last loads leave it.
      if (step == block.steps - 1 && unit + block.unit_stride >= block.units) let_next_kernel_start();
      const Filling slot = ring.acquire();
      copier.expect(slot, tile);
      copier.copy_weight(slot, tile, block.first_step + step);
      copier.copy_x(slot, tile, block.first_step + step);
    }
  }
  let_next_kernel_start();  // if every load was an early one
  ring.finish(pipe);
}

// By a warpgroup, an element at a time, for a weight whose address or strides TMA cannot take.
template <class A, class Slot> INLINE void gather_weight(const A& a, const Slot& slot, const Tile& tile, int step) {
  constexpr int LINE_VECTORS = SLAB / VECTOR, VECTORS = TILE_COLUMNS * LINE_VECTORS, LOADERS = Loader::WARPS * LANES;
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
      places[turn] = swizzle<LINE_BYTES>(line * LINE_BYTES + vector * VECTOR_BYTES);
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

template <class A> INLINE void gather_tiles(const A& a, const Block& block, const Pipe& pipe) {
  const Copier<A> copier(a, block);
  let_next_kernel_start();
  wait_for_previous_kernel();
  RingWriter ring(pipe);
  ROLLED for (int unit = block.first_unit; unit < block.units; unit += block.unit_stride) {
    const Tile tile = block.locate(a, unit);
    ROLLED for (int step = block.first_step; step < block.first_step + block.steps; step++) {
      const Filling slot = ring.acquire();
      if constexpr (!FUSED_NORM) {
        if (Loader::elect()) copier.expect(slot, tile), copier.copy_x(slot, tile, step);
      }
      gather_weight(a, slot, tile, step);
    }
  }
  ring.finish(pipe);
}

template <class A> INLINE void load_tiles(const A& a, const Block& block, const Pipe& pipe) {
  if constexpr (GATHER) gather_tiles(a, block, pipe);
  else if (Loader::elect()) copy_tiles(a, block, pipe);
}

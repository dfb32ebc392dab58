// Copy: one thread fills the stages by TMA. The operands' policies say with which boxes.
#pragma once
#include "gemm/common.cuh"

// The loads for one tile. Each block that shares A or B fetches an equal run of its rows for them all.
template <class C> struct TileLoad {
  using Tile = C::Tile;
  using A = C::A;
  using B = C::B;
  const Arguments& a;
  const Block& block;
  WorkTile tile;
  int width, a_row, b_row;  // the segment's, and where this block's runs start in the tile
  Edge a_edge, b_edge;
  u32 omitted_bytes;
  u64 b_policy;
  decltype(A::origin(a, 0)) a_origin;

  static INLINE Edge edge_of(int first, int rows, int end) {
    return first + rows <= end ? Edge::WHOLE : first < end ? Edge::LAST : Edge::OUTSIDE;
  }
  static INLINE Route route_of(Edge edge, u16 receivers) {
    return edge == Edge::OUTSIDE ? Route::NONE : __popc(receivers) > 1 ? Route::MULTICAST : Route::UNICAST;
  }

  INLINE TileLoad(const Arguments& a, const Block& block, int unit)
      : a(a), block(block), tile(C::Schedule::locate(a, block, unit)), width(a.segments[tile.segment].width),
        b_policy(cache_policy(a.weight_read_once)) {
    const int a_rows = Tile::M / a.grid.cluster_columns, b_rows = B::BOX_ROWS / a.grid.cluster_rows;
    a_row = block.column_rank * a_rows, b_row = block.row_rank * b_rows;
    // An expert's last box runs on into the next one's rows.
    const int end = C::Schedule::GROUPED ? tile.row + (tile.end - tile.row > a_rows ? Tile::M : a_rows) : a.rows;
    a_edge = edge_of(tile.row + a_row, a_rows, end);
    b_edge = B::WHOLE_BOXES ? Edge::WHOLE : edge_of(tile.column + b_row, b_rows, width);
    a_origin = A::origin(a, tile.row + a_row);
    const int a_omitted = A::omitted_rows(overhang(tile.row, Tile::M, end));
    const int b_omitted = B::omitted_rows(overhang(tile.column, Tile::N, width));
    omitted_bytes = a_omitted * Tile::K_BLOCKS * LINE_BYTES + b_omitted * B::ROW_BYTES;
  }

  INLINE int k_tile(int i) const { return C::Schedule::k_tile(a, tile, i); }
  INLINE Route a_route() const { return route_of(a_edge, block.a_receivers()); }
  INLINE Route b_route() const { return route_of(b_edge, block.b_receivers()); }
  INLINE void load_a(const EmptyStage& stage, int k_tile, Route route) const {
    if constexpr (A::BY_TMA) A::load(*this, stage, k_tile, route);
  }
};

template <class C, bool MULTICAST> struct Tma {
  using Load = TileLoad<C>;
  using B = C::B;
  static constexpr bool SMALL_M = C::Tile::SMALL_M;
  // The K tiles that a small-M block has left to load, beside the last, when it lets the next kernel start.
  static constexpr int PDL_LEAD = C::Tile::M <= 16 ? 2 : 0;

  static INLINE void join(auto& pipe, const Block& block) {
    if constexpr (MULTICAST) pipe.sharers = {block.first_sharer(), block.sharers, 1};
  }

  // While the previous kernel runs, a constant B may fill the stages. A live one may go no further than L2.
  // Returns, once that kernel has ended, how many K tiles have been loaded.
  static INLINE int start_early(const Arguments& a, const Block& block, StageWriter& stages) {
    const Load first(a, block, block.first_unit);
    if constexpr (C::A::BY_TMA) C::A::prefetch_maps(first);
    if (first.b_edge != Edge::OUTSIDE) B::each_box(first, 0, [](const auto& box, u32) { prefetch_map(box.map); });
    const int loaded = a.constant_weight ? min(block.k_tiles, BTile::STAGES) : 0;
    ROLLED for (int i = 0; i < loaded; i++) {
      const EmptyStage stage = stages.acquire();
      stage.expect(first.omitted_bytes);
      B::load(first, stage, i, first.b_route());
    }
    if constexpr (!C::Schedule::GROUPED)
      ROLLED for (int i = loaded; i < min(block.k_tiles, a.prefetch_k_tiles); i++)
        if (first.b_edge != Edge::OUTSIDE)
          B::each_box(first, i, [&](const auto& box, u32) { box.prefetch(first.b_policy); });
    wait_for_previous_kernel();
    ROLLED for (int i = 0; i < loaded; i++) first.load_a(stages.revisit(i), first.k_tile(i), first.a_route());
    return loaded;
  }

  static INLINE void produce(const Arguments& a, const Block& block, const Pipe& pipe) {
    if (!Producer::elect()) return;
    StageWriter stages(pipe);
    int loaded = 0;
    if (C::Schedule::starts_early(a, block)) loaded = start_early(a, block, stages);
    else wait_for_previous_kernel();
    const int units = C::Schedule::units(a);
    ROLLED for (int unit = block.first_unit; unit < units; unit += block.unit_stride, loaded = 0) {
      const Load load(a, block, unit);
      const bool last_tile = SMALL_M && unit + block.unit_stride >= units;
      const int pdl_at = last_tile ? max(load.tile.k_tiles - 1 - PDL_LEAD, loaded) : -1;
      const auto fill = [&](Route of_b, Route of_a) {
        ROLLED for (int i = loaded; i < load.tile.k_tiles; i++) {
          const int k_tile = load.k_tile(i);
          // Timed so that the next kernel's prefetches keep the memory busy just as this one's last loads leave it.
          if (SMALL_M && i == pdl_at) let_next_kernel_start();
          const EmptyStage stage = stages.acquire();
          stage.expect(load.omitted_bytes);
          B::load(load, stage, i, of_b);
          load.load_a(stage, k_tile, of_a);
        }
      };
      // A branch costs this lone thread about as long as a small tile's wgmma, so each usual case has a loop with none.
      const Route of_b = load.b_route(), of_a = load.a_route();
      if (!MULTICAST || (of_b == Route::UNICAST && of_a == Route::UNICAST)) fill(Route::UNICAST, Route::UNICAST);
      else if (of_b == Route::MULTICAST && of_a == Route::UNICAST) fill(Route::MULTICAST, Route::UNICAST);
      else if (of_b == Route::UNICAST && of_a == Route::MULTICAST) fill(Route::UNICAST, Route::MULTICAST);
      else fill(of_b, of_a);
    }
    let_next_kernel_start();
    stages.finish(pipe);
  }
};

// B: a matrix, by TMA. The other policies for B derive from this, and hide the members in which they differ.
#pragma once
#include "gemm/common.cuh"

struct NoScales {
  const Arguments& a;
  const WorkTile& tile;
  const Coord origin;

  INLINE void prefetch() const {}                                        // by a warp, ahead of the mainloop
  INLINE float of_k_block(int part, int k_block) const { return 1; }     // for PromotedWgmma
  INLINE float apply(float sum, int block, int i) const { return sum; }  // to that accumulator, after the mainloop
};

// A stage has K_BLOCKS lines of each row, and each of those holds LINE of its stored elements in BYTES. A gated B has
// its parts in turn within each. TRANSPOSED, it is stored [K, N], and comes in squares.
template <class C, bool TRANSPOSED = false, int K_BLOCKS = C::Tile::K_BLOCKS, int LINE = C::Tile::K_BLOCK,
          int BYTES = LINE_BYTES>
struct DenseB : C::Mma::template Operand<BTile, C::Tile::PARTS * C::Tile::N * LINE_BYTES, TRANSPOSED> {
  using Scales = NoScales;
  static constexpr bool BY_TMA = true, WHOLE_BOXES = TRANSPOSED;
  static constexpr int N = C::Tile::N, PARTS = C::Tile::PARTS, BOX_ROWS = TRANSPOSED ? LINE : N;
  static constexpr int PITCH = BYTES, PART_BYTES = N * PITCH, K_BLOCK_BYTES = PARTS * PART_BYTES;
  static constexpr int ROW_BYTES = PARTS * K_BLOCKS * PITCH;  // that a stage loads for a column of the result

  INLINE explicit DenseB(WarpPlace place) : DenseB::Operand{place.group.column} {}

  static INLINE int omitted_rows(int overhanging) { return overhanging & (TRANSPOSED ? -LINE : ~0); }

  // Gives `use` each box of the block's K tile i, and its place in the stage.
  static INLINE void each_box(const auto& load, int i, auto use) {
    const WorkTile& tile = load.tile;
    UNROLL for (int k_block = 0; k_block < K_BLOCKS; k_block++) UNROLL for (int part = 0; part < PARTS; part++) {
      const TensorMap& map = load.a.weight_maps[tile.segment][part][static_cast<int>(load.b_edge)];
      const int k = ((tile.first_k_tile + i) * K_BLOCKS + k_block) * LINE;
      const u32 to = k_block * K_BLOCK_BYTES + part * PART_BYTES + load.b_row * PITCH;
      if constexpr (TRANSPOSED) {
        UNROLL for (int square = 0; square < N / LINE; square++)
          if (const int column = tile.column + square * LINE; column < load.width)
            use(C::Schedule::b_box(map, tile, column, k + load.b_row), to + square * SQUARE_BYTES);
      } else {
        use(C::Schedule::b_box(map, tile, k, tile.column + load.b_row), to);
      }
    }
  }

  static INLINE void load(const auto& load, const EmptyStage& stage, int i, Route route) {
    const u16 receivers = load.block.b_receivers();
    if (route == Route::UNICAST)
      C::B::each_box(load, i, [&](const auto& box, u32 to) { stage.load(box, to, load.b_policy); });
    if constexpr (!C::Schedule::GROUPED)
      if (route == Route::MULTICAST)
        C::B::each_box(load, i, [&](const auto& box, u32 to) { stage.multicast(receivers, box, to, load.b_policy); });
  }
};

// A: a matrix, by TMA.
#pragma once
#include "gemm/common.cuh"

// A K block is one piece, or two that lie one after the other with rows half as long.
template <class C, int PIECE_BYTES = LINE_BYTES>
struct DenseA : OperandA, C::Mma::template Operand<ATile, C::Tile::M * LINE_BYTES, false, PIECE_BYTES> {
  using Tile = C::Tile;
  static constexpr bool BY_TMA = true;
  static constexpr int PIECES = Tile::K_BLOCKS * LINE_BYTES / PIECE_BYTES, PIECE = Tile::K / PIECES;

  INLINE DenseA(const Arguments&, const Pipe&, WarpPlace place) : DenseA::Operand{place.group.row} {}

  static INLINE u32 vector_offset(const Iteration& now, int k_block, int row, int vector) {
    return now.stage.offset<ATile>() + k_block * Tile::M * LINE_BYTES + ::vector_offset(row, vector);
  }

  static INLINE int omitted_rows(int overhanging) { return overhanging; }
  static INLINE const TensorMap& map(const auto& load) { return load.a.x_maps[static_cast<int>(load.a_edge)]; }
  static INLINE Box box(const auto& load, int piece) { return {map(load), piece * PIECE, load.a_origin}; }
  static INLINE void prefetch_maps(const auto& load) {
    if (load.a_edge != Edge::OUTSIDE) prefetch_map(map(load));
  }
  static INLINE void load_beside(const auto& load, const EmptyStage&, const auto& box, int piece) {}
  static INLINE void load(const auto& load, const EmptyStage& stage, int k_tile, Route route) {
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      const auto box = C::A::box(load, k_tile * PIECES + piece);
      const u32 to = (piece * Tile::M + load.a_row) * PIECE_BYTES;
      if (route == Route::UNICAST) stage.load<ATile>(box, to);
      if (route == Route::MULTICAST) stage.multicast<ATile>(load.block.a_receivers(), box, to);
      C::A::load_beside(load, stage, box, piece);
    }
  }
};

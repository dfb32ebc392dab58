// Tile: what a block computes at once, and how much of K a stage holds.
#pragma once

// A gated B has two PARTS, of N rows each.
template <int ROWS, int COLUMNS, int DEPTH, int BLOCK_COUNT, int PART_COUNT, bool IS_SMALL_M> struct TileShape {
  static constexpr int M = ROWS, N = COLUMNS, K = DEPTH, K_BLOCKS = BLOCK_COUNT, K_BLOCK = K / K_BLOCKS;
  static constexpr int PARTS = PART_COUNT;
  static constexpr bool SMALL_M = IS_SMALL_M;  // B's bandwidth is all that counts, and a block has under half an SM
};

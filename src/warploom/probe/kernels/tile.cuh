// The GEMM out = x @ weight.T, of matrices that are SIZE square. Each block takes one tile.
#pragma once
#include "include/mma/wgmma.cuh"

constexpr int STEPS = SIZE / SLAB;

INLINE int tile_row() { return blockIdx.x / (SIZE / TILE_COLUMNS) * TILE_ROWS; }
INLINE int tile_column() { return blockIdx.x % (SIZE / TILE_COLUMNS) * TILE_COLUMNS; }

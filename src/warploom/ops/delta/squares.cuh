// A warp's MMAs (mma.sync) on squares of 16 x 16, whose operands come from registers or row-major shared memory.
#pragma once
#include "include/internal.cuh"
#include "include/mma/mma_sync.cuh"

constexpr int SIDE = 16;

// Two patches, side by side.
struct Square {
  float values[2 * PATCH_VALUES];

  // Of each even value and its neighbour.
  static INLINE int row(int i) { return patch_row() + i / 2 % 2 * PATCH_HALF; }
  static INLINE int column(int i) { return patch_column() + i / PATCH_VALUES * PATCH_COLUMNS; }
};

struct Fragment { u32 words[4]; };

template <class T> INLINE Fragment as_left(const Square& square) {
  Fragment left;
  UNROLL for (int i = 0; i < 4; i++) left.words[i] = narrow_pair<T>(square.values[2 * i], square.values[2 * i + 1]);
  return left;
}

// The three loads take the address of a square, and the bytes from each of its rows to the next.
INLINE u32 lane_row(u32 address, int pitch) {
  return address + lane_index() % SIDE * pitch + lane_index() / SIDE * VECTOR_BYTES;
}

INLINE Fragment load_left(u32 address, int pitch) {
  Fragment left;
  load_matrices(left.words, lane_row(address, pitch));
  return left;
}

INLINE Fragment load_right(u32 address, int pitch) {
  Fragment right;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(right.words[0]), "=r"(right.words[1]), "=r"(right.words[2]), "=r"(right.words[3])
               : "r"(lane_row(address, pitch)) : "memory");
  return right;
}

// A right operand whose columns are the rows in memory.
INLINE Fragment load_right_transposed(u32 address, int pitch) {
  const int lane = lane_index(), row = lane % PATCH_HALF + lane / SIDE * PATCH_HALF;
  Fragment right;
  load_matrices(right.words, address + row * pitch + lane / PATCH_HALF % 2 * VECTOR_BYTES);
  return right;
}

// Of an 8 x 8 matrix of 16-bit elements, laid out as half a patch is.
INLINE u32 transpose(u32 word) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

template <class T> INLINE void add_product(Square& sums, const Fragment& left, const Fragment& right) {
  UNROLL for (int patch = 0; patch < 2; patch++)
    mma_sync<T>(sums.values + patch * PATCH_VALUES, left.words, right.words + 2 * patch);
}

// How a warp's registers hold the fragments of an MMA.
#pragma once
#include "include/types.cuh"

// Of each 16 x 8 patch of accumulators, a thread holds values 0 and 1 side by side, and 2 and 3 eight rows down.
constexpr int PATCH_COLUMNS = 8, PATCH_VALUES = 4, PATCH_HALF = 8;
INLINE int patch_row() { return threadIdx.x % LANES / 4; }
INLINE int patch_column() { return threadIdx.x % 4 * 2; }

// Four 8 x 8 matrices in the accumulators' layout; lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_matrices(u32 address, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Keeps the compiler from moving work on these registers to before a wait.
template <int N, class T> INLINE void pin(T (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++)
    if constexpr (SAME<T, float>) asm volatile("" : "+f"(values[i])::"memory");
    else asm volatile("" : "+r"(values[i])::"memory");
}

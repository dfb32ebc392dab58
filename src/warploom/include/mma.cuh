// Warpgroup matrix products from shared memory. The instruction itself is generated, since its text depends on N.
#pragma once
#include "include/shared.cuh"

constexpr int MMA_ROWS = 64, MMA_DEPTH = 16;
constexpr int WARP_ROWS = MMA_ROWS / GROUP_WARPS;

// Operands lie in slabs of 64 16-bit elements by any number of lines, with the 128-byte swizzle.
constexpr int SLAB = 64, LINE_BYTES = 128, SQUARE_BYTES = SLAB * LINE_BYTES;

// A line runs along K or, in a transposed operand, along M or N; then each 64 of those make a square of their own.
template <bool TRANSPOSED> struct MmaOperand {
  static constexpr u32 UNIT = 16, ADDRESS_MASK = 0x3ffff, ATOM_BYTES = 8 * LINE_BYTES, SWIZZLE_128 = 1u << 30;
  static constexpr u32 DEPTH_BYTES = TRANSPOSED ? MMA_DEPTH * LINE_BYTES : MMA_DEPTH * sizeof(u16);
  u32 low;

  INLINE explicit MmaOperand(u32 offset)
      : low((shared_address(offset) & ADDRESS_MASK) / UNIT | SQUARE_BYTES / UNIT << 16) {}
  INLINE u64 descriptor(u32 offset, int depth_step) const {
    return u64{ATOM_BYTES / UNIT | SWIZZLE_128} << 32 | low + (offset + depth_step * DEPTH_BYTES) / UNIT;
  }
};

INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving work on these registers to before a wait.
template <int N> INLINE void pin(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory");
}

// Of each 16 x 8 patch of a warp's accumulators, a thread holds values 0 and 1 side by side, and 2 and 3 eight rows down.
constexpr int PATCH_COLUMNS = 8, PATCH_VALUES = 4, PATCH_HALF = 8;
INLINE int patch_row() { return threadIdx.x % LANES / 4; }
INLINE int patch_column() { return threadIdx.x % 4 * 2; }

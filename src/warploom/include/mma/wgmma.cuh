// Warpgroup MMAs from shared memory. The instruction itself is generated, since its text depends on N.
#pragma once
#include "include/mma/fragments.cuh"
#include "include/shared.cuh"

constexpr int MMA_ROWS = 64, MMA_DEPTH = 16;
constexpr int WARP_ROWS = MMA_ROWS / GROUP_WARPS;

// Operands lie in slabs of 64 16-bit elements by any number of lines, with the 128-byte swizzle.
constexpr int SLAB = 64, LINE_BYTES = 128, SQUARE_BYTES = SLAB * LINE_BYTES;

// A descriptor holds an operand's address and two strides, all in these units, so adding to it moves the operand.
constexpr u32 DESCRIPTOR_UNIT = 16;

INLINE u64 make_descriptor(u32 offset, u32 leading_stride, u32 eight_line_stride, u32 swizzle_code) {
  constexpr u32 ADDRESS_MASK = 0x3ffff;
  const u32 low = (shared_address(offset) & ADDRESS_MASK) / DESCRIPTOR_UNIT | leading_stride / DESCRIPTOR_UNIT << 16;
  return u64{eight_line_stride / DESCRIPTOR_UNIT | swizzle_code << 30} << 32 | low;
}

// For slabs. A line runs along K or, in a transposed operand, along M or N; then each 64 of those make a square.
INLINE u64 slab_descriptor(u32 offset, u32 square_stride = SQUARE_BYTES, u32 eight_line_stride = 8 * LINE_BYTES) {
  return make_descriptor(offset, square_stride, eight_line_stride, 1);
}
template <bool TRANSPOSED> constexpr u32 MMA_DEPTH_BYTES = MMA_DEPTH * (TRANSPOSED ? LINE_BYTES : sizeof(u16));

// For rows that lie 16 bytes apart, with the next eight elements of K `pitch` bytes further on.
INLINE u64 plain_descriptor(u32 offset, u32 pitch) { return make_descriptor(offset, pitch, 8 * VECTOR_BYTES, 0); }

// Only the low word changes, which spares the carry.
INLINE u64 advance(u64 descriptor, u32 bytes) {
  return descriptor >> 32 << 32 | static_cast<u32>(descriptor) + bytes / DESCRIPTOR_UNIT;
}

INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

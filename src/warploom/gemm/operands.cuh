// Where wgmma finds each operand of a step: in the ring as it arrived, or with a part of it in registers.
#pragma once
#include "gemm/gather.cuh"

using RingReader = Reader<Math, Weight>;
using Full = RingReader::Stage;

constexpr int LINE_MMAS = SLAB / MMA_DEPTH;  // wgmma takes 32 bytes of a line, of any dtype
constexpr int PART_BLOCKS = SWAPPED ? MMA_BLOCKS / PARTS : MMA_BLOCKS;

INLINE u64 half_line_descriptor(u32 offset) {
  constexpr u32 SWIZZLE_64_BYTES = 2;
  return make_descriptor(offset, 0, 8 * LINE_BYTES / 2, SWIZZLE_64_BYTES);
}

// An operand that comes through the ring in buffer B, from row `first_row` of its tile. Block b is 64 rows further on
// than block b - 1, except where it starts the weight's next part.
template <class B, u32 SLAB_BYTES, bool IS_TRANSPOSED, int ROW_BYTES = LINE_BYTES> struct RingOperand {
  static constexpr int ROW_MMAS = LINE_MMAS * ROW_BYTES / LINE_BYTES;
  int first_row = 0;

  static INLINE int line_of(int block) { return block / PART_BLOCKS * TILE_COLUMNS + block % PART_BLOCKS * MMA_ROWS; }
  INLINE u64 descriptor(const Full& slot, int step, int slab, int k, int block) const {
    const u32 start = B::OFFSET + first_row * ROW_BYTES;  // the same at every step
    const u64 first_slot = ROW_BYTES == LINE_BYTES ? slab_descriptor(start) : half_line_descriptor(start);
    const u32 depth = slab * SLAB_BYTES + k / ROW_MMAS * SLAB_BYTES / 2 + k % ROW_MMAS * MMA_DEPTH_BYTES<IS_TRANSPOSED>;
    return advance(advance(first_slot, slot.offset<B>() - B::OFFSET), depth + line_of(block) * ROW_BYTES);
  }
  INLINE int thread_line(int block) const {
    return first_row + line_of(block) + threadIdx.x / LANES % GROUP_WARPS * WARP_ROWS + patch_row();
  }
};
using RingX = RingOperand<X, X_SLAB_BYTES, false, PIECE_BYTES>;
using PlainWeight = RingOperand<Weight, WEIGHT_SLAB_BYTES, TRANSPOSED>;

// The next two have lines that span two slabs of x. `issue` multiplies one block by one such slab, `right(k)`.
#if WIDENED
// A byte with zeros above it is, as a 16-bit float, that many of the smallest subnormal. One multiply-add takes away
// the 128 that made it unsigned, and leaves the INT8 value exactly, but WIDENED_SHRINK times smaller.
constexpr float WIDENED_SHRINK = SAME<Element, f16> ? 0x1p9f : 0x1p6f;

INLINE u32 widen_pair(u16 bytes) {
  constexpr u32 APART = 0x4140, SIGNS = 0x00800080;
  constexpr u32 LARGEST_POWERS = SAME<Element, f16> ? 0x78007800 : 0x7f007f00;  // 2^15 and 2^127
  constexpr u32 OFFSETS = SAME<Element, f16> ? 0xb400b400 : 0xc000c000;         // -128 / WIDENED_SHRINK
  u32 pair = __byte_perm(bytes, 0, APART) ^ SIGNS;
  if constexpr (SAME<Element, f16>)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(LARGEST_POWERS), "r"(OFFSETS));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(LARGEST_POWERS), "r"(OFFSETS));
  return pair;
}

struct RingWeight : PlainWeight {
  template <class Sums, class Right>
  INLINE void issue(Sums& sums, const Full& slot, int slab, int block, Right right, bool accumulate) const {
    const u32 line = slot.offset<Weight>() + slab / 2 * WEIGHT_SLAB_BYTES + thread_line(block) * LINE_BYTES;
    u32 held[LINE_MMAS][4];
    UNROLL for (int k = 0; k < LINE_MMAS; k++) {
      const u32 at = line + ((slab % 2 * LINE_MMAS + k) ^ patch_row()) * VECTOR_BYTES + patch_column();
      UNROLL for (int i = 0; i < 4; i++)
        held[k][i] = widen_pair(shared_at<u16>(at + i % 2 * PATCH_HALF * LINE_BYTES + i / 2 * PATCH_COLUMNS));
    }
    UNROLL for (auto& words : held) pin(words);
    mma_begin();
    UNROLL for (int k = 0; k < LINE_MMAS; k++) mma(sums, held[k], right(k), accumulate || k);
    mma_commit();
    mma_wait<1>();  // which frees the registers of the products before these
  }
};
#elif TWO_FOUR
struct RingWeight : PlainWeight {
  template <class Sums, class Right>
  INLINE void issue(Sums& sums, const Full& slot, int slab, int block, Right right, bool accumulate) const {
    // Of each four lanes, lane j gives the places in columns 16j onward, and the selector picks two of the lanes.
    const int line = slab / 2 * PARTS * TILE_COLUMNS + thread_line(block);
    const u32 at = slot.offset<Places>() + line * PLACES_BYTES + slab % 2 * PLACES_BYTES / 2 + patch_column();
    u32 places[] = {shared_at<u16>(at) | u32{shared_at<u16>(at + PATCH_HALF * PLACES_BYTES)} << 16};
    pin(places);
    mma_begin();
    UNROLL for (int k = 0; k < 2; k++) {
      const u64 kept = descriptor(slot, 0, slab / 2, slab % 2 * 2 + k, block);
      (k ? mma_upper : mma_lower)(sums, kept, right(2 * k), places[0], accumulate || k);
    }
    mma_commit();
  }
};
#else
using RingWeight = PlainWeight;
#endif

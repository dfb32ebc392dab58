// B: INT8 that the consumers upcast in registers, and give to wgmma from there. A line spans two K blocks.
#pragma once
#include "gemm/policies/scaled_b.cuh"

template <class C> struct DequantisedB : DenseB<C, false, C::Tile::K_BLOCKS / 2, LINE_BYTES> {
  using DequantisedB::DenseB::DenseB;
  static constexpr bool THREADS_READ = true, HALF = SAME<typename C::Mma::Element, f16>;
  // A byte with zeros above it is, as a 16-bit float, that many of the smallest subnormal. One multiply-add takes away
  // the 128 that made it unsigned, and leaves the INT8 value exactly, but SHRINK times smaller.
  static constexpr float SHRINK = HALF ? 0x1p9f : 0x1p6f;

  static INLINE u32 upcast_pair(u16 bytes) {
    constexpr u32 APART = 0x4140, SIGNS = 0x00800080;
    constexpr u32 LARGEST_POWERS = HALF ? 0x78007800 : 0x7f007f00;  // 2^15 and 2^127
    constexpr u32 OFFSETS = HALF ? 0xb400b400 : 0xc000c000;         // -128 / SHRINK
    u32 pair = __byte_perm(bytes, 0, APART) ^ SIGNS;
    if constexpr (HALF) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(LARGEST_POWERS), "r"(OFFSETS));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(LARGEST_POWERS), "r"(OFFSETS));
    return pair;
  }

  struct Scales : RowScales<C> {
    INLINE float apply(float sum, int block, int i) const { return RowScales<C>::apply(sum, block, i) * SHRINK; }
  };

  INLINE void multiply_block(auto& acc, const Iteration& now, const auto& right, int k_block, int b, bool add) const {
    const u32 line = now.stage.offset<BTile>() + k_block / 2 * this->K_BLOCK_BYTES + this->thread_row(b) * LINE_BYTES;
    u32 held[K_BLOCK_MMAS][4];
    UNROLL for (int k = 0; k < K_BLOCK_MMAS; k++) {
      const u32 at = line + ((k_block % 2 * K_BLOCK_MMAS + k) ^ patch_row()) * VECTOR_BYTES + patch_column();
      UNROLL for (int i = 0; i < 4; i++)
        held[k][i] = upcast_pair(shared_at<u16>(at + i % 2 * PATCH_HALF * LINE_BYTES + i / 2 * PATCH_COLUMNS));
    }
    UNROLL for (auto& words : held) pin(words);
    mma_begin();
    UNROLL for (int k = 0; k < K_BLOCK_MMAS; k++) wgmma(acc, held[k], right.descriptor(now, k_block, k), add || k);
    mma_commit();
    mma_wait<1>();  // which frees the registers of the MMAs before these
  }
  INLINE void multiply(auto& acc, const Iteration& now, const auto& right) const {
    UNROLL for (int k_block = 0; k_block < C::Tile::K_BLOCKS; k_block++) UNROLL for (int b = 0; b < C::Mma::BLOCKS; b++)
      multiply_block(acc[b], now, right, k_block, b, now.accumulate || k_block);
  }
};

// What the weight-only formats share: the consumers dequantise B in registers, and give it to wgmma from there.
//
// A policy has the `Stored` bits that a thread needs of one K block, `read` to load them, and `dequantise`, which makes
// one of an MMA's four registers. A thread takes two neighbouring rows of B, and so has neighbouring results to store.
#pragma once
#include "gemm/policies/dense_b.cuh"

// Two 16-bit floats in a register.
template <class T> struct Pair {
  static constexpr bool HALF = SAME<T, f16>;
  static constexpr int MANTISSA_BITS = HALF ? 10 : 7, BIAS = HALF ? 15 : 127;

  static constexpr u32 twice(u32 bits) { return bits << 16 | bits; }
  static constexpr u32 power_of_two(int exponent) { return twice((exponent + BIAS) << MANTISSA_BITS); }
  static constexpr u32 SIGNS = 0x80008000;

  static INLINE u32 multiply(u32 a, u32 b) {
    if constexpr (HALF) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static INLINE u32 add(u32 a, u32 b) {
    if constexpr (HALF) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static INLINE u32 fma(u32 a, u32 b, u32 c) {
    if constexpr (HALF) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

// Unlike __byte_perm, a selector's nibble of 8 or more gives that byte's sign in all eight bits.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}
// word & mask | rest, which the compiler makes two instructions of when both are constants.
INLINE u32 mask_and_set(u32 word, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(rest));
  return word;
}

template <class C, class Loader> struct DequantisedB : Loader {
  using Loader::Loader;
  static constexpr bool DEQUANTISES = true;
  static constexpr int K_BLOCKS = C::Tile::K_BLOCKS, STEPS = C::Mma::BLOCKS * K_BLOCKS;
  // MMAs that are committed together. An iteration needs two such batches, to fill one's registers under the other.
  static constexpr int BATCH = STEPS == 1 ? 2 : XBATCH;

  // The first of the warp's sixteen rows in its first block.
  INLINE u32 warp_row() const { return this->first_row + threadIdx.x / LANES % GROUP_WARPS * WARP_ROWS; }

  // `behind_done` runs once the MMAs of the iteration before have ended.
  INLINE void multiply(auto& acc, const Iteration& now, const auto& right, auto behind_done) const {
    typename C::B::Stored first;
    self().read(first, now, 0, 0);
    multiply_from<0>(first, acc, now, right, behind_done);
  }

 private:
  INLINE const auto& self() const { return static_cast<const C::B&>(*this); }

  // No loop, which the compiler may leave rolled: a batch would then overwrite the registers of the one in flight.
  template <int STEP> INLINE void multiply_from(auto stored, auto& acc, const Iteration& now, const auto& right,
                                                auto behind_done) const {
    constexpr int BLOCK = STEP / K_BLOCKS, K_BLOCK = STEP % K_BLOCKS;
    auto next = stored;
    if constexpr (STEP + 1 < STEPS) self().read(next, now, (STEP + 1) / K_BLOCKS, (STEP + 1) % K_BLOCKS);
    const auto batch = [&](int first) {
      u32 held[BATCH][4];
      UNROLL for (int k = 0; k < BATCH; k++) UNROLL for (int i = 0; i < 4; i++)
        held[k][i] = self().dequantise(stored, first + k, i);
      UNROLL for (auto& words : held) pin(words);
      mma_begin();
      UNROLL for (int k = first; k < first + BATCH; k++)
        wgmma(acc[BLOCK], held[k - first], right.descriptor(now, K_BLOCK, k), now.accumulate || K_BLOCK || k);
      mma_commit();
      mma_wait<1>();  // which frees the registers of the batch before
    };
    batch(0);
    if constexpr (STEP == 0) behind_done();
    else if constexpr (STEP == STEPS - 2 && XFLIGHT) compute_by_here(now.index);
    if constexpr (BATCH < K_BLOCK_MMAS) batch(BATCH);
    if constexpr (STEP + 1 < STEPS) multiply_from<STEP + 1>(next, acc, now, right, behind_done);
  }
};

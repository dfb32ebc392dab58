// Arithmetic on two 16-bit floats in a register, and the bit operations that make them out of narrower values.
#pragma once
#include "include/types.cuh"

template <class T> struct Pair {
  static constexpr bool HALF = SAME<T, f16>;
  static constexpr int MANTISSA_BITS = HALF ? 10 : 7, BIAS = HALF ? 15 : 127, SIGN_BIT = 15;
  static constexpr u32 SIGNS = 0x80008000;

  static constexpr u32 twice(u32 bits) { return bits << 16 | bits; }
  static constexpr u32 power_of_two(int exponent) { return twice((exponent + BIAS) << MANTISSA_BITS); }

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

// word & mask | rest, of which the compiler makes two instructions when both are constants.
INLINE u32 mask_and_set(u32 word, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(rest));
  return word;
}

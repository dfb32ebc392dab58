// B: MXFP4. A weight is an e2m1 value times its group's power of two.
#pragma once
#include "gemm/policies/four_bit_b.cuh"

template <class C, int GROUP, class Scale, bool ZEROS> struct Mxfp4B : FourBitB<C, GROUP, Scale, ZEROS> {
  using Mxfp4B::FourBitB::FourBitB;
  using P = Pair<typename C::Mma::Element>;
  static constexpr auto SCALE_TERMS = ScaleTerms::ONE;

  static INLINE u32 moved(u32 word, int from, int to) { return to < from ? word >> (from - to) : word << (to - from); }

  // With its mantissa in place, only the exponent's bias differs.
  static INLINE u32 upcast(const auto& stored, int k, int i) {
    constexpr int E2M1_BIAS = 1, E2M1_SIGN_BIT = 3, PLACE = P::MANTISSA_BITS - 1;
    const u32 word = stored.words[k], signs = moved(word, NIBBLE * i + E2M1_SIGN_BIT, P::SIGN_BIT) & P::SIGNS;
    const u32 bits = mask_and_set(moved(word, NIBBLE * i, PLACE), P::twice(0x7 << PLACE), signs);
    return P::multiply(bits, P::power_of_two(P::BIAS - E2M1_BIAS));
  }
  // e8m0 is bf16's exponent.
  static INLINE float scale(const auto& stored, int k, int row) {
    return Pack<bf16, 2>{Mxfp4B::spread_byte(stored.group(k).scales, row) << Pair<bf16>::MANTISSA_BITS}[0];
  }
};

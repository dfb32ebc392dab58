// B: MXFP4. A weight is an e2m1 value times its group's power of two.
#pragma once
#include "gemm/policies/four_bit_b.cuh"

template <class C, int GROUP, class Scale, bool ZEROS> struct Mxfp4B : FourBitB<C, GROUP, Scale, ZEROS> {
  using Mxfp4B::FourBitB::FourBitB;
  using Element = C::Mma::Element;
  using P = Pair<Element>;

  static INLINE u32 moved(u32 word, int from, int to) { return to < from ? word >> (from - to) : word << (to - from); }

  static INLINE u32 dequantise(const auto& stored, int k, int i) {
    // With its mantissa in place, only the exponent's bias differs.
    constexpr int E2M1_BIAS = 1, SIGN_BIT = 3, PLACE = P::MANTISSA_BITS - 1;
    const u32 word = stored.words[k], signs = moved(word, 4 * i + SIGN_BIT, 15) & P::SIGNS;
    const u32 bits = mask_and_set(moved(word, 4 * i, PLACE), P::twice(0x7 << PLACE), signs);
    const u32 value = P::multiply(bits, P::power_of_two(P::BIAS - E2M1_BIAS));
    // e8m0 is bf16's exponent.
    const Pack<bf16, 2> scale{Mxfp4B::spread_byte(stored.group(k).scales[0], i % 2) << Pair<bf16>::MANTISSA_BITS};
    return P::multiply(value, P::HALF ? narrow_pair<Element>(scale[0], scale[0]) : scale.words[0]);
  }
};

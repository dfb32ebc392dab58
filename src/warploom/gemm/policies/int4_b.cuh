// B: INT4. A weight is (value - zero) * scale.
#pragma once
#include "gemm/policies/four_bit_b.cuh"

template <class C, int GROUP, class Scale, bool ZEROS> struct Int4B : FourBitB<C, GROUP, Scale, ZEROS> {
  using Int4B::FourBitB::FourBitB;
  using P = Pair<typename C::Mma::Element>;
  static constexpr auto SCALE_TERMS = SAME<Scale, typename C::Mma::Element> ? ScaleTerms::ONE : ScaleTerms::TWO;
  static constexpr int SYMMETRIC_ZERO = 8;
  // A byte holds a nibble of each row, and the second row's is upcast where it lies. bf16's mantissa is too short for
  // that but as a subnormal, which then comes out 2^SHRINK times too small.
  static constexpr int SHRINK = P::HALF ? 0 : 2;

  static INLINE u32 upcast(const auto& stored, int k, int i) {
    const int row = i % 2, place = NIBBLE * row;
    const u32 bytes = stored.words[k] >> i / 2 * 2 * NIBBLE, mask = P::twice(0xf << place);
    const u32 zero = ZEROS ? Int4B::spread_byte(stored.group(k).zeros, row) : P::twice(SYMMETRIC_ZERO);
    if (row && SHRINK) {
      const u32 offset = P::multiply(zero << place, P::SIGNS | P::power_of_two(P::BIAS));
      return P::fma(bytes & mask, P::power_of_two(P::BIAS), offset);
    }
    // Under the exponent at which its lowest bit counts one, a nibble is that power of two plus its value.
    const u32 power = P::power_of_two(P::MANTISSA_BITS - place);
    return P::add(mask_and_set(bytes, mask, power), (zero << place) + (P::SIGNS | power));
  }
  static INLINE float scale(const auto& stored, int k, int row) {
    return stored.group(k).scales[row] * (1 << row * SHRINK);
  }
};

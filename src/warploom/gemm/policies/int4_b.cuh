// B: INT4. A weight is (value - zero) * scale, of which the difference is exact and the product is rounded once.
#pragma once
#include "gemm/policies/four_bit_b.cuh"

template <class C, int GROUP, class Scale, bool ZEROS> struct Int4B : FourBitB<C, GROUP, Scale, ZEROS> {
  using Int4B::FourBitB::FourBitB;
  using Element = C::Mma::Element;
  using P = Pair<Element>;
  static constexpr int SYMMETRIC_ZERO = 8;

  static INLINE u32 dequantise(const auto& stored, int k, int i) {
    const int row = i % 2;
    const auto& group = stored.group(k);
    // Under the exponent at which its lowest bit counts one, a nibble is that power of two plus its value. fp16 has
    // room for the second row's where it lies, which spares a shift.
    const int place = P::HALF ? 4 * row : 0;
    const u32 power = P::power_of_two(P::MANTISSA_BITS - place);
    const u32 zero = ZEROS ? Int4B::spread_byte(group.zeros, row) : P::twice(SYMMETRIC_ZERO);
    const u32 biased = mask_and_set(stored.words[k] >> (4 * i - place), P::twice(0xf << place), power);
    const u32 value = P::add(biased, (zero << place) + (P::SIGNS | power));
    if constexpr (SAME<Scale, Element>) {
      return P::multiply(value, permute_bytes(group.scales[0], 0, row ? 0x3232 : 0x1010));
    } else {
      // A scale that A's type cannot hold is the sum of two that it can.
      Pack<Scale, 2> both;
      UNROLL for (int word = 0; word < sizeof(Scale) / 2; word++) both.words[word] = group.scales[word];
      const float scale = both[row];
      const u32 high = narrow_pair<Element>(scale, scale);
      const float rest = scale - Pack<Element, 2>{high}[0];
      return P::fma(value, high, P::multiply(value, narrow_pair<Element>(rest, rest)));
    }
  }
};

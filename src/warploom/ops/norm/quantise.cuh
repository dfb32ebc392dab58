// A vector of activations in eight bits: INT8 or FP8, as the largest value says.
#pragma once
#include "include/types.cuh"

template <int LIMIT> class RowScale {
  static constexpr float SMALLEST = 0x1p-126f;  // whose reciprocal is finite
  static constexpr int INT8_LIMIT = 127;

  // Correctly rounded, after one step of Newton's.
  INLINE float divide(float dividend) const {
    const float quotient = dividend * reciprocal;
    return fmaf(fmaf(-quotient, value, dividend), reciprocal, quotient);
  }

  // In the low two bytes.
  static INLINE u32 narrow_two(float low, float high) {
    if constexpr (LIMIT == INT8_LIMIT) {
      constexpr float WHOLE = 0x1.8p23f;  // beside which an ulp is 1, so the sum's low byte is the rounded value
      constexpr u32 LOW_BYTES = 0x0040;
      return __byte_perm(__float_as_uint(low + WHOLE), __float_as_uint(high + WHOLE), LOW_BYTES);
    } else {
      u16 pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
      return pair;
    }
  }

 public:
  const float value, reciprocal;

  // An infinite amax gives NaN. INT8 has none of its own, and the row's sums would come out as infinities.
  INLINE explicit RowScale(float amax) : value(fmaf(amax, 0, maximum(amax / LIMIT, SMALLEST))), reciprocal(1 / value) {}

  template <class Values> INLINE uint2 narrow(const Values& x) const {
    constexpr u32 LOW_HALVES = 0x5410;
    const auto two = [&](int i) { return narrow_two(divide(x[i]), divide(x[i + 1])); };
    return {__byte_perm(two(0), two(2), LOW_HALVES), __byte_perm(two(4), two(6), LOW_HALVES)};
  }
};

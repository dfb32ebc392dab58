// RMSNorm and LayerNorm in fp32, for the stand-alone kernel and for those that fuse a norm.
#pragma once
#include "include/groups.cuh"

INLINE float warp_sum(float value) { return ThisWarp().sum(value); }

struct Moments { float mean, inverse_deviation; };

// By the THREADS threads that `total` sums over, in one pass. `load(b, column)` gives vector b of a thread's batch.
// For LayerNorm each thread sums distances from a value of its own, so that a huge mean cancels nothing.
template <int THREADS, int BATCH, bool WHOLE_VECTORS, class Norm, class Load, class Total>
INLINE Moments row_moments(const Norm& norm, int width, int thread, Load load, Total total) {
  constexpr int SWEEP = THREADS * VECTOR;
  const int first = thread * VECTOR;
  float pivot = 0, count = 0, sum = 0, squares = 0;
  ROLLED for (int column = first; column < width; column += BATCH * SWEEP) {
    decltype(load(0, 0)) values[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++) values[b] = load(b, column + b * SWEEP);
    if (Norm::CENTRE && column == first) pivot = values[0][0];
    UNROLL for (int b = 0; b < BATCH; b++) {
      const int left = width - column - b * SWEEP;
      if (left <= 0) break;
      count += min(left, VECTOR);
      UNROLL for (int i = 0; i < VECTOR; i++) {
        const float distance = WHOLE_VECTORS || i < left ? values[b][i] - pivot : 0;
        sum += distance;
        squares += distance * distance;
      }
    }
  }
  const float share = __fdividef(1, width);
  float mean = 0;
  if constexpr (Norm::CENTRE) {
    mean = total(sum + count * pivot) * share;
    const float shift = pivot - mean;
    squares += shift * (2 * sum + count * shift);
  }
  return {mean, rsqrtf(total(squares) * share + norm.eps)};
}

template <class Weight, class Bias> struct Affine {
  Weight weight;
  Bias bias;
};

// A norm's weight and bias, where it has them, for one vector of columns. `load(view, is_bias)` fetches either.
template <class Norm, class Load> INLINE auto load_affine(const Norm& norm, Load load) {
  auto weight = [&] {
    if constexpr (Norm::HAS_WEIGHT) return load(norm.weight, false);
    else return 0;
  }();
  auto bias = [&] {
    if constexpr (Norm::HAS_BIAS) return load(norm.bias, true);
    else return 0;
  }();
  return Affine<decltype(weight), decltype(bias)>{weight, bias};
}

// Narrows only after normalising: an intermediate could overflow fp16. Zeros stand where `left` columns have run out.
template <class T, class Norm, class Values, class Factors>
INLINE Pack<T, VECTOR> normalise(const Norm& norm, const Values& x, const Factors& affine, Moments moments, int left) {
  float y[VECTOR];
  UNROLL for (int i = 0; i < VECTOR; i++) {
    float gain = 1;
    if constexpr (Norm::HAS_WEIGHT) gain = affine.weight[i];
    y[i] = Norm::CENTRE ? (x[i] - moments.mean) * moments.inverse_deviation * gain
                        : x[i] * moments.inverse_deviation * (gain + norm.offset);
    if constexpr (Norm::HAS_BIAS) y[i] += affine.bias[i];
    if (i >= left) y[i] = 0;
  }
  Pack<T, VECTOR> result;
  UNROLL for (int i = 0; i < VECTOR / 2; i++) result.words[i] = narrow_pair<T>(y[2 * i], y[2 * i + 1]);
  return result;
}

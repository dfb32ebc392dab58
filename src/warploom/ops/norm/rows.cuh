// ROW_WARPS warps normalise, or merely pack, each row of x into a dense row of `pitch` elements. A row that fits in
// their registers (ONE_BATCH) costs a single trip to memory; a longer one is read again for each pass. With an
// OUT_LIMIT, the row is then scaled to that and stored in eight bits. With an addend, that is added to it, and the
// sum may go through the next RMSNorm too.
#pragma once
#include "include/norm.cuh"
#include "include/view.cuh"
#include "ops/norm/quantise.cuh"

constexpr int ROW_THREADS = ROW_WARPS * LANES, SWEEP = ROW_THREADS * VECTOR;

// Leaves x as it is.
struct NoNorm {
  static constexpr bool CENTRE = false, HAS_WEIGHT = false, HAS_BIAS = false;
  static constexpr float offset = 0;
};

// A block with several warps to a row has only that row.
template <class Op> INLINE float over_row(float value) {
  value = ThisWarp().reduce<Op>(value);
  if constexpr (ROW_WARPS > 1) {
    __shared__ float sums[ROW_WARPS];
    if (lane_index() == 0) sums[threadIdx.x / LANES] = value;
    __syncthreads();
    value = ThisWarp().reduce<Op>(lane_index() < ROW_WARPS ? sums[lane_index()] : Op::identity());
    __syncthreads();
  }
  return value;
}

INLINE void write_vector(Element* row, int column, int pitch, const Pack<Element, VECTOR>& values) {
  if constexpr (OUT_VECTORS) {
    *reinterpret_cast<Pack<Element, VECTOR>*>(row + column) = values;
  } else {
    UNROLL for (int i = 0; i < VECTOR; i++)
      if (column + i < pitch) row[column + i] = narrow<Element>(values[i]);
  }
}

// Gives `use` the start and the index of each row of `out` that a row of x goes to.
template <class A, class Use> INLINE void each_copy(const A& a, int row, const int* places, Use use) {
  if constexpr (PRESENT<decltype(a.places)>) {
    if (!places) places = a.places + row * a.copies;
    ROLLED for (int copy = 0; copy < a.copies; copy++)
      if (const int place = places[copy]; place >= 0) use(a.out + i64{place} * a.pitch, place);
  } else {
    use(a.out + i64{row} * a.pitch, row);
  }
}

template <class Norm> INLINE auto affine_at(const Norm& norm, int column, int width) {
  return load_affine(norm, [&](const auto& view, bool) { return load_vector(view, view.data, column, width); });
}

// A vector of the addend, the factor of its sum, and the next norm's parameters there; or nothing.
template <class A> INLINE auto load_addend(const A& a, int row, int column) {
  if constexpr (PRESENT<decltype(a.addend)>) {
    auto values = load_vector(a.addend, row_start(a.addend, row), column, a.width);
    auto next = [&] {
      if constexpr (PRESENT<decltype(a.next_norm)>) return affine_at(a.next_norm, column, a.width);
      else return Absent{};
    }();
    using Values = decltype(values);
    using Next = decltype(next);
    struct { Values values; Next next; float factor; } addend{values, next, 1};
    if constexpr (PRESENT<decltype(a.factor)>) addend.factor = widen(*a.factor);
    return addend;
  } else {
    return Absent{};
  }
}

template <class Addend> INLINE Pack<Element, VECTOR> plus(Pack<Element, VECTOR> x, const Addend& addend) {
  if constexpr (PRESENT<Addend>) {
    const auto sum = [&](int i) { return (x[i] + addend.values[i]) * addend.factor; };
    UNROLL for (int i = 0; i < VECTOR / 2; i++) x.words[i] = narrow_pair<Element>(sum(2 * i), sum(2 * i + 1));
  }
  return x;
}

template <int LIMIT = OUT_LIMIT, class A, class Norm>
INLINE void process_row(const A& a, const Norm& norm, int row, int thread, const int* places) {
  const auto start = row_start(a.x, row);
  if (!NORMALISE && a.width == 0)
    return each_copy(a, row, places, [&](auto* out, int place) {
      if constexpr (LIMIT > 0) a.scales[place] = 0, *reinterpret_cast<uint4*>(out) = {};
      else write_vector(out, 0, a.pitch, {});
    });
  const auto x_at = [&](int column) { return load_vector(a.x, start, column, a.width); };
  decltype(x_at(0)) values[BATCH];
  decltype(affine_at(norm, 0, 0)) affine[BATCH];
  decltype(load_addend(a, 0, 0)) addends[BATCH];
  const auto load_batch = [&](int first) {
    UNROLL for (int b = 0; b < BATCH; b++) {
      values[b] = x_at(first + b * SWEEP);
      affine[b] = affine_at(norm, first + b * SWEEP, a.width);
      addends[b] = load_addend(a, row, first + b * SWEEP);
    }
  };

  if (ONE_BATCH) load_batch(thread * VECTOR);
  Moments moments{0, 1};
  if constexpr (NORMALISE) {
    const auto vector = [&](int b, int column) { return ONE_BATCH ? values[b] : x_at(column); };
    moments = row_moments<ROW_THREADS, BATCH, XView::VECTORS>(norm, a.width, thread, vector, over_row<Sum>);
  }
  const auto each_result = [&](auto use) {
    ROLLED for (int first = thread * VECTOR; first < a.width; first += BATCH * SWEEP) {
      if (!ONE_BATCH) load_batch(first);
      UNROLL for (int b = 0; b < BATCH; b++) {
        const int column = first + b * SWEEP, left = XView::VECTORS ? VECTOR : a.width - column;
        if (column < a.width)
          use(column, plus(normalise<Element>(norm, values[b], affine[b], moments, left), addends[b]), addends[b]);
      }
      if (ONE_BATCH) break;
    }
  };
  if constexpr (LIMIT > 0) {
    float amax = 0;
    each_result([&](int, const auto& result, const auto&) {
      UNROLL for (int i = 0; i < VECTOR; i++) amax = maximum(amax, fabsf(result[i]));
    });
    const RowScale<LIMIT> scale(over_row<Max>(amax));
    each_copy(a, row, places, [&](auto* out, int place) {
      each_result([&](int at, const auto& result, const auto&) {
        *reinterpret_cast<uint2*>(out + at) = scale.narrow(result);
      });
      if (thread == 0) a.scales[place] = scale.value;
      if (thread == 0 && a.pitch - a.width >= VECTOR) *reinterpret_cast<uint2*>(out + a.pitch - VECTOR) = {};
    });
  } else if constexpr (PRESENT<decltype(a.next_norm)>) {
    float squares = 0;
    each_result([&](int column, const auto& sum, const auto&) {
      UNROLL for (int i = 0; i < VECTOR; i++) squares += OUT_VECTORS || column + i < a.width ? sum[i] * sum[i] : 0;
    });
    const Moments next{0, rsqrtf(over_row<Sum>(squares) * __fdividef(1, a.width) + a.next_norm.eps)};
    const i64 offset = i64{row} * a.pitch;
    each_result([&](int column, const auto& sum, const auto& addend) {
      write_vector(a.out + offset, column, a.pitch, sum);
      write_vector(a.normed + offset, column, a.pitch, normalise<Element>(a.next_norm, sum, addend.next, next, VECTOR));
    });
  } else {
    each_copy(a, row, places, [&](auto* out, int) {
      each_result([&](int column, const auto& result, const auto&) { write_vector(out, column, a.pitch, result); });
    });
  }
}

// places: the row's, if the caller has them nearer than the arguments do.
template <class A> INLINE void process_row(const A& a, int row, int thread, const int* places = nullptr) {
  if constexpr (NORMALISE) process_row(a, a.norm, row, thread, places);
  else process_row(a, NoNorm{}, row, thread, places);
}

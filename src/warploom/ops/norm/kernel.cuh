// One warp normalises, or merely packs, one row of x into a dense row of `pitch` elements.
#include "include/norm.cuh"

constexpr int SWEEP = LANES * VECTOR;

template <class A> INLINE void write_vector(const A& a, Element* row, int column, const Pack<Element, VECTOR>& values) {
  if constexpr (OUT_VECTORS) {
    *reinterpret_cast<Pack<Element, VECTOR>*>(row + column) = values;
  } else {
    UNROLL for (int i = 0; i < VECTOR; i++)
      if (column + i < a.pitch) row[column + i] = narrow<Element>(values[i]);
  }
}

// With no norm, the moments and factors below are the identity.
struct NoNorm {
  static constexpr bool CENTRE = false, HAS_WEIGHT = false, HAS_BIAS = false;
  static constexpr float offset = 0;
};

template <class A> INLINE void process_row(const A& a, int row) {
  const auto& norm = [&]() -> decltype(auto) {
    if constexpr (NORMALISE) return (a.norm);
    else return NoNorm{};
  }();
  prefetch_affine(norm, a.width, blockIdx.x * blockDim.x + threadIdx.x, min(gridDim.x, LANES) * blockDim.x);
  wait_for_previous_kernel();
  if (row >= a.rows) return;
  Moments moments{0, 1};
  if constexpr (NORMALISE) moments = row_moments<BATCH>(norm, a.x, row, a.width);

  const auto start = row_start(a.x, row);
  Element* const out = a.out + static_cast<i64>(row) * a.pitch;
  if (a.width == 0 && lane_index() == 0) write_vector(a, out, 0, {});
  ROLLED for (int first = lane_index() * VECTOR; first < a.width; first += BATCH * SWEEP) {
    Loaded<VECTOR, XView> values[BATCH];
    decltype(load_affine(norm, 0, 0)) affine[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++) {
      values[b] = load_vector(a.x, start, first + b * SWEEP, a.width);
      affine[b] = load_affine(norm, first + b * SWEEP, a.width);
    }
    UNROLL for (int b = 0; b < BATCH; b++) {
      const int column = first + b * SWEEP, left = XView::VECTORS ? VECTOR : a.width - column;
      if (column < a.width) write_vector(a, out, column, normalise<Element>(norm, values[b], affine[b], moments, left));
    }
  }
}

extern "C" __global__ __launch_bounds__(WARPS * LANES) void normalise_rows(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  process_row(a, blockIdx.x * WARPS + warp_index());
}

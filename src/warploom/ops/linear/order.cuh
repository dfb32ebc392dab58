// A block gathers one row of x. The row goes through shared memory, where scattered reads cost least.
#include "include/shared.cuh"
#include "include/sync/pdl.cuh"
#include "include/view.cuh"

constexpr int NO_EXPERT = -1;

// The table's tiles are in the order of their rows: see gemm/policies/grouped.cuh.
template <class A> INLINE int expert_of(const A& a, int row) {
  if constexpr (PRESENT<decltype(a.row_tiles)>) {
    const int4* const table = reinterpret_cast<const int4*>(a.row_tiles);
    for (int first = 1, last = table[0].x; first <= last;) {
      const int middle = (first + last) / 2;
      const auto [expert, begin, end, band] = table[middle];
      if (row < begin) last = middle - 1;
      else if (row >= end) first = middle + 1;
      else return expert;
    }
    return NO_EXPERT;
  } else {
    return 0;
  }
}

template <class T, int N> struct alignas(VECTOR_BYTES) Run { T items[N]; };

extern "C" __global__ __launch_bounds__(MOST_THREADS) void gather_columns(const __grid_constant__ Arguments a) {
  const int row = blockIdx.x, first = threadIdx.x * VECTOR, sweep = blockDim.x * VECTOR;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int expert = expert_of(a, row);
  if (expert == NO_EXPERT) return;

  const auto start = row_start(a.x, row);
  Element* const staged = &shared_at<Element>(0);
  if constexpr (STAGED) {
    if constexpr (XView::VECTORS) {
      for (int column = first; column < a.width; column += sweep)
        *reinterpret_cast<uint4*>(staged + column) = *reinterpret_cast<const uint4*>(start + column);
    } else {
      for (int column = threadIdx.x; column < a.width; column += blockDim.x) staged[column] = *element(a.x, start, column);
    }
    __syncthreads();
  }
  for (int column = first; column < a.depth; column += sweep) {
    const auto sources = *reinterpret_cast<const Run<u32, VECTOR>*>(a.order + i64{expert} * a.depth + column);
    Run<Element, VECTOR> values{};
    UNROLL for (int i = 0; i < VECTOR; i++)
      if (const u32 source = sources.items[i]; source < a.width)
        values.items[i] = STAGED ? staged[source] : *element(a.x, start, source);
    *reinterpret_cast<Run<Element, VECTOR>*>(a.out + i64{row} * a.depth + column) = values;
  }
}

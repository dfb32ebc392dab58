// The norm as a kernel of its own.
#include "ops/norm/rows.cuh"

// A layer's gain is the one input that comes from DRAM, and a decoding step waits for this kernel.
template <class A> INLINE void prefetch_gain(const A& a, int thread) {
  if constexpr (PRESENT<decltype(a.addend)>) if constexpr (decltype(a.norm)::HAS_WEIGHT)
    if (blockIdx.x == 0) ROLLED for (int at = thread * VECTOR; at < a.width; at += SWEEP) prefetch(a.norm.weight, 0, at);
}

extern "C" __global__ __launch_bounds__(BLOCK_ROWS * ROW_THREADS)
void normalise_rows(const __grid_constant__ Arguments a) {
  const int row = blockIdx.x * BLOCK_ROWS + warp_index() / ROW_WARPS, thread = threadIdx.x % ROW_THREADS;
  let_next_kernel_start();
  prefetch_gain(a, thread);
  wait_for_previous_kernel();
  if (row < a.rows) process_row(a, row, thread);
}

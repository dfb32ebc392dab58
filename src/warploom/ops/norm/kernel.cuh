// The norm as a kernel of its own.
#include "ops/norm/rows.cuh"

// A layer's gains are the only inputs that come from DRAM, and a decoding step waits for this kernel.
template <class Norm> INLINE void prefetch_gain(const Norm& norm, int width, int thread) {
  if constexpr (PRESENT<decltype(Arguments::addend)> && PRESENT<Norm>) if constexpr (Norm::HAS_WEIGHT)
    if (blockIdx.x == 0) ROLLED for (int at = thread * VECTOR; at < width; at += SWEEP) prefetch(norm.weight, 0, at);
}

extern "C" __global__ __launch_bounds__(BLOCK_ROWS * ROW_THREADS)
void normalise_rows(const __grid_constant__ Arguments a) {
  const int row = blockIdx.x * BLOCK_ROWS + warp_index() / ROW_WARPS, thread = threadIdx.x % ROW_THREADS;
  let_next_kernel_start();
  prefetch_gain(a.norm, a.width, thread), prefetch_gain(a.next_norm, a.width, thread);
  wait_for_previous_kernel();
  if (row < a.rows) process_row(a, row, thread);
}

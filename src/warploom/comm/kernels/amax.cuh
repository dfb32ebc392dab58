// The largest finite magnitude in each block's span, for the all-reduce that follows on the same grid to scale by.
#include "comm/kernels/reducer.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void amax(const __grid_constant__ Arguments a) {
  const Span span = Span{a.output, 0, a.bytes}.partition(blockIdx.x, gridDim.x, a.grain);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const float amax = finite_amax(a, span);
  if (threadIdx.x == 0) Workspace(a, a.rank).control().block_amax[blockIdx.x] = amax;
}

// Clears the buffers of h, and writes a packed batch's table. That comes as arguments, which a captured graph keeps.
#include "include/threads.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) lstm_prepare(const __grid_constant__ Arguments a) {
  const i64 index = i64{blockIdx.x} * THREADS + threadIdx.x;
  wait_for_previous_kernel();
  if (index < a.vectors) reinterpret_cast<uint4*>(a.exchange)[index] = {};
  if (index < a.count) a.starts[index] = a.values[index];
}

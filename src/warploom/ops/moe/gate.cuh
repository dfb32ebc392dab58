// The gate, where its inputs alternate and so cannot be two parts of the GEMM's tile. A thread makes one vector.
#include "include/threads.cuh"

extern "C" __global__ __launch_bounds__(THREADS)
void gate_pairs(const __grid_constant__ Arguments a) {
  const i64 index = i64{blockIdx.x} * THREADS + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index >= a.vectors) return;

  const auto pairs = reinterpret_cast<const Pack<Element, 2 * VECTOR>*>(a.pairs)[index];
  const auto gated = [&](int i) {
    const float sums[] = {pairs[2 * i], pairs[2 * i + 1]};
    return Program::Operands<1>{}.finish(a, sums, 0);
  };
  Pack<Element, VECTOR> result;
  UNROLL for (int i = 0; i < VECTOR / 2; i++) result.words[i] = narrow_pair<Element>(gated(2 * i), gated(2 * i + 1));
  reinterpret_cast<Pack<Element, VECTOR>*>(a.out)[index] = result;
}

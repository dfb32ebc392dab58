// Adds a tensor's words to a checksum, as api.py defines. Integers add up to the same bits in any order.
#include "include/splitmix.cuh"
#include "include/threads.cuh"

constexpr int VECTOR_WORDS = VECTOR_BYTES / sizeof(u64), BATCH = 4;

struct alignas(VECTOR_BYTES) Words {
  u64 at[VECTOR_WORDS];
};

extern "C" __global__ __launch_bounds__(THREADS) void add_words(const __grid_constant__ Arguments a) {
  __shared__ u64 warp_sums[THREADS / LANES];
  const i64 vectors = a.count / VECTOR_WORDS, sweep = i64{gridDim.x} * THREADS;
  let_next_kernel_start();
  wait_for_previous_kernel();
  u64 sum = 0;
  ROLLED for (i64 start = blockIdx.x * THREADS + threadIdx.x; start < vectors; start += BATCH * sweep) {
    Words words[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++)
      words[b] = reinterpret_cast<const Words*>(a.words)[min(start + b * sweep, vectors - 1)];
    UNROLL for (int b = 0; b < BATCH; b++) UNROLL for (int i = 0; i < VECTOR_WORDS; i++) {
      const i64 vector = start + b * sweep;
      const u64 mixed = splitmix(words[b].at[i], a.first + vector * VECTOR_WORDS + i);
      sum += vector < vectors ? mixed : 0;
    }
  }
  UNROLL for (int reach = LANES / 2; reach; reach /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, reach);
  if (lane_index() == 0) warp_sums[threadIdx.x / LANES] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / LANES; warp++) sum += warp_sums[warp];
    if (sum) atomicAdd(reinterpret_cast<u64*>(a.total), sum);
  }
}

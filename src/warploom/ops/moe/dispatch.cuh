// For a few tokens, all that lies between the router's logits and the first GEMM. Every block routes every token, which
// is quicker than hearing from another. Block t then normalises token t into its experts' rows, and the blocks that have
// no token start to bring the chosen weights to L2.
#include "include/copy/tma.cuh"
#include "ops/moe/routing.cuh"
#include "ops/moe/tiles.cuh"
#include "ops/norm/rows.cuh"

// The beginning of each of their rows, which is what the GEMM's blocks read first.
INLINE void prefetch_weights(const Arguments& a, const int* experts) {
  const int pairs = a.rows * a.copies, blocks = gridDim.x - a.rows;
  ROLLED for (int item = threadIdx.x * blocks + blockIdx.x - a.rows; item < pairs * a.first.rows;
              item += ROW_THREADS * blocks) {
    const int expert = experts[item / a.first.rows], row = item % a.first.rows;
    const u8* const start = a.first.data + expert * a.first.expert_pitch + row * a.first.pitch;
    if (expert != SKIPPED) Bytes{start, static_cast<u32>(a.first.bytes)}.prefetch();
  }
}

extern "C" __global__ __launch_bounds__(ROW_THREADS, 2)
void dispatch_tokens(const __grid_constant__ Arguments a) {
  __shared__ int experts[ROW_THREADS], first_rows[ROW_THREADS];  // of each pair, and of each expert
  __shared__ u32 members[ROW_THREADS];                           // of each expert: a bit for each token
  const int own = blockIdx.x, thread = threadIdx.x;
  const Router router(a.routing);
  members[thread] = 0;
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  ROLLED for (int token = warp_index(); token < a.rows; token += ROW_WARPS)
    router.choose(a.logits, token, [&](int place, int expert, float weight) {
      const int pair = token * a.copies + place;
      experts[pair] = expert;
      if (expert != SKIPPED) atomicOr(&members[expert], 1u << token);
      if (token == own) a.weights[pair] = weight;
    });
  __syncthreads();
  if (own >= a.rows) return prefetch_weights(a, experts);

  const int rows = __popc(members[thread]), end = scan(rows, [](int x, int y) { return x + y; }).through;
  first_rows[thread] = end - rows;
  write_tiles(a, end - rows, end);  // whose scan has the barrier that first_rows needs
  if (const int pair = own * a.copies + thread; thread < a.copies) {
    const int expert = experts[pair];
    a.places[pair] = expert == SKIPPED ? SKIPPED : first_rows[expert] + __popc(members[expert] & (1u << own) - 1);
  }
  __syncthreads();
  process_row(a, own, thread);
}

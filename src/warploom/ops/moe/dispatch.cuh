// For a few tokens, all that comes before the first GEMM. Every block routes every token, which is quicker than hearing
// from another. The first then writes the table of tiles, each of the next normalises a token into its experts' rows,
// and the rest start to bring the chosen weights to L2.
#include "include/copy/tma.cuh"
#include "ops/moe/projection.cuh"
#include "ops/moe/routing.cuh"
#include "ops/moe/tiles.cuh"
#include "ops/norm/rows.cuh"

// The beginning of each of their rows, which is what the GEMM's blocks read first.
INLINE void prefetch_weights(const Arguments& a, const i16* experts, int block, int blocks) {
  const FirstBytes& first = a.first;
  const int items = first.bytes ? a.rows * a.copies * first.rows : 0;
  ROLLED for (int item = threadIdx.x * blocks + block; item < items; item += ROW_THREADS * blocks) {
    const int expert = experts[item / first.rows], row = item % first.rows;
    const u8* const start = first.data + expert * first.expert_pitch + row * first.pitch;
    if (expert != SKIPPED) Bytes{start, static_cast<u32>(first.bytes)}.prefetch();
  }
}

template <class A> INLINE auto logits_of(const A& a) {
  if constexpr (PRESENT<decltype(a.logits)>) return StoredLogits<decltype(a.logits)>{a.logits};
  else return Projection<A>(a);
}

extern "C" __global__ __maxnreg__(REGISTERS) void dispatch_tokens(const __grid_constant__ Arguments a) {
  __shared__ i16 experts[ROW_THREADS], first_rows[ROW_THREADS];  // of each pair, and of each expert
  __shared__ u32 members[ROW_THREADS];                           // of each expert: a bit for each token
  __shared__ int places[ROW_THREADS];
  const int own = static_cast<int>(blockIdx.x) - 1, thread = threadIdx.x;
  const Router router(a.routing);
  const auto logits = logits_of(a);
  members[thread] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();  // any sooner, its blocks would crowd onto the SMs that the previous kernel leaves first

  logits.compute();
  ROLLED for (int token = warp_index(); token < a.rows; token += ROW_WARPS)
    router.choose(logits, token, [&](int place, int expert, float weight) {
      const int pair = token * a.copies + place;
      experts[pair] = expert;
      if (expert != SKIPPED) atomicOr(&members[expert], 1u << token);
      if (token == own) a.weights[pair] = weight;
    });
  __syncthreads();
  if (own >= a.rows) return prefetch_weights(a, experts, own - a.rows, gridDim.x - 1 - a.rows);

  const int rows = __popc(members[thread]), end = scan(rows, [](int x, int y) { return x + y; }).through;
  if (own < 0) return write_tiles(a, end - rows, end, 1);
  first_rows[thread] = end - rows;
  __syncthreads();
  if (const int pair = own * a.copies + thread; thread < a.copies) {
    const int expert = experts[pair];
    const u32 earlier = (1u << own) - 1;
    const int place = expert == SKIPPED ? SKIPPED : first_rows[expert] + __popc(members[expert] & earlier);
    a.places[pair] = places[thread] = place;
  }
  __syncthreads();
  process_row(a, own, thread, places);
}

// The table of tiles from the groups' ends, and zeros in the rows that come after the last group. Ends that fall, or
// pass the rows, leave no tiles and NaN in every row.
#include "include/internal.cuh"
#include "ops/moe/tiles.cuh"

extern "C" __global__ __launch_bounds__(MOST_THREADS, 1)
void arrange_groups(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const auto end_of = [&](int expert) -> i64 {
    return min(expert, a.experts - 1) < 0 ? 0 : a.ends[min(expert, a.experts - 1) * a.stride];
  };
  const int expert = threadIdx.x;
  const i64 first = end_of(expert - 1), end = end_of(expert), last = end_of(a.experts);
  const bool spoilt = __syncthreads_or(end < first || end > a.rows);
  write_tiles(a, spoilt ? 0 : first, spoilt ? 0 : end);

  // `out` is dense and aligned, so only its last vector and the one in which the groups end can be partial.
  const float fill = spoilt ? not_a_number() : 0;
  const u32 word = narrow_pair<Element>(fill, fill);
  const i64 from = spoilt ? 0 : last * a.width, to = i64{a.rows} * a.width, sweep = gridDim.x * blockDim.x * VECTOR;
  ROLLED for (i64 at = (from & -VECTOR) + (blockIdx.x * blockDim.x + threadIdx.x) * VECTOR; at < to; at += sweep) {
    if (at >= from && at + VECTOR <= to) *reinterpret_cast<uint4*>(a.out + at) = {word, word, word, word};
    else
      for (i64 i = max(at, from); i < min(at + VECTOR, to); i++) a.out[i] = narrow<Element>(fill);
  }
}

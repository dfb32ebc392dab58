// The sequences end to end, each as long as `weigh` says. A warp walks along them, and holds one in each lane.
#pragma once
#include "ops/attention/kernels/job.cuh"

template <class Weigh> struct Line {
  Weigh weigh;
  int count, first = -LANES, start = 0, end = 0;

  struct Found { int number, offset; };

  // Positions must not decrease. Past the end, the number is -1.
  INLINE Found find(int position) {
    for (int reached; position >= (reached = __shfl_sync(ALL_LANES, end, LANES - 1));) {
      if ((first += LANES) >= count) return {-1, 0};
      const int weight = first + lane_index() < count ? weigh(first + lane_index()) : 0;
      end = weight;
      UNROLL for (int reach = 1; reach < LANES; reach *= 2)
        if (const int below = __shfl_up_sync(ALL_LANES, end, reach); lane_index() >= reach) end += below;
      end += reached, start = end - weight;
    }
    const int lane = __ffs(__ballot_sync(ALL_LANES, position < end)) - 1;
    return {first + lane, position - __shfl_sync(ALL_LANES, start, lane)};
  }
};

// A packed batch is served by a launch of each kind. Each counts no tiles for the other's sequences.
template <class A> INLINE int count_tiles(const A& a, const Sequence& sequence) {
  using Batch = decltype(a.batch);
  if constexpr (Batch::PACKED)
    if ((sequence.tokens <= a.most_split_tokens) != A::SPLITS) return 0;
  return steps_over((Batch::PAGED && !Batch::PACKED ? 1 : sequence.tokens) * PACK, ROWS);
}

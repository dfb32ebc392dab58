// Many queries: whole tiles, dealt to the blocks forwards and backwards in turn. Causal tiles differ in length, and
// that evens them out as long as the lengths change smoothly.
#pragma once
#include "ops/attention/kernels/line.cuh"

INLINE u32 dealt(u32 round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

// By a warp, which calls `visit(sequence, task)` for each of the block's tiles.
template <class A, class Visit> INLINE void deal_tiles(const A& a, Visit visit) {
  if constexpr (decltype(a.batch)::PACKED) {
    const auto weigh = [&](int number) { return count_tiles(a, find_sequence(a.batch, number)) * a.groups; };
    Line<decltype(weigh)> line{weigh, count_sequences(a.batch)};
    ROLLED for (u32 round = 0;; round++) {
      const auto [number, offset] = line.find(dealt(round));
      if (number < 0) return;
      const Sequence sequence = find_sequence(a.batch, number);
      visit(sequence, make_task(sequence, offset % a.groups, count_tiles(a, sequence) - 1 - offset / a.groups));
    }
  } else {
    // A band of groups, whose keys fit in L2, is finished before the next. The last band ends on its shortest tiles.
    const u32 tiles = steps_over(a.batch.tokens * PACK, ROWS), groups = a.batch.sequences * a.groups;
    ROLLED for (u32 round = 0, index; (index = dealt(round)) < groups * tiles; round++) {
      const u32 band = index / (a.band * tiles), offset = index - band * a.band * tiles;
      const u32 width = min(a.band, groups - band * a.band), group = band * a.band + offset % width;
      const u32 tile = (a.bands - band) % 2 ? tiles - 1 - offset / width : offset / width;
      const Sequence sequence = find_sequence(a.batch, group / a.groups);
      visit(sequence, make_task(sequence, group % a.groups, tile));
    }
  }
}

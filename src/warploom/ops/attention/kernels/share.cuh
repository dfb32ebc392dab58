// Few queries: all the steps of all the tiles lie on one line, of which each gang of blocks takes an equal share. A
// gang's blocks take neighbouring key heads, and so read the same pages at the same time.
#pragma once
#include "ops/attention/kernels/line.cuh"

// A merge takes as long as a few steps, so a short tile that is little more than a share stays whole.
constexpr int MERGE_STEPS = 4, MOST_WHOLE_STEPS = 8;

// What a block has of one tile.
struct Portion {
  Range keys;
  Parts parts;
  int later_steps;  // about how many the block has after these
};

template <class A> INLINE Range keys_of_sequence(const A& a, const Sequence& sequence) {
  Range all = EMPTY_UNION;
  if constexpr (PRESENT<decltype(a.key_range)>) {
    for (int token = 0; token < sequence.tokens; token++) all = unite(all, keys_seen(a, sequence, token));
  } else {
    all = {window_start(a, sequence.first_position), sequence.keys};
  }
  return all.first < all.end ? all : NO_KEYS;
}

// By a warp, which calls `visit(sequence, task, portion)` for each of the block's portions while that returns true.
template <class A, class Visit> INLINE void share_steps(const A& a, Visit visit) {
  const int sequences = count_sequences(a.batch), gang_groups = static_cast<u32>(a.groups) / A::GANG;
  const auto weigh = [&](int number) {
    const Sequence sequence = find_sequence(a.batch, number);
    return count_tiles(a, sequence) * gang_groups * count_steps(keys_of_sequence(a, sequence));
  };
  int total = 0, heaviest = 1;
  _Pragma("unroll 2") for (int number = lane_index(); number < sequences; number += LANES) {
    const int weight = weigh(number);
    total += weight, heaviest = max(heaviest, weight);
  }
  // One block merges a tile's parts, so many small parts would lose more there than they gain.
  const float fewest_squared = static_cast<float>(__reduce_max_sync(ALL_LANES, heaviest)) * a.part_cost;
  const int fewest = max(__float2int_rn(fewest_squared * rsqrtf(fewest_squared)), 1);
  const u32 share = max(steps_over(__reduce_add_sync(ALL_LANES, total), gridDim.x / A::GANG), fewest);
  const int member = blockIdx.x % A::GANG, begin = blockIdx.x / A::GANG * share, end = begin + share;

  Line<decltype(weigh)> line{weigh, sequences};
  ROLLED for (int position = begin; position < end;) {
    const auto [number, offset] = line.find(position);
    if (number < 0) return;
    const Sequence sequence = find_sequence(a.batch, number);
    const Range keys = keys_of_sequence(a, sequence);
    const int steps = count_steps(keys), unit = offset / static_cast<u32>(steps);
    const int start = position - offset + unit * steps;
    position = start + steps;
    Portion portion{keys, {}, max(end - position, 0)};
    if (steps <= min(share + MERGE_STEPS, MOST_WHOLE_STEPS)) {
      if (start + steps / 2 < begin || start + steps / 2 >= end) continue;  // the gang that has its middle takes it
    } else {
      const int first_gang = start / share, last_gang = (position - 1) / share;
      portion.parts = {last_gang - first_gang + 1, first_gang * A::GANG + member};
      if (start < begin) portion.keys.first += (begin - start) * KEYS;
      if (position > end) portion.keys.end = keys.first + (end - start) * KEYS;
    }
    const u32 tiles = max(count_tiles(a, sequence), 1);
    if (unit >= tiles * gang_groups) return;  // the scout has seen a length change
    if (!visit(sequence, make_task(sequence, unit / tiles * A::GANG + member, unit % tiles), portion)) return;
  }
}

// While the previous kernel ends, the idle warps bring the block's first keys and values as far as L2. That kernel may
// still be writing the lengths and tables, so this is a guess, and nothing else comes of it.
template <class A> INLINE void scout(const A& a) {
  if constexpr (A::SPLITS) {
    constexpr int STEPS = 2;
    int left = STEPS * KEYS;
    share_steps(a, [&](const Sequence& sequence, const Task& task, const Portion& portion) {
      const int count = min(left, portion.keys.end - portion.keys.first);
      ROLLED for (int i = threadIdx.x; i < count; i += Math::WARPS * LANES) {
        const int key = portion.keys.first + i;
        const Spot spot = key_spot(a.batch, fetch_outer(a.batch, sequence.index, key, key < a.batch.keys), key);
        if (spot.outer >= 0) UNROLL for (int column = 0; column < DIM; column += SLAB) {
          prefetch_line(&column_of(a.k, head_start(a.k, spot, task.group), column));
          prefetch_line(&column_of(a.v, head_start(a.v, spot, task.group), column));
        }
      }
      return (left -= count_steps(portion.keys) * KEYS) > 0;
    });
  }
}

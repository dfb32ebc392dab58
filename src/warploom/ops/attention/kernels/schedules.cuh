// The two ways in which blocks divide the work: in whole tiles, or by stream-K.
#pragma once
#include "ops/attention/kernels/work_tile.cuh"

// The sequences end to end, each as long as `cost_of` says. A warp scans along them, and holds one in each lane.
template <class CostOf> struct PrefixScan {
  CostOf cost_of;
  int count, first = -LANES, start = 0, end = 0;

  struct Found { int number, offset; };

  // Positions must not decrease. Past the end, the number is -1.
  INLINE Found find(int position) {
    for (int reached; position >= (reached = __shfl_sync(ALL_LANES, end, LANES - 1));) {
      if ((first += LANES) >= count) return {-1, 0};
      const int cost = first + lane_index() < count ? cost_of(first + lane_index()) : 0;
      end = cost;
      UNROLL for (int delta = 1; delta < LANES; delta *= 2)
        if (const int below = __shfl_up_sync(ALL_LANES, end, delta); lane_index() >= delta) end += below;
      end += reached, start = end - cost;
    }
    const int lane = __ffs(__ballot_sync(ALL_LANES, position < end)) - 1;
    return {first + lane, position - __shfl_sync(ALL_LANES, start, lane)};
  }
};

// A varlen batch takes two launches: split-KV for its short sequences, whole tiles for the rest. Each counts no tiles
// for the other's sequences.
template <class A> INLINE int count_tiles(const A& a, const Sequence& sequence) {
  using Batch = decltype(a.batch);
  if constexpr (Batch::VARLEN)
    if ((sequence.tokens <= a.max_split_tokens) != A::SPLIT_KV) return 0;
  return ceil_div((Batch::PAGED && !Batch::VARLEN ? 1 : sequence.tokens) * PACK, BLOCK_M);
}

// Blocks take tiles forwards and backwards in turn. Causal tiles differ in length, and that evens them out as long as
// the lengths change smoothly.
INLINE u32 serpentine(u32 round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

// For prefill. By a warp, which calls `visit(sequence, q_tile)` for each of the block's tiles.
template <class A, class Visit> INLINE void schedule_whole_tiles(const A& a, Visit visit) {
  if constexpr (decltype(a.batch)::VARLEN) {
    const auto cost_of = [&](int number) { return count_tiles(a, find_sequence(a.batch, number)) * a.groups; };
    PrefixScan<decltype(cost_of)> scan{cost_of, count_sequences(a.batch)};
    ROLLED for (u32 round = 0;; round++) {
      const auto [number, offset] = scan.find(serpentine(round));
      if (number < 0) return;
      const Sequence sequence = find_sequence(a.batch, number);
      visit(sequence, query_tile(sequence, offset % a.groups, count_tiles(a, sequence) - 1 - offset / a.groups));
    }
  } else {
    // An L2 swizzle: a section of groups whose K and V fit ends before the next. The last ends on its shortest tiles.
    const u32 tiles = ceil_div(a.batch.tokens * PACK, BLOCK_M), groups = a.batch.sequences * a.groups;
    ROLLED for (u32 round = 0, index; (index = serpentine(round)) < groups * tiles; round++) {
      const u32 section = index / (a.section * tiles), offset = index - section * a.section * tiles;
      const u32 width = min(a.section, groups - section * a.section), group = section * a.section + offset % width;
      const u32 tile = (a.sections - section) % 2 ? tiles - 1 - offset / width : offset / width;
      const Sequence sequence = find_sequence(a.batch, group / a.groups);
      visit(sequence, query_tile(sequence, group % a.groups, tile));
    }
  }
}

// A combine takes as long as a few steps, so a short tile that is little more than a worker's partition stays whole.
// A step of the largest narrow heads is itself as long as the combine of a decoding tile.
constexpr bool LONG_STEPS = HEAD_DIM > 3 * SLAB && BLOCK_M < WARP_ROWS;
constexpr int COMBINE_STEPS = WIDE ? 1 + (PACK + WARP_ROWS - 1) / WARP_ROWS : LONG_STEPS ? 1 : 4, MAX_UNSPLIT_STEPS = 8;

// The part of one query tile's keys that lies in a block's partition.
struct Segment {
  Range keys;
  Splits splits;
  int later_steps;  // about how many the block has after these
};

template <class A> INLINE Range keys_of_sequence(const A& a, const Sequence& sequence) {
  Range all = EMPTY_UNION;
  if constexpr (PRESENT<decltype(a.key_range)>) {
    for (int token = 0; token < sequence.tokens; token++) all = unite(all, visible_keys(a, sequence, token));
  } else {
    all = {window_start(a, sequence.first_position), sequence.keys};
  }
  return all.first < all.end ? all : NO_KEYS;
}

// For decode: the steps of all the tiles lie end to end, and each worker takes an equal partition. A worker is
// WORKER_BLOCKS blocks on neighbouring KV heads, which so read the same pages at the same time.
// By a warp, which calls `visit(sequence, q_tile, segment)` for each of the block's segments while that returns true.
template <class A, class Visit> INLINE void schedule_stream_k(const A& a, Visit visit) {
  const int sequences = count_sequences(a.batch), worker_groups = static_cast<u32>(a.groups) / A::WORKER_BLOCKS;
  const auto cost_of = [&](int number) {
    const Sequence sequence = find_sequence(a.batch, number);
    return count_tiles(a, sequence) * worker_groups * count_steps(keys_of_sequence(a, sequence));
  };
  int total = 0, max_cost = 1;
  _Pragma("unroll 2") for (int number = lane_index(); number < sequences; number += LANES) {
    const int cost = cost_of(number);
    total += cost, max_cost = max(max_cost, cost);
  }
  // One block combines a tile's splits, so many small splits would lose more there than they gain.
  max_cost = __reduce_max_sync(ALL_LANES, max_cost);
  const float min_squared = static_cast<float>(max_cost) * a.split_cost;
  const int min_steps = max(__float2int_rn(min_squared * rsqrtf(min_squared)), 1);
  u32 per_worker = max(ceil_div(__reduce_add_sync(ALL_LANES, total), gridDim.x / A::WORKER_BLOCKS), min_steps);
  // Wide partial results are large, so partitions grow to whole sequences where that takes less time than a combine.
  if (const u32 whole = ceil_div(per_worker, max_cost) * max_cost; WIDE && whole <= per_worker + COMBINE_STEPS)
    per_worker = whole;
  const int member = blockIdx.x % A::WORKER_BLOCKS, begin = blockIdx.x / A::WORKER_BLOCKS * per_worker;
  const int end = begin + per_worker;

  PrefixScan<decltype(cost_of)> scan{cost_of, sequences};
  ROLLED for (int position = begin; position < end;) {
    const auto [number, offset] = scan.find(position);
    if (number < 0) return;
    const Sequence sequence = find_sequence(a.batch, number);
    const Range keys = keys_of_sequence(a, sequence);
    const int steps = count_steps(keys), unit = offset / static_cast<u32>(steps);
    const int start = position - offset + unit * steps;
    position = start + steps;
    Segment segment{keys, {}, max(end - position, 0)};
    if (steps <= min(per_worker + COMBINE_STEPS, MAX_UNSPLIT_STEPS)) {
      if (start + steps / 2 < begin || start + steps / 2 >= end) continue;  // the worker with its middle takes it
    } else {
      const int first_worker = start / per_worker, last_worker = (position - 1) / per_worker;
      segment.splits = {last_worker - first_worker + 1, first_worker * A::WORKER_BLOCKS + member};
      if (start < begin) segment.keys.first += (begin - start) * BLOCK_N;
      if (position > end) segment.keys.end = keys.first + (end - start) * BLOCK_N;
    }
    const u32 tiles = max(count_tiles(a, sequence), 1);
    if (unit >= tiles * worker_groups) return;  // prefetch_kv has seen a length change
    if (!visit(sequence, query_tile(sequence, unit / tiles * A::WORKER_BLOCKS + member, unit % tiles), segment)) return;
  }
}

// Before the PDL wait, the idle consumers prefetch the block's first K and V into L2. The previous kernel may still be
// writing the lengths and page tables, so this is a guess, and nothing else comes of it.
template <class A> INLINE void prefetch_kv(const A& a) {
  if constexpr (A::SPLIT_KV) {
    constexpr int STEPS = 2;
    int left = STEPS * BLOCK_N;
    schedule_stream_k(a, [&](const Sequence& sequence, const QueryTile& q_tile, const Segment& segment) {
      const int count = min(left, segment.keys.end - segment.keys.first);
      ROLLED for (int i = threadIdx.x; i < count; i += Consumer::WARPS * LANES) {
        const int key = segment.keys.first + i;
        const Location loc = locate_key(a.batch, fetch_outer(a.batch, sequence.index, key, key < a.batch.keys), key);
        if (loc.outer >= 0) UNROLL for (int column = 0; column < WIDEST_DIM; column += SLAB) {
          if (column < HEAD_DIM) prefetch_line(&column_of(a.k, head_start(a.k, loc, kv_head(a, q_tile)), column));
          if (column < VALUE_DIM) prefetch_line(&column_of(a.v, head_start(a.v, loc, kv_head(a, q_tile)), column));
        }
      }
      return (left -= count_steps(segment.keys) * BLOCK_N) > 0;
    });
  }
}

// The tile scheduler publishes the block's work tiles. Each block derives its own from the lengths on the device.
#pragma once
#include "ops/attention/kernels/combine.cuh"
#include "ops/attention/kernels/fused_append.cuh"
#include "ops/attention/kernels/schedules.cuh"

// By a warp. If a varlen batch's starts are bad, no token has a sequence, and the first launch makes every result NaN.
template <class A> INLINE bool reject_bad_starts(const A& a) {
  if constexpr (decltype(a.batch)::VARLEN) {
    constexpr int IN_FLIGHT = 8;
    if (!__all_sync(ALL_LANES, starts_ascend<LANES, IN_FLIGHT>(a.batch, lane_index()))) {
      const i64 count = A::SPLIT_KV ? i64{a.batch.tokens} * a.heads * VALUE_DIM : 0;
      ROLLED for (i64 i = blockIdx.x * LANES + lane_index(); i < count; i += gridDim.x * LANES) a.out[i] = NAN_ELEMENT;
      return true;
    }
  }
  return false;
}

template <class A> INLINE void run_scheduler(const A& a, const Pipe& pipe) {
  Writer<Scheduler, WorkTiles> work_tiles(pipe);
  [[maybe_unused]] auto queries = query_writer<Scheduler>(pipe);
  const bool leads = Scheduler::WARPS == 1 || Scheduler::warp() == 0;
  const auto publish = [&](const Sequence& sequence, const QueryTile& q_tile, Segment segment) {
    const int position = sequence.first_position;
    const bool appends = FUSED_APPEND && position >= 0 && position + 1 == segment.keys.end;
    const auto stage = work_tiles.acquire();
    if (leads) {
      WorkTile& work = *stage.data<WorkTiles, WorkTile>();
      const Range visible = compute_masks(a, work, sequence, q_tile), keys = A::SPLIT_KV ? segment.keys : visible;
      if (lane_index() == 0) {
        static_cast<QueryTile&>(work) = q_tile;
        work.steps = count_steps(keys), work.keys = keys;
        work.splits = segment.splits, work.later_steps = segment.later_steps;
        if (FUSED_APPEND) work.new_key = appends ? position : EVERY_KEY.end;
      }
    }
    stage.publish();
    if constexpr (FUSED_APPEND) prepare_token(a, queries, sequence, q_tile, appends);
  };
  if (reject_bad_starts(a)) {
    // There is only the sentinel.
  } else if constexpr (A::SPLIT_KV) {
    schedule_stream_k(a, [&](const Sequence& sequence, const QueryTile& q_tile, const Segment& segment) {
      publish(sequence, q_tile, segment);
      // In time, since a work tile's result is written only once the next has been published. The consumers
      // of a wide head do not wait for that, and so open it themselves.
      if (!WIDE && leads && segment.splits.count > 1 && lane_index() == 0) SplitCounter(a, segment.splits).open();
      return true;
    });
  } else {
    schedule_whole_tiles(a, [&](const Sequence& sequence, const QueryTile& q_tile) { publish(sequence, q_tile, {}); });
  }
  const auto last = work_tiles.acquire();
  if (Scheduler::elect()) last.data<WorkTiles, WorkTile>()->steps = 0;
  last.publish();
}

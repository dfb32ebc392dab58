// The planning warp posts the block's jobs. Every block works its own out, from the lengths on the device.
#pragma once
#include "ops/attention/kernels/deal.cuh"
#include "ops/attention/kernels/heads.cuh"
#include "ops/attention/kernels/merge.cuh"
#include "ops/attention/kernels/share.cuh"

// A single token's norms, RoPE and append, just before this block loads the results. One warp takes the queries, and a
// second the key and value. Blocks that share a tile write the same queries.
template <class A> INLINE void prepare_token(const A& a, const Sequence& sequence, const Task& task, Range keys) {
  constexpr int HEADS = HEAD_PAIRS > 2 ? 2 : 4;  // as many as the registers hold
  const int token = task.first_token, position = sequence.first_position;
  const Angles angles(a.fresh.rope, position);
  const bool appends = Planner::warp() != 0 && keys.end == sequence.keys;
  const Spot spot = appends ? find_new_key(a.batch, sequence, position) : NOWHERE;
  if (PLANS_EARLY) wait_for_previous_kernel();
  if (!sequence.keys) return;
  if (Planner::warp() == 0) {
    if constexpr (requires { a.fresh.q; }) ROLLED for (int row = 0; row < task.rows; row += HEADS)
      prepare_queries<HEADS>(a.fresh, head_start(a.fresh.q, {0, token}, 0), token, task.query(row).head,
                             task.rows - row, angles);
  } else if (appends) {
    append_keys<1>(a, token, task.group, 1, spot, angles);
  }
}

template <class A> INLINE void plan_jobs(const A& a, const Pipe& pipe) {
  Writer<Planner, Jobs> jobs(pipe);
  const bool leads = Planner::WARPS == 1 || Planner::warp() == 0;
  const auto post = [&](const Sequence& sequence, const Task& task, Portion portion) {
    const auto slot = jobs.acquire();
    if (leads) {
      Job& job = *slot.data<Jobs, Job>();
      const Range seen = describe_rows(a, job, sequence, task), keys = A::SPLITS ? portion.keys : seen;
      if (lane_index() == 0) {
        static_cast<Task&>(job) = task;
        job.steps = count_steps(keys), job.keys = keys;
        job.parts = portion.parts, job.later_steps = portion.later_steps;
      }
    }
    if constexpr (requires { a.fresh; }) prepare_token(a, sequence, task, portion.keys);
    slot.publish();
  };
  if constexpr (A::SPLITS) {
    share_steps(a, [&](const Sequence& sequence, const Task& task, const Portion& portion) {
      post(sequence, task, portion);
      // In time, since a job's result is written only once the next job has been posted.
      if (leads && portion.parts.count > 1 && lane_index() == 0) Tally(a, portion.parts).open();
      return true;
    });
  } else {
    deal_tiles(a, [&](const Sequence& sequence, const Task& task) { post(sequence, task, {}); });
  }
  const auto last = jobs.acquire();
  if (Planner::elect()) last.data<Jobs, Job>()->steps = 0;
  last.publish();
}

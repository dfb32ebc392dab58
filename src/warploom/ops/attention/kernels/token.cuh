// A single token's norms, RoPE and append, inside attention. Its queries, key and value reach the products through
// shared memory, so the loader takes only the cached keys, and need not wait for them.
#pragma once
#include "ops/attention/kernels/heads.cuh"
#include "ops/attention/kernels/job.cuh"

enum NewRow { NEW_KEY, NEW_VALUE };
using NewRows = Element[2][DIM];
static_assert(sizeof(NewRows) <= Newest::BYTES);

INLINE u32 column_offset(u32 row, u32 column, int rows) {
  return column / SLAB * rows * LINE_BYTES + swizzle<LINE_BYTES>(row * LINE_BYTES + column % SLAB * sizeof(Element));
}

// By both planning warps: one takes the queries, and the other the key and value. Rows without a query keep what they
// held, which reaches no result.
INLINE void prepare_token(const Arguments& a, Writer<Planner, Queries>& ring, const Sequence& sequence,
                          const Task& task, bool appends) {
  constexpr int HEADS = HEAD_PAIRS > 2 ? 2 : 4;  // as many as the registers hold
  const int token = task.first_token, position = sequence.first_position;
  const bool takes_queries = Planner::warp() == 0;
  const Angles angles(a.fresh.rope, position);
  const Spot spot = appends && !takes_queries ? find_new_key(a.batch, sequence, position) : NOWHERE;
  const auto slot = ring.acquire();
  if (PLANS_EARLY) wait_for_previous_kernel();
  if (takes_queries) {
    const u32 tile = slot.offset<Queries>();
    ROLLED for (int row = 0; row < task.rows; row += HEADS)
      prepare_queries<HEADS>(a.fresh, head_start(a.fresh.q, {0, token}, task.query(row).head), task.rows - row, angles,
                             [&](int head, int column, Element value) {
                               shared_at<Element>(tile + column_offset(row + head, column, ROWS)) = value;
                             });
    if (DIM % MMA_DEPTH) ROLLED for (int row = lane_index(); row < ROWS; row += LANES)
      shared_at<uint4>(tile + column_offset(row, DIM, ROWS)) = {};
  } else if (appends) {
    NewRows& rows = *slot.data<Newest, NewRows>();
    append_keys<1>(a, token, task.group, 1, spot, angles, [&](bool is_value, int column, Element value) {
      rows[is_value][column] = spot.outer < 0 ? Element{} : value;  // as a page outside the cache reads
    });
  }
  slot.publish();
}

// By the warpgroup that multiplies, into the row of a step's keys or values that the loader left as zeros.
INLINE void insert_new_row(const Reader<Math, Queries>::Slot& slot, NewRow which, u32 tile, int row) {
  if (const int column = fresh_lane_index() * VECTOR; Math::warp() == 0 && column < DIM)
    shared_at<uint4>(tile + column_offset(row, column, KEYS)) =
        reinterpret_cast<const uint4&>((*slot.data<Newest, NewRows>())[which][column]);
  fence_async_proxy();
  sync_warps<1, Math::WARPS>();
}

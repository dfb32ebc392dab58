// A single token's norms, RoPE and append, inside attention. Its queries, key and value reach the products through
// shared memory, so the loader takes only the cached keys, and can start on those before the token is ready.
#pragma once
#include "ops/attention/kernels/heads.cuh"
#include "ops/attention/kernels/loader.cuh"

enum NewRow { NEW_KEY, NEW_VALUE };
using NewRows = Element[2][DIM];
static_assert(sizeof(NewRows) <= Newest::BYTES);

INLINE u32 column_offset(u32 row, u32 column, int rows) {
  return column / SLAB * rows * LINE_BYTES + swizzle<LINE_BYTES>(row * LINE_BYTES + column % SLAB * sizeof(Element));
}

// By one warp. The queries come in one trip, however many they are, and are then changed where they lie. Rows without
// a query keep what they held, which reaches no result.
template <class Rope>
INLINE void prepare_queries(const Arguments& a, const Task& task, u32 tile, const Angles<Rope>& angles) {
  constexpr u32 ROW_VECTORS = DEPTHS * MMA_DEPTH / VECTOR;
  constexpr int HEADS = HEAD_PAIRS > 1 ? 2 : 4;  // as many as the registers hold
  ROLLED for (u32 index = lane_index(); index < task.rows * ROW_VECTORS; index += LANES) {
    const int row = index / ROW_VECTORS, column = index % ROW_VECTORS * VECTOR;
    const Element* query = head_start(a.q, {0, task.first_token}, task.query(row).head);
    copy_vector(a.q, tile + column_offset(row, column, ROWS), query, column, column < DIM);
  }
  wait_for_async_copies();
  __syncwarp();
  if (Rope::TURNS || NORMALISES<decltype(a.fresh.q_norm)>) ROLLED for (int row = 0; row < task.rows; row += HEADS) {
    const auto at = [&](int head, int column) -> Element& {
      return shared_at<Element>(tile + column_offset(row + head, column, ROWS));
    };
    const HeadSet<HEADS> heads(task.rows - row, angles, at);
    __syncwarp();
    heads.write<true>(a.fresh.q_norm, angles, [&](int head, int column, Element value) { at(head, column) = value; });
  }
}

// By both planning warps: one takes the queries, and the other the key and value.
INLINE void prepare_token(const Arguments& a, Writer<Planner, Queries>& ring, const Sequence& sequence,
                          const Task& task, bool appends) {
  const int position = sequence.first_position;
  const bool takes_queries = Planner::warp() == 0;
  const Angles angles(a.fresh.rope, position);
  const Spot spot = appends && !takes_queries ? find_new_key(a.batch, sequence, position) : NOWHERE;
  const auto slot = ring.acquire();
  if (PLANS_EARLY) wait_for_previous_kernel();
  if (takes_queries) {
    prepare_queries(a, task, slot.offset<Queries>(), angles);
  } else if (appends) {
    NewRows& rows = *slot.data<Newest, NewRows>();
    append_keys<1>(a, task.first_token, task.group, 1, spot, angles, [&](bool is_value, int column, Element value) {
      rows[is_value][column] = spot.outer < 0 ? NAN_ELEMENT : value;  // as the loader does for a lost key
    });
  }
  slot.publish();
}

// By the warpgroup that multiplies, into the row of a step's keys or values that the loader left as zeros.
INLINE void insert_new_row(const Reader<Math, Queries>::Stage& slot, NewRow which, u32 tile, int row) {
  if (const int column = fresh_lane_index() * VECTOR; Math::warp() == 0 && column < DIM)
    shared_at<uint4>(tile + column_offset(row, column, KEYS)) =
        reinterpret_cast<const uint4&>((*slot.data<Newest, NewRows>())[which][column]);
  fence_async_proxy();
  sync_warps<1, Math::WARPS>();
}

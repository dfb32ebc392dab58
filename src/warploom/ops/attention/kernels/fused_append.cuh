// A decode token's QK norm, RoPE and KV append, fused into attention. Its Q, K and V reach the consumers through shared
// memory, so the producer loads only the cached keys, and can start on those before the token is ready.
#pragma once
#include "ops/attention/kernels/norm_rope.cuh"
#include "ops/attention/kernels/producer.cuh"

enum NewRow { NEW_KEY, NEW_VALUE };
using NewRows = Element[2][WIDEST_DIM];

// Without a fused append the buffer NewKv is Absent, and nothing in this file is instantiated.
template <class B = NewKv> INLINE NewRows& new_rows(const auto& stage) {
  static_assert(sizeof(NewRows) <= B::BYTES);
  return *stage.template data<B, NewRows>();
}

INLINE u32 column_offset(u32 row, u32 column, int rows) {
  return column / SLAB * rows * LINE_BYTES + swizzle<LINE_BYTES>(row * LINE_BYTES + column % SLAB * sizeof(Element));
}

// By one warp. The queries come in one trip, however many they are, and are then changed where they lie. Rows without
// a query keep what they held, which reaches no result.
template <class A, class Rope>
INLINE void prepare_queries(const A& a, const QueryTile& q_tile, u32 tile, const Angles<Rope>& angles) {
  constexpr u32 ROW_VECTORS = QK_MMAS * MMA_DEPTH / VECTOR;
  constexpr int HEADS = HEAD_DIM > SLAB ? 2 : 4;  // as many as the registers hold
  ROLLED for (u32 index = lane_index(); index < q_tile.rows * ROW_VECTORS; index += LANES) {
    const int row = index / ROW_VECTORS, column = index % ROW_VECTORS * VECTOR;
    const Element* query = head_start(a.q, {0, q_tile.first_token}, q_tile.query(row).head);
    copy_vector(a.q, tile + column_offset(row, column, BLOCK_M), query, column, column < HEAD_DIM);
  }
  wait_for_async_copies();
  __syncwarp();
  if (Rope::ROTATES || NORMALISES<decltype(a.qkv.q_norm)>) ROLLED for (int row = 0; row < q_tile.rows; row += HEADS) {
    const auto at = [&](int head, int column) -> Element& {
      return shared_at<Element>(tile + column_offset(row + head, column, BLOCK_M));
    };
    const HeadSet<HEADS, HEAD_DIM> heads(q_tile.rows - row, angles, at);
    __syncwarp();
    heads.template write<QUERY>(a.qkv.q_norm, angles, [&](int head, int column, Element x) { at(head, column) = x; });
  }
}

// By both of the scheduler's warps: one takes the queries, and the other the key and value.
template <class A>
INLINE void prepare_token(const A& a, auto& writer, const Sequence& sequence, const QueryTile& q_tile, bool appends) {
  const int position = sequence.first_position;
  const bool takes_queries = Scheduler::warp() == 0;
  const Angles angles(a.qkv.rope, position);
  const Location loc = appends && !takes_queries ? find_new_key(a.batch, sequence, position) : NOWHERE;
  const auto stage = writer.acquire();
  if (EARLY_SCHEDULE) wait_for_previous_kernel();
  if (takes_queries) {
    prepare_queries(a, q_tile, stage.template offset<Queries>(), angles);
  } else if (appends) {
    NewRows& rows = new_rows(stage);
    append_keys<1>(a, q_tile.first_token, q_tile.group, 1, loc, angles, [&](bool is_value, int column, Element value) {
      rows[is_value][column] = loc.outer < 0 ? NAN_ELEMENT : value;  // as the producer does for an unmapped key
    });
  }
  stage.publish();
}

// By the consumer warpgroup, into the row of a step's K or V that the producer left as zeros.
template <NewRow WHICH> INLINE void insert_new_row(const auto& stage, u32 tile, int row) {
  constexpr int DIM = WHICH == NEW_KEY ? HEAD_DIM : VALUE_DIM;
  if (const int column = fresh_lane_index() * VECTOR; Consumer::warp() == 0 && column < DIM)
    shared_at<uint4>(tile + column_offset(row, column, BLOCK_N)) =
        reinterpret_cast<const uint4&>(new_rows(stage)[WHICH][column]);
  fence_async_proxy();
  sync_warps<1, Consumer::WARPS>();
}

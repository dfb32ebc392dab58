// A work tile is a tile of queries against a range of keys. The scheduler's warp describes it to the others in shared
// memory. GQA packing: its rows go through PACK query heads of one KV head before the next token, so those heads share
// each load of K and V.
#pragma once
#include "include/internal.cuh"
#include "ops/attention/kernels/indexing.cuh"

struct alignas(8) Range { int first, end; };
constexpr Range NO_KEYS{0, 0}, EVERY_KEY{0, 0x7fffffff}, EMPTY_UNION{MAX_INDEX, 0};

// Split-KV: the blocks that divide one query tile's keys among them.
struct Splits {
  int count = 1;
  int first_block = 0;  // the others have its place in the workers that follow
};

struct Query { int token, head; };

struct QueryTile {
  int sequence, first_token;
  int group;            // of PACK query heads
  int first_row, rows;  // of those that the sequence has for the group; the tile's other rows are padding

  INLINE Query query(u32 row) const {
    const u32 packed = first_row + row;
    return {static_cast<int>(packed / PACK), static_cast<int>(group * PACK + packed % PACK)};
  }
};

struct WorkTile : QueryTile {
  int steps;   // at least one, except in the sentinel that ends a block's work
  Range keys;  // the first step starts at the first of these, and none past their end may reach a result
  Splits splits;
  int later_steps;
  int new_key;  // where fused_append.cuh puts the new token; past every key if another work tile has it
  Range visible[BLOCK_M];
};
static_assert(sizeof(WorkTile) <= WorkTiles::BYTES);
static_assert(Consumer::FIRST == 0, "its threads are numbered by threadIdx");

INLINE QueryTile query_tile(const Sequence& of, int group, int m_block) {
  return {of.index, of.first_token, group, m_block * BLOCK_M, min(BLOCK_M, of.tokens * PACK - m_block * BLOCK_M)};
}

INLINE int kv_head(const Arguments& a, const QueryTile& q_tile) {
  return Arguments::SPLIT_KV && !WIDE ? q_tile.group : q_tile.group / static_cast<u32>(a.groups_per_kv_head);
}

INLINE int window_start(const Arguments& a, int position) { return max(position + 1, a.window) - a.window; }

// Every mask is this one range for each query.
template <class A> INLINE Range visible_keys(const A& a, const Sequence& sequence, int token) {
  const int position = sequence.first_position + token;
  Range range{window_start(a, position), a.causal ? min(position + 1, sequence.keys) : sequence.keys};
  if constexpr (PRESENT<decltype(a.key_range)>) {
    range.first = max(range.first, read_index(a.key_range, sequence.index, token, 0));
    range.end = min(range.end, read_index(a.key_range, sequence.index, token, 1));
  }
  return range.first < range.end ? range : NO_KEYS;
}

INLINE Range unite(Range all, Range one) {
  return one.first < one.end ? Range{min(all.first, one.first), max(all.end, one.end)} : all;
}

// A tile that sees no keys still takes one step, in which its results become zeros.
INLINE int count_steps(Range keys) { return keys.first < keys.end ? ceil_div(keys.end - keys.first, BLOCK_N) : 1; }

// By a warp. Returns the keys that any row sees. Padding rows see everything, so that they cause no masking.
INLINE Range compute_masks(const Arguments& a, WorkTile& work, const Sequence& sequence, const QueryTile& q_tile) {
  Range all = EMPTY_UNION;
  _Pragma("unroll 2") for (int row = lane_index(); row < BLOCK_M; row += LANES) {
    const Range visible = visible_keys(a, sequence, q_tile.query(min(row, q_tile.rows - 1)).token);
    work.visible[row] = row < q_tile.rows ? visible : EVERY_KEY;
    all = unite(all, visible);
  }
  all = {__reduce_min_sync(ALL_LANES, all.first), __reduce_max_sync(ALL_LANES, all.end)};
  return all.end ? all : NO_KEYS;
}

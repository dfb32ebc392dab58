// A job is a tile of queries against a run of keys. The planning warp describes it to the others in shared memory.
// A tile's rows go through PACK query heads of one key head before the next token, so those heads share each load.
#pragma once
#include "include/internal.cuh"
#include "ops/attention/kernels/tensors.cuh"

struct alignas(8) Range { int first, end; };
constexpr Range NO_KEYS{0, 0}, EVERY_KEY{0, 0x7fffffff}, EMPTY_UNION{MOST_INDEX, 0};

// The blocks that divide one tile's keys among them.
struct Parts {
  int count = 1;
  int first_block = 0;  // the others have its place in the gangs that follow
};

struct Query { int token, head; };

struct Task {
  int sequence, first_token;
  int group;            // of PACK query heads
  int first_row, rows;  // of those that the sequence has for the group; the tile's other rows are padding

  INLINE Query query(u32 row) const {
    const u32 packed = first_row + row;
    return {static_cast<int>(packed / PACK), static_cast<int>(group * PACK + packed % PACK)};
  }
};

struct Job : Task {
  int steps;   // at least one, except in the job that ends a block's work
  Range keys;  // the first step starts at the first of these, and none past their end may reach a result
  Parts parts;
  int later_steps;
  int new_key;  // the position of this call's token, which token.cuh supplies; past every key if another job has it
  Range seen[ROWS];
};
static_assert(sizeof(Job) <= Jobs::BYTES);
static_assert(Math::FIRST == 0, "its threads are numbered by threadIdx");

INLINE Task make_task(const Sequence& sequence, int group, int tile) {
  return {sequence.index, sequence.first_token, group, tile * ROWS, min(ROWS, sequence.tokens * PACK - tile * ROWS)};
}

INLINE int key_head(const Arguments& a, const Task& task) {
  return Arguments::SPLITS ? task.group : task.group / static_cast<u32>(a.groups_a_key_head);
}

INLINE int window_start(const Arguments& a, int position) { return max(position + 1, a.window) - a.window; }

// Every mask is this one range for each query.
template <class A> INLINE Range keys_seen(const A& a, const Sequence& sequence, int token) {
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

// Keys that nothing sees still take one step, in which the results become zeros.
INLINE int count_steps(Range keys) { return keys.first < keys.end ? steps_over(keys.end - keys.first, KEYS) : 1; }

// By a warp. Returns the keys that any row sees. Padding rows see everything, so that they cause no masking.
INLINE Range describe_rows(const Arguments& a, Job& job, const Sequence& sequence, const Task& task) {
  Range all = EMPTY_UNION;
  _Pragma("unroll 2") for (int row = lane_index(); row < ROWS; row += LANES) {
    const Range seen = keys_seen(a, sequence, task.query(min(row, task.rows - 1)).token);
    job.seen[row] = row < task.rows ? seen : EVERY_KEY;
    all = unite(all, seen);
  }
  all = {__reduce_min_sync(ALL_LANES, all.first), __reduce_max_sync(ALL_LANES, all.end)};
  return all.end ? all : NO_KEYS;
}

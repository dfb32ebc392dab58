// The sequences of a call, and how blocks share out the work on them. Whatever an index tensor holds, no address
// outside a tensor comes of it.
#pragma once
#include "include/internal.cuh"
#include "include/view.cuh"

constexpr int WARPS = THREADS / LANES, KEY_COLUMNS = 2 * KEY_DIM, STATE_VALUES = VALUE_DIM * KEY_DIM;

struct Sequence {
  int first, tokens;
  int source, slot;  // a negative source stands for zeros
  float filler;      // the result of one that has no slot: zero for padding, and NaN for a bad index

  INLINE bool live() const { return slot >= 0; }
};

template <class Indices> INLINE i64 index_at(const Indices& indices, int i) { return *row_start(indices, i); }

INLINE Sequence find_sequence(const Arguments& a, int index, int first, int tokens) {
  const i64 source = max(index_at(a.sources, index), i64{-1}), slot = max(index_at(a.slots, index), i64{-1});
  if (slot >= 0 && max(source, slot) >= a.capacity) return {first, tokens, -1, -1, not_a_number()};
  return {first, tokens, static_cast<int>(source), static_cast<int>(slot), 0};
}

// A sequence of so many tokens has count(tokens) items of work. They are dealt to the blocks in turn, and all of a
// block's threads call work(sequence, item) for each of its own. The tokens before the first start and after the last
// make two more sequences, of padding. If the starts do not ascend, all the tokens make one bad sequence.
template <class A, class Count, class Work> INLINE void for_each_item(const A& a, Count count, Work work) {
  if constexpr (!PRESENT<decltype(a.starts)>) {
    const int index = blockIdx.x / count(1);
    work(find_sequence(a, index, index, 1), blockIdx.x % count(1));
  } else {
    int sequences = a.sequences;
    const auto start = [&](int i) {
      const i64 given = index_at(a.starts, min(max(i, 0), a.sequences));
      return i < 0 ? 0 : i > sequences ? a.tokens : given;
    };
    bool ascend = true;
    ROLLED for (int i = threadIdx.x - 1; i <= sequences; i += blockDim.x) ascend &= start(i) <= start(i + 1);
    if (!__syncthreads_and(ascend)) sequences = -1;

    // The lanes look at 32 sequences from `base` on, and `next` counts from their first item. Only these two take up
    // registers during the work.
    ROLLED for (int base = -1, next = blockIdx.x; base <= sequences;) {
      const int own = base + fresh_lane_index(), own_first = start(own), own_tokens = start(own + 1) - own_first;
      int own_end = count(own_tokens);
      UNROLL for (int step = 1; step < LANES; step *= 2)
        if (const int before = __shfl_up_sync(ALL_LANES, own_end, step); own - base >= step) own_end += before;
      const int lane = __popc(__ballot_sync(ALL_LANES, own_end <= next)), index = base + lane;
      const auto theirs = [&](int value) { return __shfl_sync(ALL_LANES, value, min(lane, LANES - 1)); };
      const int first = theirs(own_first), tokens = theirs(own_tokens), end = theirs(own_end);
      if (lane == LANES) {
        base += LANES, next -= end;
        if (first + tokens == start(sequences)) base = max(base, sequences);  // a graph's batch is mostly empty
      } else {
        const Sequence padding{first, tokens, -1, -1, sequences < 0 ? not_a_number() : 0};
        const bool given = index >= 0 && index < sequences;
        work(given ? find_sequence(a, index, first, tokens) : padding, next - end + count(tokens));
        next += gridDim.x;
      }
    }
  }
}

// Where a token's head starts. GROUP value heads share a key head, and `member` is one of them.
INLINE const Element* head_start(const Heads& tensor, i64 token, int key_head, int member) {
  return tensor.data + token * tensor.token_stride + key_head * tensor.head_stride + member * tensor.member_stride;
}

INLINE float* state_start(const Arguments& a, int slot, int value_head) {
  return a.state + slot * a.state_stride + value_head * i64{STATE_VALUES};
}

INLINE Element* out_start(const Arguments& a, i64 token, int value_head) {
  return a.out + (token * a.key_heads * GROUP + value_head) * VALUE_DIM;
}

template <class T, int N> INLINE void store_narrowed(T* to, const float (&values)[N]) {
  Pack<T, N> packed;
  UNROLL for (int i = 0; i < N / 2; i++) packed.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
  *reinterpret_cast<Pack<T, N>*>(to) = packed;
}

// Over each run of WIDTH lanes.
template <int WIDTH> INLINE float sum_over(float value) {
  UNROLL for (int offset = WIDTH / 2; offset; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
  return value;
}

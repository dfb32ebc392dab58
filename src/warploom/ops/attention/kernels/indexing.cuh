// Finding tokens: in dense tensors, in varlen batches and through page tables. Whatever an index tensor holds, no
// address outside a tensor comes of it.
#pragma once
#include "include/threads.cuh"

constexpr int MAX_INDEX = 0x7fff0000;  // leaves room for a last tile to overhang
constexpr Element NAN_ELEMENT{0x7fff};  // in either type
constexpr int WIDEST_DIM = HEAD_DIM > VALUE_DIM ? HEAD_DIM : VALUE_DIM;

INLINE int ceil_div(u32 count, u32 step) { return (count + step - 1) / step; }

// Bypasses L1, where a value that was read before the PDL wait could linger, unless none can change.
template <class Indices> INLINE auto fetch_index(const Indices& indices, u32 i, u32 j = 0, u32 k = 0) {
  const auto* address = indices.data + i * indices.strides[0] + j * indices.strides[1] + k * indices.strides[2];
  return Indices::CONSTANT ? __ldca(address) : __ldcg(address);
}

// Any negative value reads as -1.
template <class Indices> INLINE int read_index(const Indices& indices, int i, int j = 0, int k = 0) {
  const auto value = fetch_index(indices, i, j, k);
  return value < 0 ? -1 : value > MAX_INDEX ? MAX_INDEX : value;
}

// Where a token lies: in which batch entry or page, and where in that. Nowhere, if `outer` is negative.
struct Location { int outer, token; };
constexpr Location NOWHERE{-1, 0};

template <class Heads> INLINE auto head_start(const Heads& tensor, Location loc, u32 head) {
  const u32 outer = loc.outer, token = loc.token;
  return tensor.data + head * tensor.head_stride + outer * tensor.outer_stride + token * tensor.token_stride;
}

template <class Heads, class T> INLINE T& column_of(const Heads& tensor, T* start, int column) {
  return start[Heads::VECTORS ? column : column * tensor.column_stride];
}

struct Sequence {
  int index;
  int first_token, tokens;  // among all the call's queries
  int keys;
  int first_position;  // of its first query, among its keys
};

// A varlen batch has two more sequences, with no keys, for the tokens before its first start and after its last.
template <class Batch> INLINE int count_sequences(const Batch& batch) {
  return batch.sequences + (Batch::VARLEN ? 2 : 0);
}

template <class Batch> INLINE int query_start(const Batch& batch, int index) {
  if (index < 0) return 0;
  return index > batch.sequences ? batch.tokens : min(max(read_index(batch.starts, index), 0), batch.tokens);
}

// This thread's part of the check that a varlen batch's starts (cu_seqlens) lie among its tokens and never decrease. It
// takes every STRIDE-th sequence, COUNT at a time.
template <int STRIDE, int COUNT, class Batch> INLINE bool starts_ascend(const Batch& batch, int thread) {
  bool ascend = true;
  ROLLED for (int first = thread; first < batch.sequences; first += COUNT * STRIDE)
    UNROLL for (int i = 0; i < COUNT; i++) {
      const int index = min(first + i * STRIDE, batch.sequences - 1);
      const auto start = fetch_index(batch.starts, index), end = fetch_index(batch.starts, index + 1);
      ascend &= (start >= 0) & (start <= end) & (end <= batch.tokens);
    }
  return ascend;
}

template <class Batch> INLINE Sequence find_sequence(const Batch& batch, int number) {
  if constexpr (!Batch::PAGED) {
    return {number, number * batch.tokens, batch.tokens, batch.keys, batch.keys - batch.tokens};
  } else {
    const int index = number - Batch::VARLEN;
    const int length = index >= 0 && index < batch.sequences ? max(read_index(batch.lengths, index), 0) : 0;
    int first = index, tokens = 1;
    if constexpr (Batch::VARLEN) first = query_start(batch, index), tokens = query_start(batch, index + 1) - first;
    tokens = max(tokens, 0);
    // Tokens far past the table are moved to just past it, where they still find no page, and in bounded time.
    const int first_position = min(length - tokens, batch.keys);
    return {index, first, tokens, first_position + tokens, first_position};
  }
}

// A key's page, or its batch entry. Nothing is done with the value here, so the load can stay in flight.
template <class Batch> INLINE auto fetch_outer(const Batch& batch, int sequence, u32 key, bool exists) {
  if constexpr (Batch::PAGED) return exists ? fetch_index(batch.table, sequence, key / Batch::PAGE_SIZE) : -1;
  else return exists ? sequence : -1;
}

template <class Batch, class Outer> INLINE Location locate_key(const Batch& batch, Outer outer, u32 key) {
  if constexpr (!Batch::PAGED) return {outer, static_cast<int>(key)};
  else return outer >= 0 && outer < batch.pages ? Location{int(outer), int(key % Batch::PAGE_SIZE)} : NOWHERE;
}

template <class Batch> INLINE Location find_new_key(const Batch& batch, const Sequence& sequence, int position) {
  const bool exists = position >= 0 && position < min(sequence.keys, batch.keys);
  return locate_key(batch, fetch_outer(batch, sequence.index, position, exists), position);
}

// What `delta_prepare` leaves for `delta_scan`, for each token of a sequence that has several.
//
// With a chunk's keys K, queries Q and values V as rows, and g the decay from its start to each token, the state S
// [key, value] that it starts from gives
//     R = V - g K S,    O = g Q S + reads' R,    and next S = g[last] S + writes' R.
// `reads` and `writes` hold the chunk's triangular solve and its decays, and no element of them exceeds about 1. The
// usual form rounds the delta rule's corrections to 16 bits instead, and those cancel each other where keys repeat.
#pragma once
#include "ops/delta/batch.cuh"
#include "ops/delta/squares.cuh"

constexpr int CHUNK = LANES, CHUNK_SQUARES = CHUNK / SIDE, KEY_SQUARES = KEY_DIM / SIDE;

// Each is an odd number of vectors, so that eight rows in shared memory cover all its banks.
template <class T> struct alignas(VECTOR_BYTES) KeyRow { T columns[KEY_COLUMNS], unused[VECTOR]; };  // query, then key
struct alignas(VECTOR_BYTES) EffectRow {
  Element effects[KEY_DIM + CHUNK];  // its writes, and then its reads by each token of its chunk
  float decay;
};
static_assert(sizeof(KeyRow<Element>) == KEY_ROW_BYTES && sizeof(EffectRow) == EFFECT_ROW_BYTES);

// Both are [heads, tokens].
INLINE KeyRow<Element>* key_rows(const Arguments& a, i64 key_head, int token) {
  return reinterpret_cast<KeyRow<Element>*>(a.keys) + key_head * a.tokens + token;
}
INLINE EffectRow* effect_rows(const Arguments& a, i64 value_head, int token) {
  return reinterpret_cast<EffectRow*>(a.effects) + value_head * a.tokens + token;
}

// Single tokens are left to the recurrent kernel.
INLINE int count_chunks(int tokens) { return tokens > 1 ? (tokens + CHUNK - 1) / CHUNK : 0; }

template <class T> INLINE u32 address_of(const T& shared) { return __cvta_generic_to_shared(&shared); }

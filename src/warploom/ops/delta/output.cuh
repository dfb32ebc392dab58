// What comes after the delta rule: the gated RMSNorm.
#pragma once
#include "gemm/functions.cuh"
#include "ops/delta/batch.cuh"

constexpr int HEAD_VECTORS = VALUE_DIM / VECTOR;

template <class T> INLINE auto vector_at(const T* from) { return *reinterpret_cast<const Pack<T, VECTOR>*>(from); }

// By a block, for so many heads from `first`, of up to TOKENS of the sequence's tokens from `position`.
// results(token) is where their results lie.
template <int TOKENS, class Results>
INLINE void write_heads(const Arguments& a, const Sequence& sequence, int position, int first, int heads,
                        Results results) {
  const int vectors = heads * HEAD_VECTORS;
  ROLLED for (int own = threadIdx.x; own - lane_index() < vectors; own += THREADS) {
    const u32 at = min(own, vectors - 1), head = first + at / HEAD_VECTORS, column = at % HEAD_VECTORS * VECTOR;
    const auto gains = load_vector(a.norm_weight, a.norm_weight.data, column, VALUE_DIM);
    decltype(vector_at(results(0))) xs[TOKENS];
    Pack<Element, VECTOR> gates[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; t++) {
      const int token = sequence.first + min(position + t, sequence.tokens - 1);
      xs[t] = vector_at(results(token) + at * VECTOR);
      gates[t] = vector_at(head_start(a.gate, token, head / GROUP, head % GROUP) + column);
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
      float squares = 0, values[VECTOR];
      UNROLL for (int i = 0; i < VECTOR; i++) squares += xs[t][i] * xs[t][i];
      // The queries were never divided by the root of KEY_DIM, which only eps can tell.
      const float scale = rsqrtf(sum_over<HEAD_VECTORS>(squares) / VALUE_DIM + a.eps * KEY_DIM);
      UNROLL for (int i = 0; i < VECTOR; i++) {
        const float gate = gates[t][i];
        values[i] = sequence.live() ? xs[t][i] * scale * gains[i] * gate * sigmoid(gate) : sequence.filler;
      }
      if (own < vectors && position + t < sequence.tokens)
        store_narrowed(out_start(a, sequence.first + position + t, head) + column, values);
    }
  }
}

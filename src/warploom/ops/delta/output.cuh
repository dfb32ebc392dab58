// What comes after the delta rule: the gated RMSNorm.
#pragma once
#include "gemm/functions.cuh"
#include "ops/delta/batch.cuh"

constexpr int HEAD_VECTORS = VALUE_DIM / VECTOR;

// By a block, for so many of a token's heads. load(i) gives vector i of their results.
template <class Load>
INLINE void write_heads(const Arguments& a, const Sequence& sequence, int token, int first, int heads, Load load) {
  const int vectors = heads * HEAD_VECTORS;
  ROLLED for (int own = threadIdx.x; own - lane_index() < vectors; own += THREADS) {
    const int at = min(own, vectors - 1), head = first + at / HEAD_VECTORS, column = at % HEAD_VECTORS * VECTOR;
    const auto results = load(at);
    const auto gate = *reinterpret_cast<const Pack<Element, VECTOR>*>(
        head_start(a.gate, token, head / GROUP, head % GROUP) + column);
    const auto gains = load_vector(a.norm_weight, a.norm_weight.data, column, VALUE_DIM);
    float squares = 0, values[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; i++) squares += results[i] * results[i];
    // The queries were never divided by the root of KEY_DIM, which only eps can tell.
    const float scale = rsqrtf(sum_over<HEAD_VECTORS>(squares) / VALUE_DIM + a.eps * KEY_DIM);
    UNROLL for (int i = 0; i < VECTOR; i++)
      values[i] = sequence.live() ? results[i] * scale * gains[i] * gate[i] * sigmoid(gate[i]) : sequence.filler;
    if (own < vectors) store_narrowed(out_start(a, token, head) + column, values);
  }
}

// A decoding step's scores: each warp multiplies a head's QUERIES queries by as many of its keys, from global memory.
#pragma once
#include "include/threads.cuh"
#include "probe/kernels/wmma.cuh"

INLINE void score_keys(const Arguments& a) {
  const int keys = a.keys, first = (blockIdx.x * THREADS / LANES + warp_index()) * QUERIES;
  const int head = first / keys, key = first % keys, pitch = COLUMN_MAJOR ? DIM : keys;
  const f16 *queries = a.q + head * QUERIES * DIM, *cache = a.k + head * a.keys * DIM;
  Square<QUERIES> square;
  UNROLL for (int term = 0; term < DIM; term += MMA_DEPTH) {
    const f16* right = cache + (COLUMN_MAJOR ? key * DIM + term : term * keys + key);
    square.add(__cvta_generic_to_global(queries + term), DIM, __cvta_generic_to_global(right), pitch);
  }
  square.store(a.scores + head * a.keys * QUERIES + key, keys);
}

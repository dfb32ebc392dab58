// Every warp reads columns of a tile in shared memory, each lane from a row of its own.
#pragma once
#include "include/threads.cuh"
#include "probe/kernels/repeat.cuh"

static_assert(COLUMNS == BATCH);

// A word holds its own index, so a thread's total shows what it read.
INLINE void read_columns(const Arguments& a) {
  __shared__ volatile int tile[LANES * LONGEST_STRIDE];
  for (int word = threadIdx.x; word < LANES * LONGEST_STRIDE; word += THREADS) tile[word] = word;
  __syncthreads();
  const int row = lane_index() * a.stride, twist = a.swizzled ? lane_index() : 0;
  u32 total = 0;
  repeat(a.rounds, [&](int column) { total += tile[row + (column ^ twist)]; });
  a.totals[blockIdx.x * THREADS + threadIdx.x] = total;
}

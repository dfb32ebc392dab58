// The GEMM from stages that cp.async fills. Each warp takes a Square, which wmma.cuh or mma_sync.cuh has defined.
#pragma once
#include "include/copy/cp_async.cuh"
#include "include/threads.cuh"
#include "probe/kernels/tile.cuh"

// A stage holds x's lines and then the weight's, PITCH elements apart, which keeps their banks apart too.
INLINE u32 line_address(int step, int line) {
  return shared_address((step % STAGES * (TILE_ROWS + TILE_COLUMNS) + line) * PITCH * sizeof(f16));
}

template <int LINES> INLINE void copy_lines(u32 to, const f16* from) {
  constexpr int LINE_VECTORS = SLAB / VECTOR;
  const int first = threadIdx.x / LINE_VECTORS, column = threadIdx.x % LINE_VECTORS * VECTOR;
  UNROLL for (int below = 0; below < LINES; below += THREADS / LINE_VECTORS)
    copy_vector_async(to + ((first + below) * PITCH + column) * sizeof(f16), from + (first + below) * SIZE + column);
}

// A group is committed even past the last step, so that a wait always counts the same number.
INLINE void fetch(const Arguments& a, int step) {
  if (step < STEPS) {
    copy_lines<TILE_ROWS>(line_address(step, 0), a.x + tile_row() * SIZE + step * SLAB);
    copy_lines<TILE_COLUMNS>(line_address(step, TILE_ROWS), a.weight + tile_column() * SIZE + step * SLAB);
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

INLINE void cp_async_gemm(const Arguments& a) {
  constexpr int ACROSS = TILE_COLUMNS / WARP_SIDE;
  const int row = warp_index() / ACROSS * WARP_SIDE, column = warp_index() % ACROSS * WARP_SIDE;
  Square<WARP_SIDE> square;
  UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(a, step);
  ROLLED for (int step = 0; step < STEPS; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();  // this step has landed, and no warp still reads the one before
    fetch(a, step + STAGES - 1);
    const u32 left = line_address(step, row), right = line_address(step, TILE_ROWS + column);
    UNROLL for (int at = 0; at < LINE_BYTES; at += MMA_DEPTH_BYTES<false>)
      square.add(left + at, PITCH, right + at, PITCH);
  }
  square.store(a.out + (tile_row() + row) * SIZE + tile_column() + column, SIZE);
}

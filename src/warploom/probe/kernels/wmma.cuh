// A warp's square of a GEMM, through WMMA. Operands are addresses in WMMA_SPACE, and pitches count elements.
#pragma once
#include "probe/kernels/sums.cuh"

#define LOAD_FRAGMENT(OPERAND, words, address, pitch)                                                             \
  asm volatile("wmma.load" OPERAND WMMA_SHAPE WMMA_SPACE ".sync.aligned.f16"                                      \
               "{%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"                                                      \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]), "=r"(words[4]), "=r"(words[5]),  \
                 "=r"(words[6]), "=r"(words[7]) : "l"(address), "r"(pitch) : "memory")

INLINE void store_fragment(float* corner, int pitch, const u32* sums) {
  asm volatile("wmma.store.d.sync.aligned.row" WMMA_SHAPE ".global.f32 [%0], {%2, %3, %4, %5, %6, %7, %8, %9}, %1;"
               ::"l"(corner), "r"(pitch), "r"(sums[0]), "r"(sums[1]), "r"(sums[2]), "r"(sums[3]), "r"(sums[4]),
                 "r"(sums[5]), "r"(sums[6]), "r"(sums[7]) : "memory");
}
// On Hopper, fragments of fp32 and of fp16 hold the same elements in the same order.
INLINE void store_fragment(f16* corner, int pitch, const u32* sums) {
  asm volatile("wmma.store.d.sync.aligned.row" WMMA_SHAPE ".global.f16 [%0], {%2, %3, %4, %5}, %1;"
               ::"l"(corner), "r"(pitch), "r"(pair_of(sums, 0)), "r"(pair_of(sums, 1)), "r"(pair_of(sums, 2)),
                 "r"(pair_of(sums, 3)) : "memory");
}

template <int SIDE> class Square {
  static constexpr int DOWN = SIDE / WMMA_ROWS, ACROSS = SIDE / WMMA_COLUMNS;
  u32 sums[DOWN][ACROSS][SUM_WORDS] = {};

 public:
  // The next 16 terms.
  INLINE void add(u64 left, int left_pitch, u64 right, int right_pitch) {
    u32 lefts[DOWN][FRAGMENT_WORDS], rights[ACROSS][FRAGMENT_WORDS];
    const int column_bytes = (COLUMN_MAJOR ? right_pitch : 1) * sizeof(f16), row_bytes = left_pitch * sizeof(f16);
    UNROLL for (int i = 0; i < DOWN; i++)
      LOAD_FRAGMENT(".a.row", lefts[i], left + i * WMMA_ROWS * row_bytes, left_pitch);
    UNROLL for (int j = 0; j < ACROSS; j++)
      LOAD_FRAGMENT(".b" WMMA_LAYOUT, rights[j], right + j * WMMA_COLUMNS * column_bytes, right_pitch);
    UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int j = 0; j < ACROSS; j++)
      mma(sums[i][j], lefts[i], rights[j]);
  }

  template <class T> INLINE void store(T* corner, int pitch) const {
    UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int j = 0; j < ACROSS; j++)
      store_fragment(corner + i * WMMA_ROWS * pitch + j * WMMA_COLUMNS, pitch, sums[i][j]);
  }
};

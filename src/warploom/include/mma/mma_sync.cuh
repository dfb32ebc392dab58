// A warp's MMA from registers: a patch of accumulators, by MMA_DEPTH.
#pragma once
#include "include/mma/fragments.cuh"

template <class T> INLINE void mma_sync(float* sums, const u32 (&left)[4], const u32* right) {
#define MMA_SYNC(type)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"        \
      "{%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])               \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (SAME<T, f16>) MMA_SYNC("f16");
  else MMA_SYNC("bf16");
#undef MMA_SYNC
}

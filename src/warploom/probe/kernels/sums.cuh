// Sums are kept as words: one fp32 value in each, or two fp16 values.
#pragma once
#include "include/mma/wgmma.cuh"

constexpr int PAIR_WORDS = 2 * sizeof(Accumulator) / sizeof(u32), PATCH_WORDS = PATCH_VALUES / 2 * PAIR_WORDS;

// As two fp16 values.
INLINE u32 pair_of(const u32* sums, int pair) {
  if constexpr (SAME<Accumulator, f16>) return sums[pair];
  else return narrow_pair<f16>(__uint_as_float(sums[2 * pair]), __uint_as_float(sums[2 * pair + 1]));
}

// A warp's 16 rows of COLUMNS results, as mma.sync and wgmma leave them.
template <int COLUMNS> INLINE void store_patches(f16* corner, int pitch, const u32* sums) {
  f16* const mine = corner + patch_row() * pitch + patch_column();
  UNROLL for (int patch = 0; patch < COLUMNS / PATCH_COLUMNS; patch++) UNROLL for (int half = 0; half < 2; half++)
    *reinterpret_cast<u32*>(mine + half * PATCH_HALF * pitch + patch * PATCH_COLUMNS) =
        pair_of(sums + patch * PATCH_WORDS, half);
}

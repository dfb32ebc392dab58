// A warp's square of a GEMM, through ldmatrix and mma.sync. It is called as wmma.cuh's is.
#pragma once
#include "include/internal.cuh"
#include "probe/kernels/sums.cuh"

template <int SIDE> class Square {
  static constexpr int STRIPS = SIDE / WARP_ROWS, STRIP_WORDS = 4;
  u32 sums[STRIPS][SIDE / PATCH_COLUMNS * PATCH_WORDS] = {};

  // Of 16 lines: the first eight terms of the upper and of the lower lines, then the last eight of each.
  static INLINE void load_strips(u32 (&strips)[STRIPS][STRIP_WORDS], u32 address, int pitch) {
    const u32 mine = address + (lane_index() % WARP_ROWS * pitch + lane_index() / WARP_ROWS * VECTOR) * sizeof(f16);
    UNROLL for (int i = 0; i < STRIPS; i++) load_matrices(strips[i], mine + i * WARP_ROWS * pitch * sizeof(f16));
  }

 public:
  INLINE void add(u32 left, int left_pitch, u32 right, int right_pitch) {
    u32 lefts[STRIPS][STRIP_WORDS], rights[STRIPS][STRIP_WORDS];
    load_strips(lefts, left, left_pitch);
    load_strips(rights, right, right_pitch);
    UNROLL for (int i = 0; i < STRIPS; i++) UNROLL for (int patch = 0; patch < SIDE / PATCH_COLUMNS; patch++) {
      const u32 columns[] = {rights[patch / 2][patch % 2], rights[patch / 2][patch % 2 + 2]};
      mma(sums[i] + patch * PATCH_WORDS, lefts[i], columns);
    }
  }

  INLINE void store(f16* corner, int pitch) const {
    UNROLL for (int i = 0; i < STRIPS; i++) store_patches<SIDE>(corner + i * WARP_ROWS * pitch, pitch, sums[i]);
  }
};

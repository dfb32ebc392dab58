// A box is 16 rows of a warp's results. Between its registers and shared memory, where it lies as TMA expects it.
#pragma once
#include "gemm/mainloop.cuh"

constexpr int BOX_LINE_BYTES = BOX_COLUMNS * sizeof(Output), BOX_BYTES = WARP_ROWS * BOX_LINE_BYTES;
constexpr int BOX_PATCHES = BOX_COLUMNS / PATCH_COLUMNS, BOX_VALUES = BOX_PATCHES * PATCH_VALUES;
constexpr int BOXES_ACROSS = TILE_COLUMNS / BOX_COLUMNS, BOXES = MMA_BLOCKS * BOXES_ACROSS;

INLINE Corner box_corner(Corner first, int box) {
  return {first.row + box / BOXES_ACROSS * MMA_ROWS, first.column + box % BOXES_ACROSS * BOX_COLUMNS};
}

INLINE u32 box_offset(int row, int column) {
  return swizzle<BOX_LINE_BYTES>(row * BOX_LINE_BYTES + column * sizeof(Output));
}

// Of a thread's values 2 * pair and 2 * pair + 1.
INLINE u32 pair_offset(int pair) {
  return box_offset(patch_row() + pair % 2 * PATCH_HALF, patch_column() + pair / 2 * PATCH_COLUMNS);
}

// Rounded to the nearest and saturated. Written as one statement, ptxas makes one instruction of it.
INLINE u16 narrow_to_bytes(float low, float high) {
  u32 word;
#define ROUND_AND_PACK(type)                                                  \
  asm("{ .reg .s32 l, h; cvt.rni.s32.f32 l, %1; cvt.rni.s32.f32 h, %2;"       \
      "cvt.pack.sat." type ".s32.b32 %0, h, l, 0; }" : "=r"(word) : "f"(low), "f"(high))
  if constexpr (SAME<Output, u8>) ROUND_AND_PACK("u8");
  else ROUND_AND_PACK("s8");
  return word;
}

// By way of 32 bits, since a byte's own conversion is four times as slow.
template <class T> INLINE float widen_byte(u32 word, int index) {
  constexpr u32 SIGN_ABOVE = 0x8880, ZEROS_ABOVE = 0x4440, EVERY_PLACE = 0x1111;
  const u32 selector = SAME<T, i8> ? SIGN_ABOVE + index * EVERY_PLACE : ZEROS_ABOVE + index;
  int whole;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(whole) : "r"(word), "r"(selector));
  return whole;
}

template <class T = Output> INLINE void stage_box(u32 staging, const float (&results)[BOX_VALUES]) {
  if constexpr (sizeof(T) == sizeof(u16)) {
    UNROLL for (int patch = 0; patch < BOX_PATCHES; patch += 2) {
      u32 words[4];
      const float* values = results + patch * PATCH_VALUES;
      UNROLL for (int i = 0; i < 4; i++) words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
      const int row = lane_index() % WARP_ROWS, vector = patch + lane_index() / WARP_ROWS;
      store_matrices(shared_address(staging + box_offset(row, vector * VECTOR)), words);
    }
  } else {
    UNROLL for (int pair = 0; pair < BOX_VALUES / 2; pair++) {
      const float low = results[2 * pair], high = results[2 * pair + 1];
      if constexpr (SAME<T, float>) shared_at<float2>(staging + pair_offset(pair)) = {low, high};
      else shared_at<u16>(staging + pair_offset(pair)) = narrow_to_bytes(low, high);
    }
  }
}

// The inverse, for what was copied there from a tensor whose type is as wide as the result's.
template <class T> INLINE void unstage_box(float (&values)[BOX_VALUES], u32 staging, const T*) {
  if constexpr (sizeof(T) == sizeof(u16)) {
    UNROLL for (int patch = 0; patch < BOX_PATCHES; patch += 2) {
      Pack<T, 2 * PATCH_VALUES> both;
      const int row = lane_index() % WARP_ROWS, vector = patch + lane_index() / WARP_ROWS;
      load_matrices(both.words, shared_address(staging + box_offset(row, vector * VECTOR)));
      UNROLL for (int i = 0; i < 2 * PATCH_VALUES; i++) values[patch * PATCH_VALUES + i] = both[i];
    }
  } else {
    UNROLL for (int i = 0; i < BOX_VALUES; i++)
      values[i] = widen_byte<T>(shared_at<u16>(staging + pair_offset(i / 2)), i % 2);
  }
}

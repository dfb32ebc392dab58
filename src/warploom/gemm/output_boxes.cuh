// Moves an epilogue subtile, which is a TMA box of 16 rows of a warp's results, between registers and shared memory.
#pragma once
#include "gemm/common.cuh"

// Rounded to the nearest and saturated. Written as one statement, ptxas makes one instruction of it.
template <class T> INLINE u16 narrow_to_bytes(float low, float high) {
  u32 word;
#define ROUND_AND_PACK(type)                                                  \
  asm("{ .reg .s32 l, h; cvt.rni.s32.f32 l, %1; cvt.rni.s32.f32 h, %2;"       \
      "cvt.pack.sat." type ".s32.b32 %0, h, l, 0; }" : "=r"(word) : "f"(low), "f"(high))
  if constexpr (SAME<T, u8>) ROUND_AND_PACK("u8");
  else ROUND_AND_PACK("s8");
  return word;
}

// Through int32, since a byte's own conversion is four times as slow.
template <class T> INLINE float upcast_byte(u32 word, int index) {
  constexpr u32 SIGN_ABOVE = 0x8880, ZEROS_ABOVE = 0x4440, EVERY_PLACE = 0x1111;
  const u32 selector = SAME<T, i8> ? SIGN_ABOVE + index * EVERY_PLACE : ZEROS_ABOVE + index;
  int whole;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(whole) : "r"(word), "r"(selector));
  return whole;
}

// A warp has COUNT boxes in each tile.
template <class C, class Output, int COLUMNS> struct OutputBoxes {
  static constexpr int ITEM_BYTES = sizeof(Output), ROW_BYTES = COLUMNS * ITEM_BYTES, BYTES = WARP_ROWS * ROW_BYTES;
  static constexpr int PATCHES = COLUMNS / PATCH_COLUMNS, VALUES = PATCHES * PATCH_VALUES;
  static constexpr int WIDTH = COLUMNS, ACROSS = C::Tile::N / COLUMNS, COUNT = C::Mma::BLOCKS * ACROSS;

  static INLINE Coord origin(Coord first, int box) {
    return {first.row + box / ACROSS * MMA_ROWS, first.column + box % ACROSS * COLUMNS};
  }
  static INLINE u32 offset(int row, int column) {
    return swizzle<ROW_BYTES>(row * ROW_BYTES + column * sizeof(Output));
  }
  // Of a thread's values 2 * pair and 2 * pair + 1.
  static INLINE u32 pair_offset(int pair) {
    return offset(patch_row() + pair % 2 * PATCH_HALF, patch_column() + pair / 2 * PATCH_COLUMNS);
  }

  static INLINE void stage(u32 box, const float (&results)[VALUES]) {
    if constexpr (ITEM_BYTES == sizeof(u16)) {
      UNROLL for (int patch = 0; patch < PATCHES; patch += 2) {
        u32 words[4];
        const float* values = results + patch * PATCH_VALUES;
        UNROLL for (int i = 0; i < 4; i++) words[i] = narrow_pair<Output>(values[2 * i], values[2 * i + 1]);
        const int row = lane_index() % WARP_ROWS, vector = patch + lane_index() / WARP_ROWS;
        store_matrices(shared_address(box + offset(row, vector * VECTOR)), words);
      }
    } else {
      UNROLL for (int pair = 0; pair < VALUES / 2; pair++) {
        const float low = results[2 * pair], high = results[2 * pair + 1];
        if constexpr (SAME<Output, float>) shared_at<float2>(box + pair_offset(pair)) = {low, high};
        else shared_at<u16>(box + pair_offset(pair)) = narrow_to_bytes<Output>(low, high);
      }
    }
  }

  // The inverse, for what was copied there from a tensor whose type is as wide as the result's.
  template <class T> static INLINE void unstage(float (&values)[VALUES], u32 box, const T*) {
    if constexpr (sizeof(T) == sizeof(u16)) {
      UNROLL for (int patch = 0; patch < PATCHES; patch += 2) {
        Pack<T, 2 * PATCH_VALUES> both;
        const int row = lane_index() % WARP_ROWS, vector = patch + lane_index() / WARP_ROWS;
        load_matrices(both.words, shared_address(box + offset(row, vector * VECTOR)));
        UNROLL for (int i = 0; i < 2 * PATCH_VALUES; i++) values[patch * PATCH_VALUES + i] = both[i];
      }
    } else {
      UNROLL for (int i = 0; i < VALUES; i++)
        values[i] = upcast_byte<T>(shared_at<u16>(box + pair_offset(i / 2)), i % 2);
    }
  }
};

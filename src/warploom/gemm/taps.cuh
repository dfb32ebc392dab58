// Where the parts of a convolution's x come from. K runs over the filter's taps, each in pieces of its channels.
#pragma once
#include "gemm/schedule.cuh"
#include "include/internal.cuh"

// A slab of x is one piece, or two that lie one after the other with lines half as long.
constexpr int SLAB_PIECES = LINE_BYTES / PIECE_BYTES, PIECE = X_LINE / SLAB_PIECES;
constexpr int DOWN = 0, ACROSS = 1;

// One past the last tap has only channels that do not exist, which read as zeros.
struct Piece {
  int tap, channel;

  template <class Taps> static INLINE Piece of(const Taps& taps, int index) {
    const int tap = min(index / taps.pieces, taps.count - 1);
    return {tap, (index - tap * taps.pieces.value) * PIECE};
  }
};

// In an image, or in its padding.
struct Pixel {
  int image, y, x;

  // Under the first tap, for a row of x.
  template <class Taps> static INLINE Pixel first(const Taps& taps, int row) {
    const int line = row / taps.places[ACROSS];
    return {line / taps.places[DOWN], line % taps.places[DOWN] * taps.stride[DOWN] - taps.padding[DOWN],
            row % taps.places[ACROSS] * taps.stride[ACROSS] - taps.padding[ACROSS]};
  }
  // From there to another tap.
  template <class Taps> static INLINE Pixel offset(const Taps& taps, int tap) {
    return {0, tap / taps.window_width * taps.dilation[DOWN], tap % taps.window_width * taps.dilation[ACROSS]};
  }
};

// TMA's im2col copy of one piece, for a run of rows of x. The hardware follows the window from line to line and from
// image to image, and fills in the padding.
struct PatchBox {
  const TensorMap& map;
  int channel;
  Pixel first, offset;

  INLINE void load(u32 to, u32 barrier, u64) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 ::"r"(to), "l"(&map), "r"(channel), "r"(first.x), "r"(first.y), "r"(first.image), "r"(barrier),
                 "h"(u16(offset.x)), "h"(u16(offset.y)) : "memory");
  }
  INLINE void multicast(u16 blocks, u32 to, u32 barrier, u64) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;"
                 ::"r"(to), "l"(&map), "r"(channel), "r"(first.x), "r"(first.y), "r"(first.image), "r"(barrier),
                 "h"(u16(offset.x)), "h"(u16(offset.y)), "h"(blocks) : "memory");
  }
};

// The row of the source under a tap, or a number outside the source's rows if there is none.
template <class Taps> INLINE int source_row(const Taps& taps, int row, int tap) {
  if constexpr (requires { taps.table; }) {
    return taps.table[tap * taps.pitch + row];
  } else {
    const Pixel first = Pixel::first(taps, row), offset = Pixel::offset(taps, tap);
    const u32 y = first.y + offset.y, x = first.x + offset.x, height = taps.image[DOWN], width = taps.image[ACROSS];
    return y < height && x < width ? (first.image * height + y) * width + x : ~0u;
  }
}

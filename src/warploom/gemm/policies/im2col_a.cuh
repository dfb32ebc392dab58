// A: the pixels under a convolution's window, by TMA's im2col mode.
#pragma once
#include "gemm/policies/dense_a.cuh"
#include "gemm/im2col.cuh"

// One piece, for a run of rows of A. The hardware follows the window from line to line and from image to image, and
// fills in the padding.
struct Im2colBox {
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

template <class C, int PIECE_BYTES> struct Im2colA : DenseA<C, PIECE_BYTES> {
  using Im2colA::DenseA::DenseA;

  static INLINE Pixel origin(const Arguments& a, int row) { return Pixel::first(a.taps, row); }
  static INLINE Im2colBox box(const auto& load, int index) {
    const TensorMap& map = Im2colA::map(load);
    const Piece piece = Piece::of(load.a.taps, index, Im2colA::PIECE);
    return {map, piece.channel, load.a_origin, Pixel::offset(load.a.taps, piece.tap)};
  }
};

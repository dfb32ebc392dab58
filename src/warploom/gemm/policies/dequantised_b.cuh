// What the weight-only formats share: the consumers upcast B in registers, and multiply it from there. A thread takes
// two neighbouring rows of B, and so has neighbouring results to store. Each format adds:
//
//   Stored                              the bits that a thread needs for one K block
//   read(stored, now, block, k_block)   loads them. `stored` has those of the K block before, if the stage has one.
//   upcast(stored, k, i)                register i of the K block's MMA k, exactly, but for its scale
//   scale(stored, k, row)               that scale, which is the same for GROUP_MMAS of them
#pragma once
#include "gemm/policies/dense_b.cuh"
#include "include/pair.cuh"

// What it takes to hold a group's scale in A's type.
enum class ScaleTerms { NONE, ONE, TWO };

template <class Loader> struct DequantisedB : Loader {
  using Loader::Loader;
  static constexpr bool DEQUANTISES = true;

  // The first of the warp's sixteen rows in its first block.
  INLINE u32 warp_row() const { return this->first_row + threadIdx.x / LANES % GROUP_WARPS * WARP_ROWS; }
};

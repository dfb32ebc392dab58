// TMA boxes of more than two axes. Like internal.cuh, this stays out of users' kernels.
#pragma once
#include "include/copy/tma.cuh"

// A TMA box of one matrix in a stack of them.
struct Box3 {
  const TensorMap& map;
  int column, row, matrix;

  INLINE void load(u32 to, u32 barrier, u64 policy) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "l"(policy) : "memory");
  }
};

// A TMA box of a tensor with four axes, innermost first.
struct Box4 {
  const TensorMap& map;
  int x, y, z, w;

  INLINE void load(u32 to, u32 barrier, u64 policy) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier), "l"(policy) : "memory");
  }
};

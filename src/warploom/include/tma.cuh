// Box copies by the tensor memory accelerator. One thread issues each; boxes may overhang, and read zeros there.
#pragma once
#include "include/types.cuh"

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// The hardware's default. A created evict_normal policy is not the same: under that, tiles that several SMs read at
// once arrive about a third more slowly.
constexpr u64 DEFAULT_POLICY = u64{1} << 60;

// Data that is read once should be the first to leave L2.
INLINE u64 cache_policy(bool read_once) {
  u64 evict_first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(evict_first));
  return read_once ? evict_first : DEFAULT_POLICY;
}

// Contiguous bytes: a multiple of 16, at addresses that are too. `blocks` is as for a box.
INLINE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u16 blocks) {
  if (blocks & (blocks - 1))
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(blocks) : "memory");
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

struct Box {
  const TensorMap& map;
  int column, row;

  // With several bits in `blocks`, the data and the barrier's count reach the same addresses in each of those blocks.
  INLINE void load(u32 to, u32 barrier, u16 blocks, u64 policy) const {
    if (blocks & (blocks - 1))
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                   ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
                   ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks), "l"(policy) : "memory");
    else
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                   ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy) : "memory");
  }

  // L2 is coherent, so this is safe even while another kernel is writing the box.
  INLINE void prefetch(u64 policy) const {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;"
                 ::"l"(&map), "r"(column), "r"(row), "l"(policy));
  }

  INLINE void store(u32 from) const {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
  }
};

// Brings contiguous bytes as far as L2. The same limits as for load_bytes.
INLINE void prefetch_bytes(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Returns when all but the thread's latest PENDING stores have finished with their shared memory.
template <int PENDING> INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

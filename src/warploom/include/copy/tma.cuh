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

// A multicast's data and its barrier's count reach the same addresses in each block whose bit is set in `blocks`.
struct Bytes {
  const void* start;
  u32 count;  // like the address, a multiple of 16

  INLINE void load(u32 to, u32 barrier, u64 policy) const {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(start), "r"(count), "r"(barrier), "l"(policy) : "memory");
  }
  INLINE void multicast(u16 blocks, u32 to, u32 barrier, u64 policy) const {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;"
                 ::"r"(to), "l"(start), "r"(count), "r"(barrier), "h"(blocks), "l"(policy) : "memory");
  }
  INLINE void prefetch() const { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(count)); }
};

struct Box {
  const TensorMap& map;
  int column, row;

  INLINE void load(u32 to, u32 barrier, u64 policy) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy) : "memory");
  }
  INLINE void multicast(u16 blocks, u32 to, u32 barrier, u64 policy) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks), "l"(policy) : "memory");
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

// Returns when all but the thread's latest PENDING stores have finished with their shared memory.
template <int PENDING> INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

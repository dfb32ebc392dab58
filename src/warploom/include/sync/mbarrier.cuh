// mbarriers. Kernels reach them only through the types of pipeline.cuh and groups.cuh.
#pragma once
#include "include/shared.cuh"
#include "include/sync/cluster.cuh"
#include "include/threads.cuh"
#include "include/watch.cuh"

// Blocks of a cluster, by rank.
struct Peers {
  int first = 0, count = 1, stride = 1;

  INLINE int rank(int index) const { return first + index * stride; }
};

INLINE Peers whole_cluster() { return {0, cluster_blocks(), 1}; }

namespace detail {

// `step` only labels what a trace or a fault reports.
struct Barrier {
  u32 address, step = 0;

  INLINE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  // One arrival from the calling thread, and the phase also waits for so many bytes of copies.
  INLINE void expect(u32 bytes) const {
    trace_event(Event::EXPECT, address, bytes, step);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // The phase also waits for the asynchronous copies that the calling thread has begun. It counts as no arrival.
  INLINE void await_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  // One arrival for the whole warp.
  INLINE void arrive() const {
    trace_event(Event::ARRIVE, address, cluster_rank(), step);
    __syncwarp();
    if (lane_index() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // One arrival for the whole warp in each of the peers. It says that the warp has finished reading, and no more.
  INLINE void arrive(Peers peers) const {
    if constexpr (WATCHING)
      for (int i = 0; i < peers.count; i++) trace_event(Event::ARRIVE, address, peers.rank(i), step);
    __syncwarp();
    if (lane_index() < peers.count)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                   ::"r"(peer_address(address, peers.rank(lane_index()))) : "memory");
  }
  // Returns once the phase of this parity has ended. On a new barrier, 1 passes at once.
  template <bool FOR_PEER_STORES = false> INLINE void wait(u32 parity) const {
    if constexpr (WATCHING) watch_wait(address, parity, step);
    else if constexpr (FOR_PEER_STORES)
      asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;"
                   "@!p bra again; }" ::"r"(address), "r"(parity) : "memory");
    else
      asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                   ::"r"(address), "r"(parity) : "memory");
  }
};

template <u32 OFFSET, int COUNT, int ARRIVALS> struct Barriers {
  static INLINE Barrier at(int index, u32 step = 0) { return {shared_address(OFFSET + index * sizeof(u64)), step}; }
  // By one thread. ARRIVALS come from each of `blocks` blocks.
  static INLINE void init(int blocks) {
    UNROLL for (int index = 0; index < COUNT; index++) at(index).init(ARRIVALS * blocks);
  }
};

}  // namespace detail

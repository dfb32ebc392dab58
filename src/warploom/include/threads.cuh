// Where a thread is, and how warps wait for one another without an mbarrier.
#pragma once
#include "include/sync/pdl.cuh"

INLINE int lane_index() { return threadIdx.x % LANES; }

// For a whole warp only: a lane that calls it alone waits for ever. The shuffle tells the compiler that the value is
// the same in every lane, which keeps addresses in uniform registers.
INLINE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0); }

// True in one lane of a converged warp, and always the same one.
INLINE bool elect_lane() {
#ifdef WARPLOOM_WATCH
  return lane_index() == 0;  // which records the warp's events
#else
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
#endif
}

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

INLINE void exit_thread() { asm volatile("exit;" ::: "memory"); }

namespace detail {
#ifdef WARPLOOM_WATCH
INLINE void watch_sync(int id, u32 warps);  // in watch.cuh
#else
INLINE void watch_sync(int, u32) {}
#endif
}  // namespace detail

template <int ID, int WARPS> INLINE void sync_warps() {
  detail::watch_sync(ID, WARPS);
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(WARPS * LANES) : "memory");
}
template <int WARPS> INLINE void sync_warps(int id) {
  detail::watch_sync(id, WARPS);
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(WARPS * LANES) : "memory");
}

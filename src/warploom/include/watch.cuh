// Trace and debug modes, for pipeline/watch.py. Unless WARPLOOM_WATCH is defined, none of this reaches a kernel.
#pragma once
#include "include/shared.cuh"
#include "include/threads.cuh"

namespace detail {

enum class Event : u32 { WAIT = 1, ARRIVE, EXPECT, STUCK };

#ifndef WARPLOOM_WATCH
constexpr bool WATCHING = false;
INLINE void note(Event, u32, u32, u32) {}
INLINE void watch_wait(u32, u32, u32) {}
#else
constexpr bool WATCHING = true;

struct Record {
  u64 start, end;  // nanoseconds
  Event event;
  u32 offset;
  u32 value;  // the parity waited for, the rank signalled, or the bytes expected
  u32 step;
};

// The grid's first `warps` warps each have `capacity` records and a count. Every warp has one for an endless wait.
struct Watch {
  Record* records;
  u32* counts;
  Record* stuck;  // in host memory, which can be read whatever becomes of the kernel
  u64 warps, capacity, patience;
};
extern "C" { __device__ Watch warploom_watch; }

INLINE u64 grid_warp() { return u64{blockIdx.x} * (blockDim.x / LANES) + threadIdx.x / LANES; }

INLINE Record record(Event event, u32 address, u32 value, u32 step, u64 start) {
  const u64 end = nanoseconds();
  return {start ? start : end, end, event, address - shared_address(0), value, step};
}

INLINE void note(Event event, u32 address, u32 value, u32 step, u64 start = 0) {
  const Watch& watch = warploom_watch;
  if (lane_index() != 0 || grid_warp() >= watch.warps) return;
  const u32 index = watch.counts[grid_warp()]++;
  if (index < watch.capacity)
    watch.records[grid_warp() * watch.capacity + index] = record(event, address, value, step, start);
}

// A warp that runs out of patience exits. Those that depend on it then do the same, and the kernel ends without a trap.
INLINE void watch_wait(u32 address, u32 parity, u32 step) {
  const u64 start = nanoseconds();
  for (u32 passed = 0; !passed;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(address), "r"(parity) : "memory");
    if (!passed && nanoseconds() - start > warploom_watch.patience) {
      warploom_watch.stuck[grid_warp()] = record(Event::STUCK, address, parity, step, start);
      exit_thread();
    }
  }
  note(Event::WAIT, address, parity, step, start);
}
#endif

}  // namespace detail

// The tracer and watchdog of trace and debug modes, for pipeline/watch.py. Without WARPLOOM_WATCH, they compile away.
#pragma once
#include "include/shared.cuh"
#include "include/threads.cuh"

namespace detail {

enum class Event : u32 { WAIT = 1, ARRIVE, EXPECT, STUCK, STUCK_AT_SYNC, RELEASED_AGAIN };

#ifndef WARPLOOM_WATCH
constexpr bool WATCHING = false;
INLINE void trace_event(Event, u32, u32, u32) {}
INLINE void watch_wait(u32, u32, u32) {}
struct ReleaseWatch {
  INLINE void watch_release(u32, u32) const {}
};
#else
constexpr bool WATCHING = true;
constexpr int NAMED_BARRIERS = 16;

struct Record {
  u64 start, end;  // nanoseconds
  Event event;
  u32 offset;
  u32 value;  // the parity waited for, the rank signalled, the bytes expected, or a named barrier's id
  u32 step;
};

// The grid's first `warps` warps each have `capacity` records and a count. Every warp has one for an endless wait.
struct Watch {
  Record* records;
  u32* counts;
  Record* stuck;  // in host memory, which can be read whatever becomes of the kernel
  u32* arrivals;  // for each block, a counter for each named barrier
  u64 warps, capacity, timeout_ns;
};
extern "C" { __device__ Watch warploom_watch; }

INLINE u64 grid_warp() { return u64{blockIdx.x} * (blockDim.x / LANES) + threadIdx.x / LANES; }

INLINE Record record(Event event, u32 address, u32 value, u32 step, u64 start) {
  const u64 end = nanoseconds();
  return {start ? start : end, end, event, address - shared_address(0), value, step};
}

INLINE void trace_event(Event event, u32 address, u32 value, u32 step, u64 start = 0) {
  const Watch& watch = warploom_watch;
  if (lane_index() != 0 || grid_warp() >= watch.warps) return;
  const u32 index = watch.counts[grid_warp()]++;
  if (index < watch.capacity)
    watch.records[grid_warp() * watch.capacity + index] = record(event, address, value, step, start);
}

INLINE bool timed_out(u64 start) {
  return nanoseconds() - start > static_cast<volatile Watch&>(warploom_watch).timeout_ns;
}

// Warps that depend on this one then do the same, and the kernel ends without a trap. They are given less time, or each
// wave of a large grid would take the whole timeout.
INLINE void abort_warp(const Record& stuck) {
  constexpr u64 SHORT_TIMEOUT_NS = 10'000'000;
  warploom_watch.stuck[grid_warp()] = stuck;
  atomicMin(&warploom_watch.timeout_ns, SHORT_TIMEOUT_NS);
  exit_thread();
}

// In place of the ordinary wait, never ahead of it: a second look could find that the next phase has ended too.
INLINE void watch_wait(u32 address, u32 parity, u32 step) {
  const u64 start = nanoseconds();
  for (u32 passed = 0; !passed;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                 "selp.b32 %0, 1, 0, p; }" : "=r"(passed) : "r"(address), "r"(parity) : "memory");
    if (!passed && timed_out(start)) abort_warp(record(Event::STUCK, address, parity, step, start));
  }
  trace_event(Event::WAIT, address, parity, step, start);
}

// A second release lets the producer run ahead, until the hardware traps on an arrival too many and takes the context.
struct ReleaseWatch {
  mutable u32 unreleased = 0;  // the least step that a consumer may yet release

  INLINE void watch_release(u32 address, u32 step) const {
    if (step < unreleased) abort_warp(record(Event::RELEASED_AGAIN, address, 0, step, 0));
    unreleased = step + 1;
  }
};

// A named barrier has no timed wait, so its warps first spin on a counter. One that times out withdraws its arrival,
// so either all of them go on to the barrier or none does.
INLINE void watch_sync(int id, u32 warps) {
  constexpr u32 ROUND = 1 << 8;  // a counter has arrivals below this, and rounds above
  u32* const counter = warploom_watch.arrivals + u64{blockIdx.x} * NAMED_BARRIERS + id;
  const u64 start = nanoseconds();
  bool withdrew = false;
  if (lane_index() == 0) {
    const u32 found = atomicAdd(counter, 1);
    if (found % ROUND == warps - 1) atomicAdd(counter, ROUND - warps);
    for (u32 now; !withdrew && (now = *static_cast<volatile u32*>(counter)) / ROUND == found / ROUND;)
      withdrew = now % ROUND != warps && timed_out(start) && atomicCAS(counter, now, now - 1) == now;
  }
  if (__any_sync(ALL_LANES, withdrew)) abort_warp(record(Event::STUCK_AT_SYNC, shared_address(0), id, 0, start));
}
#endif

}  // namespace detail

// One call, between a block and the same block of every peer: the handshake, barriers, bounded waits and faults.
//
// Every call opens with a handshake, in which each rank sends every other a flag message. That shows that the sender
// has finished all its earlier calls, so a rank is never more than one call ahead of another, and double buffers are
// enough for what is sent before the handshake ends.
#pragma once
#include "comm/kernels/workspace.cuh"

INLINE u64 load_acquire(const u64& flag) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&flag) : "memory");
  return value;
}
INLINE Vector load_acquire(const Vector* from) {
  Vector v;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.low), "=l"(v.high) : "l"(from) : "memory");
  return v;
}
INLINE void store_release(u64& flag, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&flag), "l"(value) : "memory");
}
INLINE void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
template <class T> INLINE volatile T& as_volatile(T& word) { return word; }

// The last warp sends and polls the messages and flags, a lane for each peer.
INLINE int flag_peer() { return static_cast<int>(threadIdx.x) - (THREADS - LANES); }
INLINE bool is_flag_thread() { return flag_peer() >= 0 && flag_peer() < WORLD; }
constexpr u32 FLAG_LANES = (1 << WORLD) - 1;

__shared__ FlagMessage messages[WORLD];  // by sender: valid after `receive_message` and a sync

// Sets every rank's abort flag. The first fault stands. Out of line, as is all that only a fault needs.
__noinline__ void raise_abort(const Arguments& a, int fault, u32 suspects) {
  const u64 abort_flag = fault << 2 * MAX_RANKS | a.rank << MAX_RANKS | suspects;
  if (atomicCAS(&Workspace(a, a.rank).control().abort_flag, 0, abort_flag)) return;
  for (int rank = 0; rank < WORLD; rank++) as_volatile(Workspace(a, rank).control().abort_flag) = abort_flag;
}

// The rank that is awaited may itself be waiting for one that never came.
__noinline__ void time_out(const Arguments& a, int half, int awaited) {
  u32 absent = 0;
  for (int rank = 0; rank < WORLD; rank++)
    absent |= !has_arrived(load_relaxed(Workspace(a, a.rank).message_slot(half, rank))) << rank;
  raise_abort(a, absent ? ABSENT : STALLED, absent ? absent : 1 << awaited);
}

class BlockComm {
  static constexpr int POLLS = 64;  // between checks of the abort flag and the clock
  static constexpr u32 EXITED = 1, OVERFLOWED = 1 << 10, FAILED = 1 << 20;  // the fields of Control::exits
  u64 calls;

 public:
  const Arguments& a;
  const Workspace own;
  u64 epoch;
  bool failed, overflowed = false;  // in this thread

  INLINE explicit BlockComm(const Arguments& a) : a(a), own(a, a.rank) {
    wait_for_previous_kernel();
    if (a.early_pdl) let_next_kernel_start();
    calls = as_volatile(own.control().calls), epoch = as_volatile(own.flags().epoch);
    failed = as_volatile(own.control().abort_flag);
  }
  INLINE int half() const { return calls % 2; }

  // Whether no thread of the block has failed.
  INLINE bool sync() { return !(failed = __syncthreads_or(failed)); }

  // `awaited` gives a rank that has yet to arrive, or NOBODY.
  static constexpr int NOBODY = -1;
  template <class Awaited> INLINE bool wait(Awaited awaited) {
    u64 start = 0;
    for (u32 polls = 1; !failed; polls++) {
      const int rank = awaited();
      if (rank == NOBODY) return true;
      if (polls % POLLS) continue;
      const u64 now = nanoseconds();
      start = start ? start : now;
      if (static_cast<i64>(now - start) > a.timeout_ns) time_out(a, half(), rank);
      failed = as_volatile(own.control().abort_flag);
    }
    return false;
  }
  INLINE bool wait_for(const u64& flag, u64 least, int rank) {
    return wait([&] { return load_acquire(flag) >= least ? NOBODY : rank; });
  }

  // By the flag threads, each to its peer.
  INLINE void send_message(const FlagMessage& message) const {
    const auto halves = bit_cast<Vectors<2>>(message);
    Vector* slot = Workspace(a, flag_peer()).message_slot(half(), a.rank);
    if (!failed) store_relaxed(slot, halves.of[0]), store_relaxed(slot + 1, halves.of[1]);
  }

  // By the flag threads, each from its peer, whose message must name this call and `bytes`.
  INLINE void receive_message(i64 bytes) {
    const int sender = flag_peer();
    // A graph that is replayed beside another call is the one misuse that the host cannot see.
    const bool concurrent = blockIdx.x == 0 && sender == 0 && atomicExch(&own.control().busy, 1);
    const Vector* slot = own.message_slot(half(), sender);
    Vectors<2> halves = {};
    wait([&] {
      halves = {load_relaxed(slot), load_acquire(slot + 1)};
      return has_arrived(halves.of[0]) && has_arrived(halves.of[1]) ? NOBODY : sender;
    });
    const FlagMessage received = messages[sender] = bit_cast<FlagMessage>(halves);
    if (concurrent) raise_abort(a, OVERLAPPED, 1 << a.rank);
    const u32 mismatches = __ballot_sync(FLAG_LANES, !failed && (received.call != a.call || received.bytes != bytes));
    if (blockIdx.x == 0 && sender == __ffs(mismatches) - 1) {
      const i64 evidence[] = {a.call, bytes, received.call, received.bytes, sender};
      UNROLL for (int i = 0; i < sizeof(evidence) / sizeof(i64); i++) as_volatile(a.report[1 + i]) = evidence[i];
      raise_abort(a, DISAGREED, mismatches);
    }
    failed |= mismatches || concurrent;
    // Every peer's block is running by now, so a PDL successor that fills the SMs can no longer shut one out.
    let_next_kernel_start();
  }

  // Only the flag threads' `message` and `expected_bytes` count. Afterwards peers see what earlier kernels wrote to
  // this GPU, since that has reached the L2 that serves them; and, with `publish`, what this block wrote.
  INLINE bool handshake(const FlagMessage& message, i64 expected_bytes, bool publish) {
    if (publish) __syncthreads();
    if (is_flag_thread()) {
      if (publish) fence();
      send_message(message);
      receive_message(expected_bytes);
    }
    return sync();
  }

  // What any rank's block did before this is visible to all of them after it, as is any overflow that they saw.
  INLINE bool barrier() {
    const bool overflow = __syncthreads_or(overflowed);
    if (!sync()) return false;
    epoch++;
    if (const int peer = flag_peer(); is_flag_thread()) {
      store_release(Workspace(a, peer).flags().arrived[a.rank], 2 * epoch + overflow);
      wait([&] {
        const u64 flag = load_acquire(own.flags().arrived[peer]);
        if (flag < 2 * epoch) return peer;
        overflowed |= flag % 2;
        return NOBODY;
      });
    }
    return sync();
  }

  // The last block to finish closes the call. After a fault it poisons the results with NaN, which passes for no sum.
  INLINE void finish(float scale = 1) {
    u32 exits = EXITED + OVERFLOWED * (__syncthreads_or(overflowed) != 0);
    if (!sync()) exits += FAILED, fence();
    if (is_flag_thread())
      clear(own.message_slot(half(), flag_peer())), clear(own.message_slot(half(), flag_peer()) + 1);
    Control& control = own.control();
    bool poison = false;
    if (threadIdx.x == 0) {
      own.flags().epoch = epoch;
      if (gridDim.x > 1) exits += atomicAdd(&control.exits, exits);
      if (exits % OVERFLOWED == gridDim.x) {
        control.calls = calls + 1, control.exits = control.busy = 0;
        if (a.outcome) a.outcome[0] = __float_as_uint(scale), a.outcome[1] = exits % FAILED >= OVERFLOWED;
        if ((poison = exits >= FAILED)) fence(), as_volatile(a.report[0]) = as_volatile(control.abort_flag);
      }
    }
    if (!__syncthreads_or(poison)) return;
    ROLLED for (i64 byte = threadIdx.x * VECTOR_BYTES; byte < a.output_bytes; byte += THREADS * VECTOR_BYTES) {
      store_scattered(a.output, byte, a.output_bytes, {SENTINEL, SENTINEL});
      if (a.normed.data) store_scattered(a.normed, byte, a.output_bytes, {SENTINEL, SENTINEL});
    }
  }
};

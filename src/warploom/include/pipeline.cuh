// The types that a pipeline declaration instantiates: roles, barriers and rings.
#pragma once
#include "include/shared.cuh"
#include "include/threads.cuh"

// Warps with one job. Its teams take turns at the work. REGISTERS is 0 where the roles keep what they start with.
template <int FIRST_WARP, int WARP_COUNT, int TEAM_COUNT, int REGISTERS, bool GROWS> struct Role {
  static constexpr int WARPS = WARP_COUNT, TEAMS = TEAM_COUNT, TEAM_WARPS = WARPS / TEAMS;

  static INLINE bool is_mine() { return static_cast<u32>(warp_index() - FIRST_WARP) < WARPS; }
  static INLINE int warp() { return warp_index() - FIRST_WARP; }
  static INLINE int team() { return TEAMS == 1 ? 0 : warp() / TEAM_WARPS; }
  static INLINE int warp_in_team() { return static_cast<u32>(warp()) % TEAM_WARPS; }
  static INLINE void take_registers() {
    if constexpr (REGISTERS && GROWS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    else if constexpr (REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
  }
};

struct Barrier {
  u32 address;

  INLINE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  // One arrival from the calling thread, and the phase also waits for so many bytes of copies.
  INLINE void expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // One arrival for the whole warp.
  INLINE void signal() const {
    __syncwarp();
    if (lane_index() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // One arrival for the whole warp in each of `count` blocks, whose ranks are `stride` apart. Publishes no data.
  INLINE void signal_peers(int first, int count, int stride) const {
    if (lane_index() < count)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                   ::"r"(peer_address(address, first + lane_index() * stride)) : "memory");
  }
  // Returns once the phase of this parity has ended. On a new barrier, 1 passes at once.
  INLINE void wait(u32 parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(address), "r"(parity) : "memory");
  }
  INLINE void wait_for_peer_data(u32 parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;"
                 "@!p bra again; }" ::"r"(address), "r"(parity) : "memory");
  }
};

template <u32 OFFSET, int COUNT, int ARRIVALS> struct Barriers {
  static INLINE Barrier at(int index) { return {shared_address(OFFSET + index * sizeof(u64))}; }
  // By one thread. ARRIVALS come from each of `blocks` blocks.
  static INLINE void init(int blocks) {
    UNROLL for (int index = 0; index < COUNT; index++) at(index).init(ARRIVALS * blocks);
  }
};

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// One role's place in a ring of slots. A writer waits until a slot is empty, and a reader until it is full.
template <class Shape> struct Ring : Shape {
  u32 slot = 0, lap = 0;  // only the lap's parity is kept

  INLINE u32 offset() const { return Shape::OFFSET + slot * Shape::SLOT_BYTES; }
  INLINE Barrier full() const { return Shape::Full::at(slot); }
  INLINE Barrier empty() const { return Shape::Empty::at(slot); }

  INLINE void wait_until_empty() const { empty().wait(lap ^ 1); }
  INLINE void wait_until_full() const { full().wait(lap); }
  INLINE void expect_copies(u32 omitted_bytes) const { full().expect(Shape::COPIED_BYTES - omitted_bytes); }
  INLINE void publish_stores() const {
    publish_shared_stores();
    full().signal();
  }
  INLINE void next() {
    if (++slot == Shape::STAGES) slot = 0, lap ^= 1;
  }
  INLINE void skip(u32 steps) {
    lap ^= (slot + steps) / Shape::STAGES & 1;
    slot = (slot + steps) % Shape::STAGES;
  }
  // A writer whose readers are in other blocks calls this last: they must not signal a block that has exited.
  INLINE void drain() {
    ROLLED for (int i = 0; i < Shape::STAGES; i++, next()) wait_until_empty();
  }
};

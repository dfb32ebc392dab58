// Warp syncs in a row, by the lanes of a mask.
#pragma once
#include "include/threads.cuh"
#include "probe/kernels/repeat.cuh"

// BRANCH keeps the compiler from making one loop of two.
template <int BRANCH> INLINE void sync_lanes(u32 mask, int rounds) {
  repeat(rounds, [&](int) { asm volatile("bar.warp.sync %0; // %1" ::"r"(mask), "n"(BRANCH) : "memory"); });
}

INLINE bool takes_part(const Arguments& a) { return a.mask >> lane_index() & 1; }

// ptxas sees that the lanes are together, and makes each sync a NOP.
INLINE void converged_syncs(const Arguments& a) {
  if (takes_part(a)) sync_lanes<0>(a.mask, a.rounds);
}

// Odd and even lanes are in different branches, so each sync is a WARPSYNC that has to wait.
INLINE void diverged_syncs(const Arguments& a) {
  if (!takes_part(a)) return;
  if (lane_index() % 2) sync_lanes<1>(a.mask, a.rounds);
  else sync_lanes<0>(a.mask, a.rounds);
}

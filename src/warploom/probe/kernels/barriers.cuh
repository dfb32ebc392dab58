// Each kernel passes one kind of barrier again and again, with nothing in between.
#pragma once
#include "include/groups.cuh"
#include "probe/kernels/repeat.cuh"

template <class Group> INLINE void meet(Group group, int rounds) {
  repeat(rounds, [&](int) { group.arrive(), group.wait(); });
}

INLINE void block_barriers(const Arguments& a) {
  repeat(a.rounds, [](int) { __syncthreads(); });
}

INLINE void mbarriers(const Arguments& a) {
  __shared__ BlockScratch scratch;
  meet(ThisBlock(scratch), a.rounds);
}

INLINE void cluster_barriers(const Arguments& a) {
  __shared__ ClusterScratch scratch;
  meet(ThisCluster(scratch), a.rounds);
}

INLINE void relaxed_cluster_barriers(const Arguments& a) {
  repeat(a.rounds, [](int) { sync_cluster_relaxed(); });
}

template <class Cooperative> INLINE void grid_barriers(const Cooperative& a) {
  __shared__ BlockScratch scratch;
  meet(ThisGrid(scratch, a.grid), a.rounds);
}

// Thread block clusters, and their distributed shared memory.
#pragma once
#include "include/types.cuh"

INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

INLINE int cluster_blocks() {
  int blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

// Orders no memory, and so costs no GPU-wide fence.
INLINE void sync_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

INLINE u32 peer_address(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Both addresses are a peer's. The barrier counts the 16 bytes when they land.
INLINE void store_to_peer(u32 address, u32 barrier, float4 values) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(address), "r"(barrier), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w) : "memory");
}

// Shared memory, by 32-bit address: this block's and its cluster peers'.
#pragma once
#include "include/types.cuh"

extern __shared__ __align__(1024) u8 shared_memory[];

INLINE u32 shared_address(u32 offset) { return static_cast<u32>(__cvta_generic_to_shared(shared_memory)) + offset; }

template <class T> INLINE T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }

INLINE u32 peer_address(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Where TMA and wgmma expect a byte of a tile whose rows are ROW_BYTES (64 or 128) long.
template <int ROW_BYTES> INLINE u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & (ROW_BYTES - VECTOR_BYTES)); }

INLINE void copy_vector_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
// Writes zeros, and reads nothing, unless `real`.
INLINE void copy_vector_async(u32 to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? VECTOR_BYTES : 0)
               : "memory");
}
INLINE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders this thread's ordinary loads and stores before what TMA or wgmma later does to the same bytes.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 matrices in the accumulators' layout; lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_matrices(u32 address, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Both addresses are a peer's. The barrier counts the 16 bytes when they land.
INLINE void store_to_peer(u32 address, u32 barrier, float4 values) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(address), "r"(barrier), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w) : "memory");
}

// Shared memory, by 32-bit address.
#pragma once
#include "include/types.cuh"

extern __shared__ __align__(1024) u8 shared_memory[];

INLINE u32 shared_address(u32 offset) { return static_cast<u32>(__cvta_generic_to_shared(shared_memory)) + offset; }

template <class T> INLINE T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }

// Where TMA and wgmma expect a byte of a tile whose rows are ROW_BYTES (64 or 128) long.
template <int ROW_BYTES> INLINE u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & (ROW_BYTES - VECTOR_BYTES)); }

// Orders this thread's ordinary loads and stores before what TMA or wgmma later does to the same bytes.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

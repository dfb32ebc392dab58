// Instructions and helpers that users' kernels do not include, and whose names they are thus free to use.
#pragma once
#include "include/copy/cp_async.cuh"
#include "include/copy/tma_nd.cuh"
#include "include/mma/wgmma.cuh"
#include "include/threads.cuh"

INLINE float not_a_number() { return __uint_as_float(~0u); }

// As in warp_index: by a whole warp, for a value that is the same in all its lanes.
INLINE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// What is worked out from this is not kept from one use to the next, and so takes up no register in between.
INLINE u32 fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// sync_warps, which also tells whether `vote` is true in any of their threads.
template <int ID, int WARPS> INLINE bool any_of_warps(bool vote) {
  detail::watch_sync(ID, WARPS);
  u32 any = vote;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; barrier.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
               : "+r"(any) : "n"(ID), "n"(WARPS * LANES) : "memory");
  return any;
}

// Of a vector in a slab.
INLINE u32 vector_offset(u32 row, u32 vector) { return swizzle<LINE_BYTES>(row * LINE_BYTES + vector * VECTOR_BYTES); }

// The inverse of store_matrices.
INLINE void load_matrices(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

// pin does not reach ptxas, which likes to move a wait ahead of the work that should overlap the MMA. A branch
// that depends on `sum`, which must not be negative, keeps that work in front.
INLINE void compute_by_here(float sum) {
  asm volatile("{ .reg .pred p; setp.lt.f32 p, %0, 0f00000000;"
               "@!p bra done; never: nanosleep.u32 0; @p bra never; done: }" ::"f"(sum) : "memory");
}

// Reads only so many bytes of a vector, and writes zeros for the rest.
INLINE void copy_bytes_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Closes a group of this thread's asynchronous copies, and waits until only the last PENDING groups are unfinished.
INLINE void commit_async_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_async_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

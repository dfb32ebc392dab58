// Asynchronous copies of a vector from global to shared memory, by each thread.
#pragma once
#include "include/types.cuh"

INLINE void copy_vector_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
// Writes zeros, and reads nothing, unless `real`.
INLINE void copy_vector_async(u32 to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? VECTOR_BYTES : 0)
               : "memory");
}
INLINE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

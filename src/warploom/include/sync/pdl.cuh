// Programmatic dependent launch (PDL), with which a kernel starts before the previous one has ended.
#pragma once
#include "include/types.cuh"

INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Until this returns, the previous kernel may still be reading or writing any global memory.
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A kernel that does nothing. Unless it is launched as a dependent, neither do these two instructions.
#include "include/threads.cuh"

extern "C" __global__ void probe_nothing() {
  let_next_kernel_start();
  wait_for_previous_kernel();
}

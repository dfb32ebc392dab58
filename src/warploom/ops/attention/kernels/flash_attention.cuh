// Attention's forward pass, persistent and warp-specialised: a scheduler, a producer, and the consumer warpgroups of
// mainloop.cuh or wide_mainloop.cuh. A step is one mainloop iteration, over BLOCK_N keys.
#include "ops/attention/kernels/scheduler.cuh"

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void flash_attention(const __grid_constant__ Arguments a) {
  const Pipe pipe = start_pipeline();
  if (Consumer::is_mine()) prefetch_kv(a);
  // With EARLY_SCHEDULE, the scheduler waits only to read a token, and the producer to read pages that may change.
  if (!EARLY_SCHEDULE || Consumer::is_mine()) wait_for_previous_kernel();
  if (Producer::is_mine()) {
    Producer::run([&] { run_producer(a, pipe); }, [&] { if (Scheduler::is_mine()) run_scheduler(a, pipe); });
  } else {
    run_consumers(a, pipe);
  }
}

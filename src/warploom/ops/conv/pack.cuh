// Copies pixels of any strides to where TMA can read them: channels last, with zeros to the left, right and behind.
#include "include/threads.cuh"
#include "include/view.cuh"

struct alignas(RUN * sizeof(Item)) Run { Item items[RUN]; };

extern "C" __global__ __launch_bounds__(THREADS) void pack_pixels(const __grid_constant__ Arguments a) {
  // Neighbouring lanes follow the source's shorter stride.
  const int at_once = THREADS / a.pixel_threads;
  const int place = a.along_channels ? threadIdx.x / a.pixel_threads : threadIdx.x % at_once;
  const int first_run = a.along_channels ? threadIdx.x % a.pixel_threads : threadIdx.x / at_once;
  const auto pixel_of = [&](int turn) -> u32 { return (blockIdx.x * BATCH + turn) * at_once + place; };
  let_next_kernel_start();
  wait_for_previous_kernel();
  ROLLED for (int run = first_run; run < a.runs; run += a.pixel_threads) {
    Run found[BATCH];
    UNROLL for (int turn = 0; turn < BATCH; turn++) {
      const u32 pixel = pixel_of(turn), line = pixel / a.padded_width, x = pixel % a.padded_width - a.left;
      const bool real = pixel < a.pixels && x < a.width;
      const Item* start = row_start(a.source, real ? line * a.width + x : 0);
      UNROLL for (int i = 0; i < RUN; i++)
        found[turn].items[i] = real && run * RUN + i < a.channels ? *element(a.source, start, run * RUN + i) : 0;
    }
    UNROLL for (int turn = 0; turn < BATCH; turn++)
      if (pixel_of(turn) < a.pixels) reinterpret_cast<Run*>(a.out)[i64{pixel_of(turn)} * a.runs + run] = found[turn];
  }
}

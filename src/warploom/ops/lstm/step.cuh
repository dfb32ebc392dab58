// One step of one direction, for a layer that does not stay on the chip. A GEMM has just left h's share in `sums`.
#include "include/threads.cuh"
#include "ops/lstm/cell.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) lstm_step(const __grid_constant__ Arguments a) {
  const i64 place = i64{blockIdx.x} * THREADS + threadIdx.x, sequence = place / a.hidden, unit = place % a.hidden;
  const i64 slot = (a.first_row + sequence) * a.directions + a.direction;
  const i64 state = a.direction * a.batch * a.hidden + place;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (sequence >= a.sequences) return;
  float gates[GATES];
  UNROLL for (int gate = 0; gate < GATES; gate++)
    gates[gate] = a.sums[(sequence * GATES + gate) * a.hidden + unit] +
                  widen(a.gates[(slot * GATES + gate) * a.hidden + unit]);
  a.out[slot * a.hidden + unit] = a.h[state] = narrow<Element>(step_cell(gates, a.c[state]));
}

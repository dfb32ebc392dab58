// Sampling with a temperature, top-k, top-p and a repetition penalty, which every step runs.
#include "ops/sample/row.cuh"

extern "C" __global__ __launch_bounds__(THREADS)
void sample_rows(const __grid_constant__ Arguments a) {
  __shared__ ClusterScratch scratch;
  ThisCluster cluster(scratch);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Choice choice = reinterpret_cast<const Choice*>(a.choices)[own_row()];
  Row<Penalty>{a, cluster, Penalty(a.seen, a.width, choice)}.sample(choice, reinterpret_cast<Outcome*>(a.out));
}

// Fills the table of the input's sites. One that is there already is a fault.
#include "ops/voxels/table.cuh"

extern "C" __global__ __launch_bounds__(THREADS)
void enter_sites(const __grid_constant__ Arguments a) {
  for_each_item(a.inputs, [&](int row) {
    const Site site = as_sites(a.sites)[row];
    if (!input_table(a).enter(site, row)) a.status[FAULT] = 1;
  });
}

// Looks up the input's row under each tap of each output.
#include "ops/voxels/table.cuh"

extern "C" __global__ __launch_bounds__(THREADS)
void find_neighbours(const __grid_constant__ Arguments a) {
  for_each_item(a.found * a.size[0] * a.size[1] * a.size[2], [&](i64 item) {
    Site site = as_sites(a.outputs)[item % a.found];
    u32 tap = item / a.found;
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
      site.at[axis] = site.at[axis] * a.stride[axis] - a.padding[axis] + static_cast<int>(tap % a.size[axis]);
      tap /= a.size[axis];
    }
    a.neighbours[item] = input_table(a).find(site);
  });
}

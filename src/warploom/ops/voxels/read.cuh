// Copies the caller's coordinates as sites. One that is off the grid is a fault, and the later kernels see zero.
#include "ops/voxels/table.cuh"

extern "C" __global__ __launch_bounds__(THREADS)
void read_sites(const __grid_constant__ Arguments a) {
  for_each_item(a.inputs, [&](i64 row) {
    const auto read = [&](int column, int end) -> int {
      const i64 value = a.coordinates[row * a.row_stride + column * a.column_stride];
      if (value >= 0 && value < end) return value;
      a.status[FAULT] = 1;
      return 0;
    };
    Site site = {read(0, GRID)};
    UNROLL for (int axis = 0; axis < AXES; axis++) site.at[axis] = read(1 + axis, a.input_ends[axis]);
    as_sites(a.sites)[row] = site;
  });
}

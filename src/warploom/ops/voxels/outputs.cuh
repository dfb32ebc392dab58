// Lists a strided convolution's outputs, in no order. Each voxel claims every window that holds it, and a second table
// picks one claim to each.
#include "ops/voxels/table.cuh"

// The output that a claim is for, with a batch of ABSENT if that is off the grid or its window misses the voxel.
INLINE Site claimed(const Arguments& a, u32 claim) {
  Site site = as_sites(a.sites)[claim % static_cast<u32>(a.inputs)];
  u32 choice = claim / static_cast<u32>(a.inputs);
  UNROLL for (int axis = 0; axis < AXES; axis++) {
    const int padded = site.at[axis] + a.padding[axis];
    const int at = site.at[axis] = padded / a.stride[axis] - static_cast<int>(choice % a.reach[axis]);
    if (at < 0 || at >= a.output_ends[axis] || padded - at * a.stride[axis] >= a.size[axis]) site.batch = ABSENT;
    choice /= a.reach[axis];
  }
  return site;
}

extern "C" __global__ __launch_bounds__(THREADS)
void list_outputs(const __grid_constant__ Arguments a) {
  const Table table(a.claims, a.claim_slots, [&a](int claim) { return claimed(a, claim); });
  for_each_item(a.inputs * a.reach[0] * a.reach[1] * a.reach[2], [&](int claim) {
    const Site site = claimed(a, claim);
    if (site.batch != ABSENT && table.enter(site, claim)) as_sites(a.outputs)[atomicAdd(a.status + COUNT, 1)] = site;
  });
}

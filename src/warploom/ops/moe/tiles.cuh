// From each expert's rows to the table of tiles that a grouped GEMM reads. In every block, thread e has expert e.
#pragma once
#include "gemm/raster.cuh"
#include "include/threads.cuh"

struct Scanned { int through, total; };  // over the threads up to and including this one, and over all

// For the whole block. 0 must be neutral to `join`. Each use has a lambda, and so shared memory, of its own.
template <class Join> INLINE Scanned scan(int value, Join join) {
  __shared__ int of_warps[LANES];
  const int lane = lane_index(), warp = threadIdx.x / LANES;
  const auto over_lanes = [&](int own) {
    UNROLL for (int reach = 1; reach < LANES; reach *= 2) {
      const int below = __shfl_up_sync(ALL_LANES, own, reach);
      if (lane >= reach) own = join(own, below);
    }
    return own;
  };
  value = over_lanes(value);
  if (lane == LANES - 1) of_warps[warp] = value;
  __syncthreads();
  const int warps = over_lanes(lane < blockDim.x / LANES ? of_warps[lane] : 0);
  const int before = __shfl_sync(ALL_LANES, warps, max(warp - 1, 0));
  return {warp ? join(value, before) : value, __shfl_sync(ALL_LANES, warps, LANES - 1)};
}

// For the first `blocks` of the grid, which take an expert's tiles in turn. A thread without an expert has no rows.
INLINE void write_tiles(const Arguments& a, int first, int end, int blocks = gridDim.x) {
  const int own = (end - first + a.tile_rows - 1) / a.tile_rows;
  const Scanned tiles = scan(own, [](int x, int y) { return x + y; });
  int4* const table = reinterpret_cast<int4*>(a.table);
  if (blockIdx.x == 0 && threadIdx.x == 0) table[0] = {tiles.total, 0, 0, 0};
  ROLLED for (int tile = blockIdx.x; tile < own; tile += blocks) {
    const int row = first + tile * a.tile_rows;
    const int expert = threadIdx.x, band = pack_band(tile, own);
    table[1 + tiles.through - own + tile] = {expert, row, min(row + a.tile_rows, end), band};
  }
}

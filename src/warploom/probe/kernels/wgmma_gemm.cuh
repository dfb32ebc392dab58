// The GEMM from stages that TMA fills. Each warpgroup takes 64 rows of the tile.
#pragma once
#include "probe/kernels/sums.cuh"
#include "probe/kernels/tile.cuh"

INLINE void load_tiles(const Arguments& a, const Pipe& pipe) {
  Writer<Loader, X> stages(pipe);
  ROLLED for (int step = 0; step < STEPS; step++) {
    const auto stage = stages.acquire();
    stage.expect();
    stage.load<X>(Box{a.x, step * SLAB, tile_row()});
    stage.load<Weight>(Box{a.weight, step * SLAB, tile_column()});
  }
  stages.finish(pipe);
}

INLINE void multiply_tiles(const Arguments& a, const Pipe& pipe) {
  const int warp = Math::warp();
  Reader<Math, X> stages(pipe);
  Reader<Math, X>::Stage behind;
  u32 sums[TILE_COLUMNS / PATCH_COLUMNS * PATCH_WORDS] = {};
  pin(sums);
  ROLLED for (int step = 0; step < STEPS; step++) {
    const auto stage = stages.wait();
    const u64 left = slab_descriptor(stage.offset<X>() + warp / GROUP_WARPS * SQUARE_BYTES);
    const u64 right = slab_descriptor(stage.offset<Weight>());
    mma_begin();
    UNROLL for (int at = 0; at < LINE_BYTES; at += MMA_DEPTH_BYTES<false>)
      mma(sums, advance(left, at), advance(right, at));
    mma_commit();
    mma_wait<1>();
    if (step) stages.release_after_mma(behind);
    behind = stage;
  }
  mma_wait<0>();
  pin(sums);
  stages.release_after_mma(behind);
  stages.finish(pipe);
  store_patches<TILE_COLUMNS>(a.out + (tile_row() + warp * WARP_ROWS) * SIZE + tile_column(), SIZE, sums);
}

INLINE void wgmma_gemm(const Arguments& a) {
  const Pipe pipe = start_pipeline();
  if (Math::is_mine()) Math::run([&] { multiply_tiles(a, pipe); });
  else Loader::run([&] { if (Loader::elect()) load_tiles(a, pipe); });
}

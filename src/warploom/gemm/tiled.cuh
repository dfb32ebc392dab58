// Many rows: persistent blocks, each a loader and warpgroups that multiply. With two teams they take tiles in turn,
// so that one's epilogue runs under the other's main loop; with one, only the next tile's loads overlap it.
#include "gemm/direct.cuh"
#include "gemm/split.cuh"
#include "gemm/store.cuh"

INLINE void multiply_tiles(const Arguments& a, const Block& block, const Pipe& pipe) {
  const int team = Math::team(), warp = Math::warp_in_team();
  const int group_row = warp / GROUP_WARPS * MMA_BLOCKS * MMA_ROWS;
  const int warp_row = group_row + warp % GROUP_WARPS * WARP_ROWS;
  Accumulators sums = {};  // left unset, CUDA 12 serialises the wgmmas
  RingReader ring(pipe);
  Storer storer{Keeper<Math, Staging>(pipe)};
  Turn<Math> turn;
  auto x = x_operand(a, group_row, warp_row);
  ring.skip(team * block.steps);
  wait_for_previous_kernel();

  const int first_unit = block.first_unit + team * block.unit_stride;
  start_x(x, a, block, first_unit);
  ROLLED for (int unit = first_unit, units = block.units(a); unit < units; unit += Math::TEAMS * block.unit_stride) {
    const Tile tile = block.locate(a, unit);
    const Corner corner{tile.row + warp_row, tile.column};
    prefetch_biases(a, tile);
    storer.prepare(a, tile, corner);
    // Late, so that the operands are still in L2 when read, and spread out, so that no burst holds up the ring.
    const auto prefetch_some = [&](int step) {
      constexpr int STEPS = 8, SLACK = 3, LANES_USED = WARP_ROWS * SPANS / STEPS;
      const u32 round = step - max(tile.steps - STEPS - SLACK, 0), place = round * LANES_USED + lane_index();
      if (OPERANDS && round < STEPS && lane_index() < LANES_USED)
        UNROLL for (int b = 0; b < MMA_BLOCKS; b++)
          prefetch_span(a, tile, corner.row + b * MMA_ROWS + place / SPANS, place % SPANS);
    };
    BoxInputs inputs;
    turn.take();
    const auto last = [&] {
      turn.pass();
      if (READ_AHEAD) inputs.read(a, a.segments[tile.segment], corner);
    };
    // With no rows, a warpgroup leaves the tensor cores to the others. Gathering, ptxas would then serialise.
    if (GROUPED && !GATHER && group_row > 0 && tile.row + group_row >= tile.end) {
      ROLLED for (int step = 0; step < tile.steps; step++) ring.release_after_mma(ring.wait());
    } else {
      multiply(sums, ring, a, tile, corner, x, RingWeight{}, prefetch_some, last);
    }
    if (Math::TEAMS > 1) ring.skip((Math::TEAMS - 1) * block.steps);
    if (STAGED_RESIDUAL) wait_for_async_copies(), __syncwarp();
    if (!sum_splits(sums, block, pipe, [&] { ring.finish(pipe); })) break;
    start_x(x, a, block, unit + block.unit_stride);
    storer.store(a, sums, tile, corner, inputs);
  }
  if (TMA_STORE) wait_for_stores<0>();
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void gemm_tiled(const __grid_constant__ Arguments a) {
  const Block block(a.schedule);
  const Pipe pipe = start_block(block);
  if (Loader::is_mine()) Loader::run([&] { load_tiles(a, block, pipe); });
  else Math::run([&] { multiply_tiles(a, block, pipe); });
}

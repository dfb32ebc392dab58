// The GEMM, for any Config of the policies in policies/. Each block is persistent: a producer fills the stages, and
// consumer warpgroups multiply. Ping-pong consumers take tiles in turn, so that one's epilogue runs under the other's
// mainloop; with cooperative ones (a single team), only the next tile's loads overlap the epilogue.
#include "gemm/common.cuh"

// Accumulates the tile over the block's split of K, and applies the scales. `origin` is that of the warp's results.
// `each_iteration(i)` runs under that iteration's MMAs, and `last()` under the last.
template <class C, class Mma = C::Mma>
INLINE void mainloop(typename Mma::Accumulators& acc, StageReader& stages, const Arguments& a, const WorkTile& tile,
                     Coord origin, typename C::A& x, typename C::B& weight, auto each_iteration, auto last) {
  const typename C::B::Scales scales{a, tile, origin};
  scales.prefetch();
  x.prefetch_scales(a, tile);
  Mma::accumulate(acc, [&](auto& raw) {
    Mma mma;
    ROLLED for (int i = 0; i < tile.k_tiles; i++) {
      const FullStage stage = stages.wait();
      x.receive(stage);
      const Iteration now{stage, i, tile.first_k_tile + i, i != 0};
      if constexpr (Mma::SWAP_AB) mma.iterate(raw, stages, now, weight, x, scales);
      else mma.iterate(raw, stages, now, x, weight, scales);
      each_iteration(i);
    }
    last();
    mma.drain(raw, stages, tile);
    UNROLL for (int i = 0; i < Mma::VALUES; i++) UNROLL for (int b = 0; b < Mma::BLOCKS; b++)
      acc[b][i] = x.scale(a, scales.apply(raw[b][i], b, i), origin.row + Mma::coord_of(b, i).row);
  });
}

template <class C> INLINE void consume(const Arguments& a, const Block& block, const Pipe& pipe) {
  using Schedule = C::Schedule;
  constexpr int TEAMS = Consumer::TEAMS;
  const int team = Consumer::team();
  const WarpPlace place = C::Mma::place();
  typename C::Mma::Accumulators acc = {};  // left unset, CUDA 12 serialises the wgmmas
  StageReader stages(pipe);
  typename C::Epilogue epilogue{pipe};
  Turn<Consumer> order_barrier;
  typename C::A x(a, pipe, place);
  typename C::B weight(place);
  stages.skip(team * block.k_tiles);
  wait_for_previous_kernel();

  const int first_unit = block.first_unit + team * block.unit_stride;
  x.start(a, block, first_unit);
  ROLLED for (int unit = first_unit, end = Schedule::units(a); unit < end; unit += TEAMS * block.unit_stride) {
    const WorkTile tile = Schedule::locate(a, block, unit);
    const int first_row = C::Tile::SMALL_M && !Schedule::GROUPED ? 0 : tile.row;
    const Coord origin = C::Mma::warp_origin({first_row, tile.column}, place);
    typename C::Epilogue::Inputs inputs;
    epilogue.prepare(a, tile, origin, inputs);
    order_barrier.take();
    const auto each_iteration = [&](int i) { epilogue.prefetch(a, tile, origin, i); };
    const auto last = [&] { order_barrier.pass(), epilogue.read_ahead(a, tile, origin, inputs); };
    // A warpgroup with no rows skips its MMAs. With a gathered B, this branch would make ptxas serialise the wgmmas.
    constexpr bool MAY_IDLE = Schedule::GROUPED && C::B::BY_TMA && !C::Mma::SWAP_AB;
    if (MAY_IDLE && tile.row + place.group.row >= tile.end && place.warp >= GROUP_WARPS) {
      ROLLED for (int i = 0; i < tile.k_tiles; i++) stages.release_after_mma(stages.wait());
    } else {
      mainloop<C>(acc, stages, a, tile, origin, x, weight, each_iteration, last);
    }
    if (TEAMS > 1) stages.skip((TEAMS - 1) * block.k_tiles);
    epilogue.wait();
    const auto finish_reading = [&] { stages.finish(pipe), x.finish(pipe); };
    if (!x.reduce(acc, [&](auto& all) { return Schedule::reduce(all, block, pipe, finish_reading); })) break;
    x.start(a, block, unit + block.unit_stride);
    epilogue.store(a, acc, tile, origin, inputs);
  }
  epilogue.finish();
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void gemm(const __grid_constant__ Arguments a) {
  const Block block(a.grid);
  Pipe peers;
  Config::Copy::join(peers, block), Config::Schedule::join(peers, block);
  const Pipe pipe = start_pipeline(peers);
  if (Producer::is_mine()) Producer::run([&] { Config::Copy::produce(a, block, pipe); });
  else if (Config::A::prologue(a, block, pipe)) Consumer::run([&] { consume<Config>(a, block, pipe); });
}

// Copy: a whole warpgroup gathers the operand that TMA cannot fetch, and one of its threads loads the other.
#pragma once
#include "gemm/policies/tma.cuh"

constexpr int PRODUCERS = Producer::WARPS * LANES;

template <class C> struct Gather {
  static INLINE void join(Pipe&, const Block&) {}

  static INLINE void produce(const Arguments& a, const Block& block, const Pipe& pipe) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    StageWriter stages(pipe);
    ROLLED for (int unit = block.first_unit, end = C::Schedule::units(a); unit < end; unit += block.unit_stride) {
      const TileLoad<C> load(a, block, unit);
      if constexpr (C::B::BY_TMA) C::A::gather(load, stages);
      else C::B::gather(load, stages);
    }
    stages.finish(pipe);
  }
};

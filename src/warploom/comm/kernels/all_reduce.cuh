// What every all-reduce kernel does around its algorithm, which leaves the reduced values in the block's span.
#pragma once
#include "comm/kernels/norm.cuh"
#include "include/internal.cuh"

// Only as far as L2, which is coherent: safe even while the previous kernel is writing there.
INLINE void prefetch_weight(const Arguments& a) {
  const int byte = threadIdx.x * SLICE_GRAIN;
  if (a.weight.data && !a.weight.axes && byte < a.width * i64{sizeof(Element)}) prefetch_line(a.weight.data + byte);
}

template <class Algorithm> INLINE void all_reduce(const Arguments& a, Algorithm algorithm, bool forwarded = false) {
  const Span span = Span{a.output, 0, a.bytes}.partition(blockIdx.x, gridDim.x, a.grain);
  prefetch_weight(a);
  BlockComm comm(a);
  Reducer reducer(comm, forwarded);
  algorithm(comm, reducer, span);
  if ((reducer.fused() || reducer.needs_rescale()) && comm.sync()) {
    const auto store = [&](auto i, Vector v) { span.store(i, reducer.rescaled(v)); };
    if (!a.normed.data) add_residual(a, reducer, ThreadGroup::block(), span, store);
    else if (const RowsInRegisters rows(a, span); rows.applies()) rows.normalise(reducer);
    else normalise_any_rows(a, reducer, span);
  }
  comm.finish(reducer.final_scale());
}

// Reduce-scatter: each rank reads its part from every rank, and keeps the sum.
#include "comm/kernels/reducer.cuh"
#include "comm/kernels/exchange.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void reduce_scatter(const __grid_constant__ Arguments a) {
  const Span out = Span{a.output, 0, a.output_bytes}.partition(blockIdx.x, gridDim.x, a.grain);
  const auto part = [&](int rank) {
    return Span{a.input, rank * a.output_bytes + out.start, rank * a.output_bytes + out.end};
  };
  BlockComm comm(a);
  const Reducer reducer(comm);
  exchange(comm, {.bytes = a.bytes, .expected = a.bytes}, part, [&](const Round& round) {
    const PeerPointers ranks(round);
    const Span piece = round.of(out);
    ThreadGroup::block().each<PEER_BATCH>(
        piece.extent(), [&](int i) { return ranks.load(i); },
        [&](auto i, const Vectors<WORLD>& terms) { piece.store(i, reducer.reduce(terms)); });
  });
  comm.finish();
}

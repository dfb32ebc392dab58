// Broadcast: each rank reads its slice from the root and writes it to the others, so no link carries the data twice.
#include "comm/kernels/exchange.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void broadcast(const __grid_constant__ Arguments a) {
  const Span span = Span{a.output, 0, a.bytes}.partition(blockIdx.x, gridDim.x, a.grain);
  const auto slice = [&](int rank) { return span.partition(rank, WORLD, SLICE_GRAIN); };
  const Exchange how{.copy_in = a.rank == a.root, .copy_out = a.rank != a.root, .bytes = a.bytes, .expected = a.bytes};
  BlockComm comm(a);
  exchange(comm, how, slice, [&, own = slice(a.rank)](const Round& round) {
    const PeerPointers ranks(round);
    const Vector* const root = round.from(a.root);
    const auto load = [&](int i) { return load_relaxed(root + i); };
    ThreadGroup::block().each<IN_FLIGHT>(round.of(own).vectors(), load, [&](int i, Vector v) {
      UNROLL for (int rank = 0; rank < WORLD; rank++)
        if (rank != a.root) store_relaxed(ranks.of[rank] + i, v);
    });
  });
  comm.finish();
}

// Two-shot all-reduce: each rank reads its slice from every rank, and writes the sum back over all of them.
#include "comm/kernels/all_reduce.cuh"
#include "comm/kernels/exchange.cuh"

INLINE void run_two_shot(BlockComm& comm, Reducer& reducer, const Span& span) {
  const Arguments& a = comm.a;
  const auto slice = [&](int rank) { return span.partition(rank, WORLD, SLICE_GRAIN); };
  const Exchange how{.copy_out = true, .bytes = a.bytes, .expected = a.bytes, .amax = reducer.local_amax(span)};
  exchange(comm, how, slice, [&, own = slice(a.rank)](const Round& round) {
    reducer.agree_on_scale();
    const PeerPointers ranks(round);
    ThreadGroup::block().each<PEER_BATCH>(
        round.of(own).vectors(), [&](int i) { return ranks.load(i); },
        [&](int i, const Vectors<WORLD>& terms) { ranks.store(i, reducer.reduce(terms)); });
  });
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void two_shot(const __grid_constant__ Arguments a) {
  all_reduce(a, run_two_shot);
}

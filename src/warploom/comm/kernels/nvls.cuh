// Two-shot all-reduce in which the switch adds each slice up and copies it out. Sums only, and always staged: the
// workspace is what has a multicast address. The plan puts multimem.cuh, or an emulation of it, ahead of this file.
#include "comm/kernels/all_reduce.cuh"
#include "comm/kernels/exchange.cuh"

// The staging buffer is reached through two addresses.
INLINE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

INLINE void run_nvls(BlockComm& comm, Reducer& reducer, const Span& span) {
  const Arguments& a = comm.a;
  const auto slice = [&](int rank) { return span.partition(rank, WORLD, SLICE_GRAIN); };
  const Exchange how{.copy_out = true, .bytes = a.bytes, .expected = a.bytes, .amax = reducer.local_amax(span)};
  exchange(comm, how, slice, [&, own = slice(a.rank)](const Round& round) {
    const auto offset = [&](int i) { return comm.own.staging_offset() + i64{round.staged_at + i} * VECTOR_BYTES; };
    const int count = round.of(own).vectors();
    int overflowed_at = count;
    reducer.agree_on_scale();
    fence_aliases();
    const auto load = [&](int i) { return multimem_sum(a, offset(i)); };
    ThreadGroup::block().each<IN_FLIGHT>(count, load, [&](int i, Vector v) {
      const Floats sum = Floats::from(v).times(reducer.scale);
      if (!sum.all_finite()) overflowed_at = min(overflowed_at, i);
      if (i < overflowed_at) multimem_store(a, offset(i), reducer.round_sum(sum));
    });
    // The switch has no headroom against overflow. From its first one on, a thread adds up the staged terms itself.
    ROLLED for (int i = overflowed_at; i < count; i += THREADS)
      multimem_store(a, offset(i), reducer.reduce(PeerPointers(round).load(i)));
    fence_aliases();
  });
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void nvls(const __grid_constant__ Arguments a) {
  all_reduce(a, run_nvls);
}

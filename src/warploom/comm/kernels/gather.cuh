// All-to-all: each rank reads its part from every rank. In an all-gather, all the readers of a rank share one part.
#include "comm/kernels/exchange.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void gather(const __grid_constant__ Arguments a) {
  const auto whole = [&](const Tensor& tensor, const i64* offsets, int rank) {
    return Span{tensor, offsets[rank], offsets[rank + 1]};
  };
  const auto sent = [&](int rank) { return whole(a.input, a.input_offsets, a.same_part ? 0 : rank); };
  const auto received = [&](int rank) { return whole(a.output, a.output_offsets, rank); };
  const auto own_part = [&](const Span& span) { return span.partition(blockIdx.x, gridDim.x, a.grain); };
  const PeerWarps warps = PeerWarps::of_thread();
  const Span out = own_part(received(warps.rank));
  const int peer = is_flag_thread() ? flag_peer() : 0;
  const Exchange how{.same_part = a.same_part != 0, .bytes = sent(peer).bytes(), .expected = received(peer).bytes()};
  BlockComm comm(a);
  exchange(comm, how, [&](int rank) { return own_part(sent(rank)); }, [&](const Round& round) {
    if (!warps.idle()) warps.group.copy(round.from(warps.rank), round.of(out));
  });
  comm.finish();
}

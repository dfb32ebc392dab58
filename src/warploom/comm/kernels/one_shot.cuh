// One-shot all-reduce: every rank pushes all its data to every rank, and adds up what it receives. In the Lamport
// buffers a word is its own flag, since the reader leaves SENTINEL behind. So the sum takes one hop, and no fence.
#include "comm/kernels/all_reduce.cuh"

// SENTINEL is NaNs in each dtype, so data that equals it is sent as other NaNs.
INLINE u64 escape(u64 word) { return word == SENTINEL ? 0x7fff7fff7fff7fff : word; }

// To itself too, which takes less time than telling the ranks apart.
INLINE void send(const BlockComm& comm, const Span& piece) {
  const Arguments& a = comm.a;
  ThreadGroup::block().each<2>(piece.extent(), [&](auto i) { return piece.load(i); }, [&](int i, Vector v) {
    if (comm.failed) return;  // asked only here, so that the loads need not wait for the answer
    UNROLL for (int rank = 0; rank < WORLD; rank++)
      store_relaxed(Workspace(a, rank).lamport(comm.half(), a.rank) + i, {escape(v.low), escape(v.high)});
  });
}

INLINE void receive(BlockComm& comm, const Reducer& reducer, const Span& piece) {
  const auto collect = [&](int i) {
    Vectors<WORLD> terms = {};
    comm.wait([&] {
      int awaited = BlockComm::NOBODY;
      UNROLL for (int r = 0; r < WORLD; r++) terms.of[r] = load_relaxed(comm.own.lamport(comm.half(), r) + i);
      UNROLL for (int r = 0; r < WORLD; r++) awaited = has_arrived(terms.of[r]) ? awaited : r;
      return awaited;
    });
    UNROLL for (int r = 0; r < WORLD; r++) clear(comm.own.lamport(comm.half(), r) + i);
    return terms;
  };
  ThreadGroup::block().each<1>(piece.extent(), collect, [&](auto i, const Vectors<WORLD>& terms) {
    if (!comm.failed) piece.store(i, reducer.reduce(terms));
  });
}

// The handshake travels beside the data. If the ranks disagree, `finish` poisons whatever was summed meanwhile.
INLINE void run_one_shot(BlockComm& comm, Reducer& reducer, const Span& span) {
  const Arguments& a = comm.a;
  const float amax = reducer.local_amax(span);
  if (is_flag_thread()) comm.send_message({a.call, a.bytes, nullptr, 0, amax});
  ROLLED for (int first = 0;;) {
    const Span piece = span.piece(first, a.block_lamport);
    send(comm, piece);
    if (first == 0 && is_flag_thread()) comm.receive_message(a.bytes);
    if (first == 0 && reducer.uses_amax() && comm.sync()) reducer.agree_on_scale();
    receive(comm, reducer, piece);
    if ((first += a.block_lamport) >= span.vectors() || !comm.barrier()) break;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void one_shot(const __grid_constant__ Arguments a) {
  all_reduce(a, run_one_shot);
}

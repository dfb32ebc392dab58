// Ring all-reduce. Each block is a ring of its own, in which a step receives a chunk, adds to it and forwards it.
// Partial sums travel in fp32. A chunk goes as two slices, each with a double buffer at the receiver, so that one
// slice's flags are in flight while the other's data is.
#include "comm/kernels/all_reduce.cuh"

constexpr int SLOTS = 2 * SLICES, STEPS = 2 * WORLD - 1, PLANES = FP32_VECTORS;
constexpr int WORKERS = THREADS - LANES;  // the flag warp only signals, so no worker waits for its fence
constexpr int RING_BATCH = 3;
constexpr int GRAIN_VECTORS = SLICE_GRAIN / VECTOR_BYTES;

class Ring {
  BlockComm& comm;
  const Reducer& reducer;
  const int previous_rank, next_rank;
  const Workspace previous, next;
  const u64 origin = comm.epoch;  // before the first send
  u64 received = 0, sent = 0;

  struct Loaded { Vector own; Vectors<PLANES> incoming; };

  INLINE Vector* slot(const Workspace& owner, u64 count) const {
    return owner.staging() + count % SLOTS * PLANES * capacity();
  }

  INLINE void work(int step, const Span& slice) const {
    const Vector* const in = slot(comm.own, received);
    Vector* const out = slot(next, sent);
    const int plane = capacity();
    const auto load = [&](auto i) {
      Loaded loaded = {};
      if (step < WORLD) loaded.own = slice.load(i);
      UNROLL for (int p = 0; p < PLANES; p++)
        if (step > 0 && (p == 0 || (step > 1 && step < WORLD)))
          loaded.incoming.of[p] = load_relaxed(in + p * plane + i);
      return loaded;
    };
    const ThreadGroup workers{static_cast<int>(threadIdx.x), WORKERS};
    workers.each<RING_BATCH>(slice.extent(), load, [&](auto i, const Loaded& loaded) {
      Vector result = step ? loaded.incoming.of[0] : loaded.own;  // the first rank's own values need no upcast
      if (step > 0 && step < WORLD) {
        Floats total = step == 1 ? reducer.start(result) : bit_cast<Floats>(loaded.incoming);
        reducer.add(total, loaded.own);
        if (step < WORLD - 1) {
          const auto partial = bit_cast<Vectors<PLANES>>(total);
          UNROLL for (int p = 0; p < PLANES; p++) store_relaxed(out + p * plane + i, partial.of[p]);
          return;
        }
        result = reducer.finish(total);
      }
      if (step < STEPS - 1) store_relaxed(out + i, result);
      if (step >= WORLD - 1) slice.store(i, result);
    });
  }

 public:
  INLINE Ring(BlockComm& comm, const Reducer& reducer)
      : comm(comm), reducer(reducer), previous_rank((comm.a.rank + WORLD - 1) % WORLD),
        next_rank((comm.a.rank + 1) % WORLD), previous(comm.a, previous_rank), next(comm.a, next_rank) {}

  // Of a slot, in the tensor's vectors.
  INLINE int capacity() const { return comm.a.block_staging / (SLOTS * PLANES * GRAIN_VECTORS) * GRAIN_VECTORS; }

  INLINE bool pass(int step, const Span& slice) {
    const bool receives = step > 0, sends = step < STEPS - 1;
    if (threadIdx.x < WORKERS) {
      if (receives) comm.wait_for(comm.own.flags().filled, origin + received + 1, previous_rank);
      if (sends && sent >= SLOTS) comm.wait_for(comm.own.flags().freed, origin + sent + 1 - SLOTS, next_rank);
      if (!comm.failed) work(step, slice);
    }
    if (!comm.sync()) return false;
    received += receives, sent += sends, comm.epoch += sends;
    if (const int lane = flag_peer(); lane == 0 ? sends : lane == 1 && receives)
      store_release(lane ? previous.flags().freed : next.flags().filled, origin + (lane ? received : sent));
    return true;
  }
};

INLINE void run_ring(BlockComm& comm, Reducer& reducer, const Span& span) {
  const Arguments& a = comm.a;
  if (!comm.handshake({a.call, a.bytes, nullptr, 0, reducer.local_amax(span)}, a.bytes, false)) return;
  reducer.agree_on_scale();
  Ring ring(comm, reducer);
  const i64 loop_vectors = i64{WORLD * SLICES} * ring.capacity();
  ROLLED for (i64 first = 0; first < span.vectors(); first += loop_vectors) {
    const Span loop = span.piece(first, loop_vectors);
    // Slices that take less time than a flag would only wait for one another's.
    const int slices = loop.vectors() > WORLD * min(ring.capacity(), WORKERS * RING_BATCH) ? SLICES : 1;
    ROLLED for (int step = 0; step < STEPS; step++) {
      const Span chunk = loop.partition((a.rank + STEPS - step) % WORLD, WORLD, SLICE_GRAIN);
      ROLLED for (int s = 0; s < slices; s++)
        if (!ring.pass(step, slices == 1 ? chunk : chunk.partition(s, SLICES, SLICE_GRAIN))) return;
    }
  }
  comm.barrier();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void ring(const __grid_constant__ Arguments a) {
  all_reduce(a, run_ring, /*forwarded=*/true);
}

// Attention. The product with the values runs one step late, also from one job into the next, so that the tensor
// cores have it to do during the softmax of the step after it.
#include "ops/attention/kernels/planner.cuh"
#include "ops/attention/kernels/store.cuh"

using JobSlot = Reader<Math, Jobs>::Stage;

INLINE const Job& job_in(const JobSlot& slot) { return *slot.data<Jobs, Job>(); }

// A job's queries, as wgmma's left operand: from registers where there are enough, which spares shared memory's
// bandwidth and may let the next job's queries load. A tile of only eight rows is repeated to make up 64.
class QueryOperand {
  static constexpr bool KEEPS_SLOT = !QUERIES_IN_REGISTERS || PREPARES;  // which then has the new key and value too
  Reader<Math, Queries> ring;
  Reader<Math, Queries>::Stage slot;
  const int warp = Math::warp();
  u32 fragments[DEPTHS][PATCH_VALUES];

 public:
  INLINE explicit QueryOperand(const Pipe& pipe) : ring(pipe) {}

  INLINE void take() {
    slot = ring.wait();
    if constexpr (QUERIES_IN_REGISTERS) {
      const u32 row = static_cast<u32>(warp * WARP_ROWS + lane_index() % WARP_ROWS) % ROWS;
      const u32 start = row * LINE_BYTES + lane_index() / WARP_ROWS * VECTOR_BYTES;
      const u32 tile = shared_address(slot.offset<Queries>());
      UNROLL for (int k = 0; k < DEPTHS; k++)
        load_matrices(fragments[k], tile + swizzle<LINE_BYTES>(start + depth_offset(k, ROWS)));
      if (!KEEPS_SLOT) ring.release(slot);
    }
  }
  INLINE auto at(int k) const {
    if constexpr (QUERIES_IN_REGISTERS) {
      return fragments[k];
    } else {
      const u32 first = slot.offset<Queries>() + warp / GROUP_WARPS * SQUARE_BYTES;
      return advance(slab_descriptor(first, SQUARE_BYTES, ROWS < MMA_ROWS ? 0 : 8 * LINE_BYTES), depth_offset(k, ROWS));
    }
  }
  // Adds this call's key or value to a step's tile, if it belongs there.
  template <class B> INLINE void complete(const Job& job, const auto& tile, int first_key) const {
#if PREPARES
    if (const int row = job.new_key - first_key; row < KEYS)
      insert_new_row(slot, SAME<B, Keys> ? NEW_KEY : NEW_VALUE, tile.template offset<B>(), row);
#endif
  }
  INLINE void release() const {
    if constexpr (PREPARES) ring.release(slot);
    else if constexpr (KEEPS_SLOT) ring.release_after_mma(slot);
  }
};

class Attender {
  const Arguments& a;
  Reader<Math, Jobs> jobs;
  QueryOperand queries;
  Reader<Math, Keys> keys;
  Reader<Math, Values> values;
  Reader<Math, Values>::Stage late_values;
  Keeper<Math, Staging> staging;
  Math::Relay relay;
  const Scaling scaling;
  const int warp = Math::warp();

  float scores[SCORES] = {}, sums[SUMS] = {};
  u32 weights[SCORES / 2];
  Softmax softmax;

  INLINE int row() const { return warp * WARP_ROWS + fresh_lane_index() / ROW_LANES; }  // the first of two

  INLINE void start_scores(u32 key_tile) {
    const u64 right = slab_descriptor(key_tile);
    UNROLL for (int k = 0; k < DEPTHS; k++) mma_scores(scores, queries.at(k), advance(right, depth_offset(k, KEYS)), k);
    mma_commit();
  }

  INLINE void start_sums() {
    const u64 right = slab_descriptor(late_values.offset<Values>(), KEYS * LINE_BYTES);
    UNROLL for (int k = 0; k < KEYS / MMA_DEPTH; k++)
      mma_sums(sums, weights + k * PATCH_VALUES, advance(right, k * MMA_DEPTH_BYTES<true>), 1);
    mma_commit();
  }

  INLINE void end_sums() {
    mma_wait<0>();
    pin(sums), pin(weights);
    values.release_after_mma(late_values);
  }

  INLINE void before_products() {
    if (Arguments::GATHERS) fence_async_proxy();
    pin(sums), pin(weights);
  }

  // TMA brings whole tiles, and a weight of zero does not cancel a NaN. Each warpgroup writes the same zeros.
  INLINE void clean_values(u32 tile, int count) const {
    constexpr int GROUP_THREADS = GROUP_WARPS * LANES;
    const int first = count * LINE_VECTORS + threadIdx.x % GROUP_THREADS;
    ROLLED for (int vector = first; vector < KEYS * LINE_VECTORS; vector += GROUP_THREADS)
      UNROLL for (int slab = 0; slab < SLABS; slab++)
        shared_at<uint4>(tile + slab * KEYS * LINE_BYTES + vector * VECTOR_BYTES) = {};
    fence_async_proxy();
    sync_warps<GROUP_WARPS>(1 + warp / GROUP_WARPS);
  }

  // The weights of the first keys in `left`, and if LATE the sums of the step before.
  template <bool LATE> INLINE void step(const JobSlot& job, Range left) {
    const auto key_slot = keys.wait();
    queries.complete<Keys>(job_in(job), key_slot, left.first);
    before_products();
    relay.take();
    mma_begin();
    start_scores(key_slot.offset<Keys>());
    if (LATE) start_sums();
    relay.pass();
    const Mask mask(job_in(job), row());
    mma_wait<LATE>();
    pin(scores);
    keys.release_after_mma(key_slot);

    softmax.weigh(scores, scaling, mask, left.first);
    pin(scores);
    // One row's exponentials and the other's shift are found under the sums, and the other's exponentials between the
    // conversions below. The sums of a narrow head end too soon for that.
    if (LATE && SLABS > 1) compute_by_here(softmax.totals[0].sum + softmax.shrink[HALVES - 1]);
    const auto value_slot = values.wait();
    queries.complete<Values>(job_in(job), value_slot, left.first);
    if (CLEANS_VALUES && left.end - left.first < KEYS) clean_values(value_slot.offset<Values>(), left.end - left.first);
    if (LATE) end_sums();
    late_values = value_slot;
    // The accumulators' layout is already that of the next product's operand.
    UNROLL for (int i = 0; i < SCORES / 2; i++) weights[i] = narrow_pair<Element>(scores[2 * i], scores[2 * i + 1]);
  }

  // One branch with two arms shows every compiler that the sums are dead in a merge, which needs their registers.
  template <class A> INLINE void finish(const A& a, const JobSlot& slot, const Softmax& ended) {
    const Job& job = job_in(slot);
    if (!A::SPLITS || uniform(job.parts.count) == 1)
      store_rows(a, job, sums, ended, warp * WARP_ROWS, staging.offset() + warp * STAGED_BYTES);
    else if constexpr (A::SPLITS)
      leave_part(a, job, sums, ended, row());
    jobs.release(slot);
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
  }

 public:
  INLINE Attender(const Arguments& a, const Pipe& pipe)
      : a(a), jobs(pipe), queries(pipe), keys(pipe), values(pipe), staging(pipe), scaling(a) {}

  INLINE void run() {
    JobSlot job = jobs.wait();
    int steps = uniform(job_in(job).steps);
    if (!steps) return;
    Range left = job_in(job).keys;
    queries.take();
    step<false>(job, left);
    ROLLED for (;;) {
      ROLLED while (--steps) {
        left.first += KEYS;
        step<true>(job, left);
        softmax.rescale(sums);
      }
      queries.release();
      const JobSlot next = jobs.wait();
      if (!(steps = uniform(job_in(next).steps))) break;
      left = job_in(next).keys;
      const Softmax ended = softmax;
      softmax = {};
      queries.take();
      step<true>(next, left);
      finish(a, job, ended);
      job = next;
    }
    before_products();
    mma_begin();
    start_sums();
    end_sums();
    finish(a, job, softmax);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void attend(const __grid_constant__ Arguments a) {
  const Pipe pipe = start_pipeline();
  if (Math::is_mine()) scout(a);
  // Planning early, the planner waits just before it reads a token, and the loader before any pages that may change.
  if (!PLANS_EARLY || Math::is_mine()) wait_for_previous_kernel();
  if (Loader::is_mine()) {
    Loader::run([&] { load_jobs(a, pipe); }, [&] { if (Planner::is_mine()) plan_jobs(a, pipe); });
  } else {
    Math::run([&] { Attender(a, pipe).run(); });
  }
}

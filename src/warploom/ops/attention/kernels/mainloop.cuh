// The consumers for heads up to 256, as in FlashAttention-3: each warpgroup takes 64 rows through both GEMMs. P @ V
// runs one step late, also from one work tile into the next, so that it overlaps the following step's softmax.
#include "ops/attention/kernels/combine.cuh"
#include "ops/attention/kernels/epilogue.cuh"
#include "ops/attention/kernels/fused_append.cuh"

using WorkStage = Reader<Consumer, WorkTiles>::Stage;

INLINE const WorkTile& work_in(const WorkStage& stage) { return *stage.data<WorkTiles, WorkTile>(); }

// A work tile's Q, as wgmma's A operand: from registers where there are enough, which spares shared memory's bandwidth
// and may let the next tile's Q load. A tile of only eight rows is repeated to make up 64.
class QueryOperand {
  static constexpr bool KEEPS_STAGE = !QUERIES_IN_REGISTERS || FUSED_APPEND;  // which then holds NewKv too
  Reader<Consumer, Queries> reader;
  Reader<Consumer, Queries>::Stage stage;
  const int warp = Consumer::warp();
  u32 fragments[QK_MMAS][PATCH_VALUES];

 public:
  INLINE explicit QueryOperand(const Pipe& pipe) : reader(pipe) {}

  INLINE void take() {
    stage = reader.wait();
    if constexpr (QUERIES_IN_REGISTERS) {
      const u32 row = static_cast<u32>(warp * WARP_ROWS + lane_index() % WARP_ROWS) % BLOCK_M;
      const u32 start = row * LINE_BYTES + lane_index() / WARP_ROWS * VECTOR_BYTES;
      const u32 tile = shared_address(stage.offset<Queries>());
      UNROLL for (int k = 0; k < QK_MMAS; k++)
        load_matrices(fragments[k], tile + swizzle<LINE_BYTES>(start + depth_offset(k, BLOCK_M)));
      if (!KEEPS_STAGE) reader.release(stage);
    }
  }
  INLINE auto at(int k) const {
    if constexpr (QUERIES_IN_REGISTERS) {
      return fragments[k];
    } else {
      const u32 first = stage.offset<Queries>() + warp / GROUP_WARPS * SQUARE_BYTES;
      constexpr u32 EIGHT_ROWS = BLOCK_M < MMA_ROWS ? 0 : 8 * LINE_BYTES;
      return advance(slab_descriptor(first, SQUARE_BYTES, EIGHT_ROWS), depth_offset(k, BLOCK_M));
    }
  }
  // With a fused append, adds the new key or value to a step's tile, if it belongs there.
  template <class B> INLINE void insert_new_kv(const WorkTile& work, const auto& tile, int first_key) const {
    if constexpr (FUSED_APPEND)
      if (const int row = work.new_key - first_key; row < BLOCK_N)
        insert_new_row<SAME<B, Keys> ? NEW_KEY : NEW_VALUE>(stage, tile.template offset<B>(), row);
  }
  INLINE void release() const {
    if constexpr (FUSED_APPEND) reader.release(stage);
    else if constexpr (KEEPS_STAGE) reader.release_after_mma(stage);
  }
};

class Mainloop {
  const Arguments& a;
  Reader<Consumer, WorkTiles> work_tiles;
  QueryOperand queries;
  Reader<Consumer, Keys> keys;
  Reader<Consumer, Values> values;
  Reader<Consumer, Values>::Stage pending_v;
  Keeper<Consumer, Staging> staging;
  Consumer::Relay order;
  const Scaling scaling;
  const int warp = Consumer::warp();

  float scores[SCORES] = {}, acc[ACC_VALUES] = {};
  u32 probs[SCORES / 2];
  Softmax softmax;

  INLINE int row() const { return warp * WARP_ROWS + fresh_lane_index() / ROW_LANES; }  // the first of two

  INLINE void issue_qk(u32 key_tile) {
    const u64 b = slab_descriptor(key_tile);
    UNROLL for (int k = 0; k < QK_MMAS; k++) mma_qk(scores, queries.at(k), advance(b, depth_offset(k, BLOCK_N)), k);
    mma_commit();
  }

  INLINE void issue_pv() {
    const u64 b = slab_descriptor(pending_v.offset<Values>(), BLOCK_N * LINE_BYTES);
    UNROLL for (int k = 0; k < BLOCK_N / MMA_DEPTH; k++)
      mma_pv(acc, probs + k * PATCH_VALUES, advance(b, k * MMA_DEPTH_BYTES<true>), 1);
    mma_commit();
  }

  INLINE void wait_pv() {
    mma_wait<0>();
    pin(acc), pin(probs);
    values.release_after_mma(pending_v);
  }

  INLINE void before_mma() {
    if (Arguments::CP_ASYNC) fence_async_proxy();
    pin(acc), pin(probs);
  }

  // TMA brings whole tiles, and a probability of zero does not cancel a NaN. Each warpgroup writes the same zeros.
  INLINE void zero_v_tail(u32 tile, int count) const {
    constexpr int GROUP_THREADS = GROUP_WARPS * LANES;
    const int first = count * LINE_VECTORS + threadIdx.x % GROUP_THREADS;
    ROLLED for (int vector = first; vector < BLOCK_N * LINE_VECTORS; vector += GROUP_THREADS)
      UNROLL for (int slab = 0; slab < VALUE_SLABS; slab++)
        shared_at<uint4>(tile + slab * BLOCK_N * LINE_BYTES + vector * VECTOR_BYTES) = {};
    fence_async_proxy();
    sync_warps<GROUP_WARPS>(1 + warp / GROUP_WARPS);
  }

  // Q @ K and the softmax for the first of the `remaining` keys, and WITH_PV the previous step's P @ V.
  template <bool WITH_PV> INLINE void step(const WorkStage& work, Range remaining) {
    const auto k_stage = keys.wait();
    queries.insert_new_kv<Keys>(work_in(work), k_stage, remaining.first);
    before_mma();
    order.take();
    mma_begin();
    issue_qk(k_stage.offset<Keys>());
    if (WITH_PV) issue_pv();
    order.pass();
    const Mask mask(work_in(work), row());
    mma_wait<WITH_PV>();
    pin(scores);
    keys.release_after_mma(k_stage);

    softmax.exponentiate(scores, scaling, mask, remaining.first);
    pin(scores);
    // One row's exponentials and the other's maximum are computed under P @ V, and the other's exponentials between the
    // conversions below. With a small head, P @ V ends too soon for that.
    if (WITH_PV && VALUE_SLABS > 1) compute_by_here(softmax.rows[0].sum + softmax.correction[HALVES - 1]);
    const auto v_stage = values.wait();
    queries.insert_new_kv<Values>(work_in(work), v_stage, remaining.first);
    if (ZERO_V_TAIL && remaining.end - remaining.first < BLOCK_N)
      zero_v_tail(v_stage.offset<Values>(), remaining.end - remaining.first);
    if (WITH_PV) wait_pv();
    pending_v = v_stage;
    // The accumulators' layout is already that of P @ V's A operand.
    UNROLL for (int i = 0; i < SCORES / 2; i++) probs[i] = narrow_pair<Element>(scores[2 * i], scores[2 * i + 1]);
  }

  // One branch with two arms shows every compiler that `acc` is dead in the combine, which needs its registers.
  template <class A> INLINE void finish(const A& a, const WorkStage& stage, const Softmax& last_softmax) {
    const WorkTile& work = work_in(stage);
    if (!A::SPLIT_KV || uniform(work.splits.count) == 1)
      store_rows(a, work, acc, last_softmax, warp * WARP_ROWS, 0, staging.offset() + warp * STAGED_BYTES);
    else if constexpr (A::SPLIT_KV)
      store_partial(a, work, acc, last_softmax, row(), 0);
    work_tiles.release(stage);
    UNROLL for (int i = 0; i < ACC_VALUES; i++) acc[i] = 0;
  }

 public:
  INLINE Mainloop(const Arguments& a, const Pipe& pipe)
      : a(a), work_tiles(pipe), queries(pipe), keys(pipe), values(pipe), staging(pipe), scaling(a) {}

  INLINE void run() {
    WorkStage work = work_tiles.wait();
    int steps = uniform(work_in(work).steps);
    if (!steps) return;
    Range remaining = work_in(work).keys;
    queries.take();
    step<false>(work, remaining);
    ROLLED for (;;) {
      ROLLED while (--steps) {
        remaining.first += BLOCK_N;
        step<true>(work, remaining);
        softmax.rescale(acc);
      }
      queries.release();
      const WorkStage next = work_tiles.wait();
      if (!(steps = uniform(work_in(next).steps))) break;
      remaining = work_in(next).keys;
      const Softmax last_softmax = softmax;
      softmax = {};
      queries.take();
      step<true>(next, remaining);
      finish(a, work, last_softmax);
      work = next;
    }
    before_mma();
    mma_begin();
    issue_pv();
    wait_pv();
    finish(a, work, softmax);
  }
};

INLINE void run_consumers(const Arguments& a, const Pipe& pipe) {
  Consumer::run([&] { Mainloop(a, pipe).run(); });
}

// The consumers for wide heads, whose results for 64 rows would not fit one warpgroup's registers. The scorer computes
// the softmax and hands it on through shared memory, and two more warpgroups each multiply it by half of V's columns.
// So one step's Q @ K and softmax overlap the P @ V of the step before.
#include "ops/attention/kernels/combine.cuh"
#include "ops/attention/kernels/epilogue.cuh"

struct RowUpdate {
  float correction;
  RowStats total;  // in a work tile's last step
};
static_assert(BLOCK_M * sizeof(RowUpdate) <= RowUpdates::BYTES && BLOCK_N == SLAB);

INLINE int first_row_of_warp() { return warp_index() % GROUP_WARPS * WARP_ROWS; }

template <int DIM> INLINE void issue_scores(float (&scores)[SCORES], u32 query_tile, u32 key_tile, bool accumulate) {
  const u64 q = slab_descriptor(query_tile), k = slab_descriptor(key_tile);
  UNROLL for (int i = 0; i < count_mmas(DIM); i++)
    mma_qk(scores, advance(q, depth_offset(i, BLOCK_M)), advance(k, depth_offset(i, BLOCK_N)), accumulate || i);
}

// With LATENT, it reads the values as more columns of the keys.
template <class A> class ScorerLoop {
  Reader<Scorer, WorkTiles> work_tiles;
  Reader<Scorer, Queries> queries;
  Reader<Scorer, Keys> keys;
  Writer<Scorer, Probs> probs;
  const Scaling scaling;
  const int first_row = first_row_of_warp(), row = first_row + patch_row();
  float scores[SCORES] = {};

  INLINE void multiply(u32 query_tile, auto& values) {
    const auto k_stage = keys.wait();
    const auto run = [&](auto issue_rest) {
      fence_async_proxy();
      mma_begin();
      issue_scores<HEAD_DIM>(scores, query_tile, k_stage.template offset<Keys>(), false);
      issue_rest();
      mma_commit();
      mma_wait<0>();
      pin(scores);
      keys.release_after_mma(k_stage);
    };
    if constexpr (LATENT<A>) {
      const auto v_stage = values.wait();
      run([&] { issue_scores<VALUE_DIM>(scores, query_tile + QV_OFFSET, v_stage.template offset<Values>(), true); });
      values.release_after_mma(v_stage);
    } else {
      run([] {});
    }
  }

  INLINE void hand_on(const Softmax& softmax, bool last) {
    const auto stage = probs.acquire();
    UNROLL for (int patch = 0; patch < LINE_VECTORS; patch += 2) {
      u32 words[PATCH_VALUES];
      UNROLL for (int i = 0, at = patch * PATCH_VALUES; i < PATCH_VALUES; i++, at += 2)
        words[i] = narrow_pair<Element>(scores[at], scores[at + 1]);
      const u32 to = vector_offset(first_row + lane_index() % WARP_ROWS, patch + lane_index() / WARP_ROWS);
      store_matrices(shared_address(stage.template offset<Probs>() + to), words);
    }
    UNROLL for (int h = 0; h < HALVES; h++) {
      const RowUpdate update{softmax.correction[h], last ? softmax.whole_row(h) : RowStats{}};
      if (patch_column() == 0) stage.template data<RowUpdates, RowUpdate>()[row + h * PATCH_HALF] = update;
    }
    stage.publish();
  }

 public:
  INLINE ScorerLoop(const A& a, const Pipe& pipe)
      : work_tiles(pipe), queries(pipe), keys(pipe), probs(pipe), scaling(a) {}

  // `values` is their Reader, if it reads them.
  INLINE void run(auto values) {
    ROLLED for (;;) {
      const auto stage = work_tiles.wait();
      const WorkTile& work = *stage.template data<WorkTiles, WorkTile>();
      int steps = uniform(work.steps), key = work.keys.first;
      if (!steps) return;
      const Mask mask(work, row);
      work_tiles.release(stage);
      const auto q_stage = queries.wait();
      Softmax softmax;
      ROLLED for (; steps--; key += BLOCK_N) {
        multiply(q_stage.template offset<Queries>(), values);
        softmax.exponentiate(scores, scaling, mask, key);
        hand_on(softmax, !steps);
      }
      queries.release_after_mma(q_stage);
    }
  }
};

template <class A> class ValueLoop {
  static constexpr int FIRST_GROUP_BARRIER = 2;  // after the combine's
  const A& a;
  Reader<Consumer, WorkTiles> work_tiles;
  Reader<Consumer, Values> values;
  Reader<Consumer, Probs> probs;
  const int group = Consumer::warp() / GROUP_WARPS, first_row = first_row_of_warp();
  float acc[ACC_VALUES];

  INLINE int row() const { return first_row + fresh_lane_index() / ROW_LANES; }  // the first of two

  INLINE void multiply(u32 prob_tile, u32 value_tile, const RowUpdate* updates) {
    Softmax softmax;
    UNROLL for (int h = 0; h < HALVES; h++) softmax.correction[h] = updates[row() + h * PATCH_HALF].correction;
    softmax.rescale(acc);
    const u64 p = slab_descriptor(prob_tile), v = slab_descriptor(value_tile);
    fence_async_proxy();
    pin(acc);
    mma_begin();
    UNROLL for (int k = 0; k < BLOCK_N / MMA_DEPTH; k++) UNROLL for (int at = 0; at < ACC_COLUMNS; at += PV_COLUMNS) {
      auto& sums = reinterpret_cast<float(&)[PV_COLUMNS / 2]>(acc[at / 2]);
      const u32 values_at = at / SLAB * SQUARE_BYTES + k * MMA_DEPTH_BYTES<true>;
      mma_pv(sums, advance(p, k * MMA_DEPTH_BYTES<false>), advance(v, values_at), 1);
    }
    mma_commit();
    mma_wait<0>();
    pin(acc);
  }

  // Shared memory is full, so the results leave through the warpgroup's half of the last values.
  INLINE void finish(const WorkTile& work, u32 value_tile, const RowUpdate* updates) {
    Softmax softmax;
    UNROLL for (int h = 0; h < HALVES; h++) {
      softmax.rows[h] = updates[row() + h * PATCH_HALF].total;
      if (patch_column()) softmax.rows[h].sum = 0;  // a row's lanes add theirs up
    }
    if (!A::SPLIT_KV || uniform(work.splits.count) == 1) {
      sync_warps<GROUP_WARPS>(FIRST_GROUP_BARRIER + group);
      store_rows(a, work, acc, softmax, first_row, group * ACC_COLUMNS, value_tile + first_row * LINE_BYTES);
    } else if constexpr (A::SPLIT_KV) {
      store_partial(a, work, acc, softmax, row(), group * ACC_COLUMNS);
    }
  }

 public:
  INLINE ValueLoop(const A& a, const Pipe& pipe) : a(a), work_tiles(pipe), values(pipe), probs(pipe) {}

  INLINE void run() {
    ROLLED for (;;) {
      const auto stage = work_tiles.wait();
      const WorkTile& work = *stage.template data<WorkTiles, WorkTile>();
      int steps = uniform(work.steps);
      if (!steps) return;
      if constexpr (A::SPLIT_KV)
        if (threadIdx.x == 0 && work.splits.count > 1) SplitCounter(a, work.splits).open();
      __syncwarp();
      UNROLL for (int i = 0; i < ACC_VALUES; i++) acc[i] = 0;
      typename decltype(values)::Stage v_stage;
      typename decltype(probs)::Stage p_stage;
      const auto value_tile = [&] { return v_stage.template offset<Values>() + group * ACC_SLABS * SQUARE_BYTES; };
      const auto updates = [&] { return p_stage.template data<RowUpdates, RowUpdate>(); };
      const auto release = [&] { values.release(v_stage), probs.release(p_stage); };
      ROLLED for (;; release()) {
        v_stage = values.wait(), p_stage = probs.wait();
        multiply(p_stage.template offset<Probs>(), value_tile(), updates());
        if (!--steps) break;
      }
      finish(work, value_tile(), updates());
      release();
      work_tiles.release(stage);
    }
  }
};

template <class A, class R = Scorer> INLINE void run_consumers(const A& a, const Pipe& pipe) {
  if (Consumer::is_mine()) Consumer::run([&] { ValueLoop(a, pipe).run(); });
  else if constexpr (LATENT<A>) R::run([&] { ScorerLoop(a, pipe).run(Reader<R, Values>(pipe)); });
  else R::run([&] { ScorerLoop(a, pipe).run(Absent{}); });
}

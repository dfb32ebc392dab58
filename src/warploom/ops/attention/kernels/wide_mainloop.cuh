// The consumers for wide heads, whose results for 64 rows would not fit one warpgroup's registers. The scorer computes
// the softmax and hands it on through shared memory, and two more warpgroups each multiply it by half of V's columns.
// So one step's Q @ K and softmax overlap the P @ V of the step before.
#include "ops/attention/kernels/combine.cuh"
#include "ops/attention/kernels/epilogue.cuh"

struct RowUpdate {
  float correction;
  RowStats total;  // in a work tile's last step
};
static_assert(BLOCK_M * sizeof(RowUpdate) <= RowUpdates::BYTES && BLOCK_M == SLAB && BLOCK_N == SLAB);
static_assert(Queries::STAGES == 1 && Probs::STAGES == 1);

INLINE int first_row_of_warp() { return warp_index() % GROUP_WARPS * WARP_ROWS; }

// Descriptors that the compiler knows to be the same in every lane cost no instructions between the wgmmas.
template <class B> INLINE u32 uniform_offset(const auto& stage) { return uniform(stage.template offset<B>()); }

// It multiplies the queries by the buffers `Scored`, end to end: the keys, and in latent attention the values.
template <class... Scored> class ScorerLoop : Reader<Scorer, Scored>... {
  Reader<Scorer, WorkTiles> work_tiles;
  Reader<Scorer, Queries> queries;
  Writer<Scorer, Probs> probs;
  const Scaling scaling;
  const int first_row = first_row_of_warp(), row = first_row + patch_row();
  float scores[SCORES] = {};

  // Starts on each buffer as soon as it is full, and releases them all at the end.
  template <class B, class... Rest> INLINE void multiply(u32 query_tile, auto release_earlier) {
    Reader<Scorer, B>& reader = *this;
    const auto stage = reader.wait();
    const u64 q = slab_descriptor(query_tile), k = slab_descriptor(uniform_offset<B>(stage));
    fence_async_proxy();
    mma_begin();
    UNROLL for (int i = 0; i < count_mmas(COLUMNS<B>); i++)
      mma_qk(scores, advance(q, depth_offset(i, BLOCK_M)), advance(k, depth_offset(i, BLOCK_N)), !SAME<B, Keys> || i);
    mma_commit();
    const auto release = [&] { release_earlier(), reader.release_after_mma(stage); };
    if constexpr (sizeof...(Rest)) multiply<Rest...>(query_tile + B::BYTES, release);
    else mma_wait<0>(), pin(scores), release();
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
  INLINE ScorerLoop(const Arguments& a, const Pipe& pipe)
      : Reader<Scorer, Scored>(pipe)..., work_tiles(pipe), queries(pipe), probs(pipe), scaling(a) {}

  INLINE void run() {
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
        multiply<Scored...>(Queries::OFFSET, [] {});
        softmax.exponentiate(scores, scaling, mask, key);
        hand_on(softmax, !steps);
      }
      queries.release_after_mma(q_stage);
    }
  }
};

template <class A> class ValueLoop {
  static constexpr int FIRST_GROUP_BARRIER = 2;  // after the combine's
  using Piece = float[PIECE_COLUMNS / 2];
  const A& a;
  Reader<Consumer, WorkTiles> work_tiles;
  Reader<Consumer, Values> values;
  Reader<Consumer, MoreValues> more_values;
  Reader<Consumer, Probs> probs;
  const int group = Consumer::warp() / GROUP_WARPS, first_row = first_row_of_warp();
  float acc[ACC_VALUES];

  INLINE int row() const { return first_row + fresh_lane_index() / ROW_LANES; }  // the first of two
  INLINE const RowUpdate& update(int half) const {
    return (&shared_at<RowUpdate>(RowUpdates::OFFSET))[row() + half * PATCH_HALF];
  }
  template <class B> INLINE u32 own_piece(const auto& stage) const {
    return uniform_offset<B>(stage) + group * B::BYTES / 2;
  }

  // A piece at a time, which frees the first half sooner. ptxas could not fit a wider wgmma into the 128 registers that
  // a thread has at launch, either.
  INLINE void multiply(Piece& sums, const Softmax& softmax, u32 value_tile) {
    softmax.rescale(sums);
    pin(sums);
    mma_begin();
    const u64 p = slab_descriptor(Probs::OFFSET), v = slab_descriptor(value_tile);
    UNROLL for (int k = 0; k < BLOCK_N / MMA_DEPTH; k++)
      mma_pv(sums, advance(p, k * MMA_DEPTH_BYTES<false>), advance(v, k * MMA_DEPTH_BYTES<true>), 1);
    mma_commit();
    mma_wait<0>();
    pin(sums);
  }

  // Shared memory is full, so the results leave through the warpgroup's piece of the last values.
  INLINE void finish(const WorkTile& work, u32 value_tile) {
    Softmax softmax;
    UNROLL for (int h = 0; h < HALVES; h++) {
      softmax.rows[h] = update(h).total;
      if (patch_column()) softmax.rows[h].sum = 0;  // a row's lanes add theirs up
    }
    if (!A::SPLIT_KV || uniform(work.splits.count) == 1) {
      sync_warps<GROUP_WARPS>(FIRST_GROUP_BARRIER + group);
      store_rows(a, work, acc, softmax, first_row, group * PIECE_COLUMNS, value_tile + first_row * LINE_BYTES);
    } else if constexpr (A::SPLIT_KV) {
      store_partial(a, work, acc, softmax, row(), group * PIECE_COLUMNS);
    }
  }

  INLINE void run_tile(const WorkTile& work, int steps) {
    auto& pieces = reinterpret_cast<Piece(&)[2]>(acc);
    UNROLL for (int i = 0; i < ACC_VALUES; i++) acc[i] = 0;
    ROLLED for (;;) {
      const auto first = values.wait();
      const auto second = more_values.wait();
      const u32 tiles[] = {own_piece<Values>(first), own_piece<MoreValues>(second)};
      fence_async_proxy();
      const auto stage = probs.wait();
      Softmax softmax;
      UNROLL for (int h = 0; h < HALVES; h++) softmax.correction[h] = update(h).correction;
      multiply(pieces[0], softmax, tiles[0]);
      values.release_after_mma(first);
      multiply(pieces[1], softmax, tiles[1]);
      const auto release = [&] { more_values.release(second), probs.release(stage); };
      if (!--steps) return finish(work, tiles[1]), release();
      release();
    }
  }

 public:
  INLINE ValueLoop(const A& a, const Pipe& pipe)
      : a(a), work_tiles(pipe), values(pipe), more_values(pipe), probs(pipe) {}

  INLINE void run() {
    ROLLED for (;;) {
      const auto stage = work_tiles.wait();
      const WorkTile& work = *stage.template data<WorkTiles, WorkTile>();
      const int steps = uniform(work.steps);
      if (!steps) return;
      if constexpr (A::SPLIT_KV)
        if (threadIdx.x == 0 && work.splits.count > 1) SplitCounter(a, work.splits).open();
      __syncwarp();
      run_tile(work, steps);
      work_tiles.release(stage);
    }
  }
};

template <class A, class K = Keys> INLINE void run_consumers(const A& a, const Pipe& pipe) {
  if (Consumer::is_mine()) Consumer::run([&] { ValueLoop(a, pipe).run(); });
  else if constexpr (LATENT<A>) Scorer::run([&] { ScorerLoop<K, Values, MoreValues>(a, pipe).run(); });
  else Scorer::run([&] { ScorerLoop<K>(a, pipe).run(); });
}

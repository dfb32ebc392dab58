// Carries a state through a sequence's chunks: see chunks.cuh. An item is a slice of one head's values, and it replaces
// them in `out` with the delta rule's results.
//
// Everything is transposed, so that a warp keeps 16 values' rows of the state in its accumulators, and multiplies from
// its registers without meeting another warp. The block's other warps copy chunks ahead.
#include "ops/delta/chunks.cuh"

constexpr int SLICE = SLICE_WARPS * SIDE, SLICES = VALUE_DIM / SLICE, COPIERS = THREADS - SLICE_WARPS * LANES;
constexpr int LANE_VALUES = 4, EFFECT_VECTORS = EFFECT_ROW_BYTES / VECTOR_BYTES;

struct alignas(VECTOR_BYTES) ValueRow { Element values[SLICE], unused[SIDE]; };
struct Stage {
  KeyRow<Element> keys[CHUNK];
  EffectRow effects[CHUNK];
  ValueRow values[CHUNK];
};
static_assert(sizeof(Stage) == STAGE_BYTES);

// The first VECTORS of each row. Those past the sequence's end are zeros, which change nothing.
template <int VECTORS, class Row> INLINE void copy_rows(Row (&to)[CHUNK], const void* from, i64 pitch, int rows) {
  UNROLL for (int first = 0; first < CHUNK * VECTORS; first += COPIERS) {
    const u32 at = first + threadIdx.x - SLICE_WARPS * LANES, row = at / VECTORS, offset = at % VECTORS * VECTOR_BYTES;
    const u8* const source = static_cast<const u8*>(from) + (row < rows ? row * pitch + offset : 0);
    if (row < CHUNK) copy_vector_async(address_of(to[row]) + offset, source, row < rows);
  }
}

// The value that a row of a square stands for. In this order, a thread's four values of a token are neighbours.
INLINE int value_of(int row) { return row % PATCH_HALF / 2 * LANE_VALUES + row / PATCH_HALF * 2 + row % 2; }

template <class Visit> INLINE void for_each_pair(Square (&state)[KEY_SQUARES], float* rows, Visit visit) {
  float* const own = rows + value_of(patch_row()) * KEY_DIM + patch_column();
  UNROLL for (int s = 0; s < KEY_SQUARES; s++) UNROLL for (int patch = 0; patch < 2; patch++)
    UNROLL for (int half = 0; half < 2; half++) {
      float* const stored = own + value_of(half * PATCH_HALF) * KEY_DIM + s * SIDE + patch * PATCH_COLUMNS;
      visit(state[s].values + patch * PATCH_VALUES + 2 * half, reinterpret_cast<float2*>(stored));
    }
}

// column: of this thread's values, in the slice. out: the slice, in the chunk's first token.
INLINE void advance(Square (&state)[KEY_SQUARES], const Stage& stage, int tokens, int column, Element* out, i64 pitch) {
  Square residuals[CHUNK_SQUARES] = {}, results[CHUNK_SQUARES] = {};
  UNROLL for (int s = 0; s < KEY_SQUARES; s++) {
    const Fragment rounded = as_left<Element>(state[s]);
    UNROLL for (int t = 0; t < CHUNK_SQUARES; t++) {
      const u32 queries = address_of(stage.keys[t * SIDE].columns[s * SIDE]);
      const u32 keys = queries + KEY_DIM * sizeof(Element);
      add_product<Element>(residuals[t], rounded, load_right_transposed(keys, KEY_ROW_BYTES));
      add_product<Element>(results[t], rounded, load_right_transposed(queries, KEY_ROW_BYTES));
    }
  }
  const float whole_decay = stage.effects[tokens - 1].decay;
  UNROLL for (Square& square : state) UNROLL for (float& value : square.values) value *= whole_decay;

  UNROLL for (int first = 0; first < CHUNK; first += PATCH_COLUMNS) {
    const uint2 words = reinterpret_cast<const uint2&>(stage.values[first + patch_row()].values[column]);
    const Pack<Element, PATCH_VALUES> values{{transpose(words.x), transpose(words.y)}};
    UNROLL for (int i = 0; i < PATCH_VALUES; i++) {
      const int t = first / SIDE, at = first % SIDE / PATCH_COLUMNS * PATCH_VALUES + i;
      const float decay = stage.effects[first + patch_column() + i % 2].decay;
      residuals[t].values[at] = values[i] - decay * residuals[t].values[at];
      results[t].values[at] *= decay;
    }
  }

  UNROLL for (int t = 0; t < CHUNK_SQUARES; t++) {
    const Fragment rounded = as_left<Element>(residuals[t]);
    const auto effects = [&](int s) {
      return load_right(address_of(stage.effects[t * SIDE].effects[s * SIDE]), EFFECT_ROW_BYTES);
    };
    UNROLL for (int reader = t; reader < CHUNK_SQUARES; reader++)
      add_product<Element>(results[reader], rounded, effects(KEY_SQUARES + reader));
    UNROLL for (int s = 0; s < KEY_SQUARES; s++) add_product<Element>(state[s], rounded, effects(s));
  }

  UNROLL for (int t = 0; t < CHUNK_SQUARES; t++) UNROLL for (int patch = 0; patch < 2; patch++) {
    const Fragment rounded = as_left<Element>(results[t]);
    const uint2 words{transpose(rounded.words[2 * patch]), transpose(rounded.words[2 * patch + 1])};
    const int token = t * SIDE + patch * PATCH_COLUMNS + patch_row();
    if (token < tokens) reinterpret_cast<uint2&>(out[token * pitch + column]) = words;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void delta_scan(const __grid_constant__ Arguments a) {
  Stage* const stages = &shared_at<Stage>(0);
  const int warp = warp_index();
  const i64 pitch = a.key_heads * GROUP * VALUE_DIM;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const auto count = [&](int tokens) { return count_chunks(tokens) ? a.key_heads * GROUP * SLICES : 0; };
  for_each_item(a, count, [&](const Sequence& sequence, int item) {
    if (!sequence.live()) return;
    const int head = item / SLICES, first_value = item % SLICES * SLICE, chunks = count_chunks(sequence.tokens);
    const auto slice = [&](int chunk) { return out_start(a, sequence.first + chunk * CHUNK, head) + first_value; };
    // The barrier before a chunk says that it has arrived, and that the stage of the one before is free.
    if (warp >= SLICE_WARPS) {
      ROLLED for (int chunk = 0; chunk < chunks + STAGES - 1; chunk++) {
        if (chunk >= STAGES - 1) wait_for_async_groups<STAGES - 2>(), sync_warps<0, WARPS>();
        if (const int first = sequence.first + chunk * CHUNK, rows = sequence.tokens - chunk * CHUNK; rows > 0) {
          Stage& stage = stages[chunk % STAGES];
          copy_rows<KEY_COLUMNS / VECTOR>(stage.keys, key_rows(a, head / GROUP, first), KEY_ROW_BYTES, rows);
          copy_rows<EFFECT_VECTORS>(stage.effects, effect_rows(a, head, first), EFFECT_ROW_BYTES, rows);
          copy_rows<SLICE / VECTOR>(stage.values, slice(chunk), pitch * sizeof(Element), rows);
        }
        commit_async_group();
      }
    } else {
      const auto rows_in = [&](int slot) { return state_start(a, slot, head) + (first_value + warp * SIDE) * KEY_DIM; };
      Square state[KEY_SQUARES] = {};
      if (sequence.source >= 0)
        for_each_pair(state, rows_in(sequence.source), [](float* pair, float2* kept) {
          const float2 loaded = *kept;
          pair[0] = loaded.x, pair[1] = loaded.y;
        });
      ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
        sync_warps<0, WARPS>();
        advance(state, stages[chunk % STAGES], min(sequence.tokens - chunk * CHUNK, CHUNK),
                warp * SIDE + value_of(patch_column()), slice(chunk), pitch);
      }
      for_each_pair(state, rows_in(sequence.slot), [](float* pair, float2* kept) { __stcg(kept, {pair[0], pair[1]}); });
    }
    __syncthreads();
  });
}

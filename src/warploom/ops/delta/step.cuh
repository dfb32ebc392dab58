// The whole layer for sequences of one token, in fp32. An item is a key head with all its values, since they share the
// convolution's history, which changes in place.
//
// It also ends the longer sequences of a ragged batch. There an item saves a key head's history, which `delta_prepare`
// no longer needs, or applies the gated norm to a run of tokens' results in `out`.
#include "ops/delta/inputs.cuh"
#include "ops/delta/output.cuh"

// Neighbouring lanes share a row of the state, two vectors each. A thread has BATCH rows in flight, or RUN tokens.
constexpr int FOUR = VECTOR_BYTES / sizeof(float), ROW_LANES = KEY_DIM / (2 * FOUR), SWEEP = THREADS / ROW_LANES;
constexpr int ROWS = GROUP * VALUE_DIM;
constexpr int BATCH = RAGGED ? 4 : 8, RUN = 4;
static_assert(PARTS < WARPS);
using Four = Pack<float, FOUR>;

struct Shared {
  alignas(VECTOR_BYTES) float inputs[KEY_COLUMNS + ROWS], results[ROWS];
  Gates gates[GROUP];
};

INLINE void prefetch_head(const Arguments& a, i64 source, int key_head) {
  constexpr int LINE_VALUES = LINE_BYTES / sizeof(float);
  if (source < 0 || source >= a.capacity) return;
  if (const int part = threadIdx.x / LANES; part < PARTS)
    if (const Head head(a, key_head, part); head.real) {
      prefetch_line(head.weights);
      UNROLL for (int i = 0; i < HISTORY; i++) prefetch_line(head.remembered(a, source, i));
    }
  for (int at = threadIdx.x * LINE_VALUES; at < ROWS * KEY_DIM; at += THREADS * LINE_VALUES)
    prefetch_line(state_start(a, source, key_head * GROUP) + at);
}

INLINE void read_token(const Arguments& a, Shared& shared, const Sequence& sequence, int key_head) {
  if (const int member = THREADS - 1 - threadIdx.x; member < GROUP)
    shared.gates[member] = find_gates(a, sequence.first, key_head, member);
  if (const int part = warp_index(); part < PARTS) {
    const Head head(a, key_head, part);
    const Window<1> window(a, head, sequence, 0);
    float values[1][LANE_CHANNELS];
    window.convolve(head, values);
    window.remember(a, head, sequence.slot);
    const int first = head.normalised ? part * KEY_DIM : KEY_COLUMNS + (part - FIRST_VALUE) * VALUE_DIM;
    UNROLL for (int i = 0; i < LANE_CHANNELS; i++)
      if (head.real) shared.inputs[first + Head::column() + i] = values[0][i];
  }
}

// The result comes from the state before the token's write, so that one pass reads each row.
INLINE void apply_delta_rule(const Arguments& a, Shared& shared, const Sequence& sequence, int key_head) {
  const auto vector_of = [](float* row, int i) -> Four& {
    return reinterpret_cast<Four*>(row)[i * ROW_LANES + threadIdx.x % ROW_LANES];
  };
  const auto dot = [](const Four (&x)[2], const Four (&y)[2]) {
    float sum = 0;
    UNROLL for (int i = 0; i < 2 * FOUR; i++) sum += x[i / FOUR][i % FOUR] * y[i / FOUR][i % FOUR];
    return sum_over<ROW_LANES>(sum);
  };
  const Four query[] = {vector_of(shared.inputs, 0), vector_of(shared.inputs, 1)};
  const Four key[] = {vector_of(shared.inputs + KEY_DIM, 0), vector_of(shared.inputs + KEY_DIM, 1)};
  const float overlap = dot(query, key);
  float* const from = state_start(a, sequence.source, key_head * GROUP);
  float* const to = state_start(a, sequence.slot, key_head * GROUP);
  ROLLED for (int first = threadIdx.x / ROW_LANES; first < ROWS; first += BATCH * SWEEP) {
    Four rows[BATCH][2];
    UNROLL for (int b = 0, row = first; b < BATCH; b++, row += SWEEP) UNROLL for (int i = 0; i < 2; i++)
      rows[b][i] = sequence.source >= 0 && row < ROWS ? vector_of(from + row * KEY_DIM, i) : Four{};
    UNROLL for (int b = 0, row = first; b < BATCH; b++, row += SWEEP) {
      if (ROWS % (BATCH * SWEEP) && row >= ROWS) break;
      const auto [decay, beta] = shared.gates[row / VALUE_DIM];
      const float correction = beta * (shared.inputs[KEY_COLUMNS + row] - decay * dot(rows[b], key));
      const float result = decay * dot(rows[b], query) + overlap * correction;
      if (threadIdx.x % ROW_LANES == 0) shared.results[row] = result;
      UNROLL for (int i = 0; i < 2; i++) {
        Four updated;
        UNROLL for (int j = 0; j < FOUR; j++)
          updated.words[j] = __float_as_uint(decay * rows[b][i][j] + correction * key[i][j]);
        vector_of(to + row * KEY_DIM, i) = updated;
      }
    }
  }
}

INLINE void step(const Arguments& a, Shared& shared, const Sequence& sequence, int key_head) {
  if (sequence.live()) {
    if (RAGGED) prefetch_head(a, sequence.source, key_head);
    read_token(a, shared, sequence, key_head);
    __syncthreads();
    apply_delta_rule(a, shared, sequence, key_head);
    __syncthreads();
  }
  write_heads<1>(a, sequence, 0, key_head * GROUP, GROUP, [&](int) { return shared.results; });
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void delta_step(const __grid_constant__ Arguments a) {
  __shared__ Shared shared;
  let_next_kernel_start();
  // A source that the previous kernel has yet to write costs only a useless prefetch.
  if (!RAGGED) prefetch_head(a, __ldcg(row_start(a.sources, blockIdx.x / a.key_heads)), blockIdx.x % a.key_heads);
  wait_for_previous_kernel();
  const auto count = [&](int n) { return n > 1 ? a.key_heads + (n + RUN - 1) / RUN : n * a.key_heads; };
  for_each_item(a, count, [&](const Sequence& sequence, int item) {
    if (!RAGGED || sequence.tokens == 1) {
      step(a, shared, sequence, item);
    } else if (item >= a.key_heads) {
      const auto results = [&](int token) { return out_start(a, token, 0); };
      write_heads<RUN>(a, sequence, (item - a.key_heads) * RUN, 0, a.key_heads * GROUP, results);
    } else if (const int part = warp_index(); part < PARTS && sequence.live()) {
      const Head head(a, item, part);
      Window<1>(a, head, sequence, sequence.tokens - 1).remember(a, head, sequence.slot);
    }
  });
}

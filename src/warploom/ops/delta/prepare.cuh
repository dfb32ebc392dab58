// All that a chunk can work out without its state: see chunks.cuh. An item is one chunk of one key head. Its values
// wait in `out`.
#include "ops/delta/chunks.cuh"
#include "ops/delta/inputs.cuh"

constexpr int RUN = 8, RUNS = CHUNK / RUN;  // a warp convolves a run of tokens at a time
constexpr int EFFECTS = KEY_DIM + CHUNK;

struct Shared {
  KeyRow<f16> rows[CHUNK];  // unit vectors fit in fp16, which is finer than bf16
  // Of each token's key: with the queries from its own on, and with the keys.
  alignas(VECTOR_BYTES) float products[FIRST_VALUE][CHUNK][CHUNK + PATCH_COLUMNS];
  Gates gates[GROUP][CHUNK];
};

struct Chunk { int key_head, position, first, tokens; };

INLINE void convolve_run(const Arguments& a, Shared& shared, const Sequence& sequence, Chunk chunk, int part, int run) {
  const Head head(a, chunk.key_head, part);
  float values[RUN][LANE_CHANNELS];
  Window<RUN>(a, head, sequence, chunk.position + run * RUN).convolve(head, values);
  if (!head.real) return;
  const int column = part * KEY_DIM + Head::column(), first = chunk.first + run * RUN;
  Element* to = head.normalised ? key_rows(a, chunk.key_head, first)->columns + column
                                : out_start(a, first, chunk.key_head * GROUP + part - FIRST_VALUE) + Head::column();
  const int pitch = head.normalised ? KEY_ROW_BYTES / sizeof(Element) : a.key_heads * GROUP * VALUE_DIM;
  UNROLL for (int i = 0, token = run * RUN; i < RUN; i++, token++, to += pitch) {
    if (token < chunk.tokens) store_narrowed(to, values[i]);
    if (head.normalised) store_narrowed(shared.rows[token].columns + column, values[i]);
  }
}

INLINE void find_decays(const Arguments& a, Shared& shared, Chunk chunk, int member) {
  const int token = lane_index();
  const Gates gates = token < chunk.tokens ? find_gates(a, chunk.first + token, chunk.key_head, member) : NO_CHANGE;
  shared.gates[member][token] = gates;
  float decay = gates.decay;
  UNROLL for (int step = 1; step < CHUNK; step *= 2)
    if (const float before = __shfl_up_sync(ALL_LANES, decay, step); token >= step) decay *= before;
  if (token < chunk.tokens) effect_rows(a, chunk.key_head * GROUP + member, chunk.first)[token].decay = decay;
}

// One square of the keys' products with the queries, or with the keys.
INLINE void multiply(Shared& shared, int part, int row, int column) {
  Square products{};
  UNROLL for (int at = 0; at < KEY_DIM; at += SIDE) {
    const u32 keys = address_of(shared.rows[row].columns[KEY * KEY_DIM + at]);
    const u32 others = address_of(shared.rows[column].columns[part * KEY_DIM + at]);
    add_product<f16>(products, load_left(keys, KEY_ROW_BYTES), load_right_transposed(others, KEY_ROW_BYTES));
  }
  UNROLL for (int i = 0; i < 2 * PATCH_VALUES; i++) {
    const int token = row + Square::row(i), other = column + Square::column(i) + i % 2;
    shared.products[part][token][other] = part == KEY || other >= token ? products.values[i] : 0;
  }
}

// Two columns of a value head's effects, by back substitution in fp32. The decays factor out of the system, and are
// applied as running products: differences of summed logarithms would lose a weak decay that follows a strong one.
INLINE void solve(const Arguments& a, const Shared& shared, Chunk chunk, int member, int column) {
  const int reader = column < KEY_DIM ? CHUNK : column - KEY_DIM;
  Element* const to = effect_rows(a, chunk.key_head * GROUP + member, chunk.first)->effects + column;
  float sums[2][CHUNK], decays[] = {1, 1};
  const auto fill = [&](auto pair_of) {
    UNROLL for (int token = 0; token < CHUNK; token++) {
      const auto pair = *pair_of(token);
      sums[0][token] = pair[0], sums[1][token] = pair[1];
    }
  };
  if (column < KEY_DIM)
    fill([&](int t) { return reinterpret_cast<const Pack<f16, 2>*>(&shared.rows[t].columns[KEY * KEY_DIM + column]); });
  else fill([&](int t) { return reinterpret_cast<const Pack<float, 2>*>(&shared.products[QUERY][t][reader]); });
  UNROLL for (int token = CHUNK - 1; token >= 0; token--) {
    if (token >= chunk.tokens) continue;
    const Gates gates = shared.gates[member][token];
    const auto* const overlaps = reinterpret_cast<const Pack<float, 4>*>(shared.products[KEY][token]);
    float effects[2];
    UNROLL for (int c = 0; c < 2; c++) {
      const float effect = sums[c][token] * gates.beta;
      UNROLL for (int other = 0; other < CHUNK; other++)
        if (other < token) sums[c][other] -= effect * overlaps[other / 4][other % 4];
      effects[c] = effect * decays[c];
      if (token <= reader + c) decays[c] *= gates.decay;
    }
    store_narrowed(to + token * (EFFECT_ROW_BYTES / sizeof(Element)), effects);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void delta_prepare(const __grid_constant__ Arguments a) {
  __shared__ Shared shared;
  const int warp = warp_index();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const auto count = [&](int tokens) { return count_chunks(tokens) * a.key_heads; };
  for_each_item(a, count, [&](const Sequence& sequence, int item) {
    if (!sequence.live()) return;
    const int position = item / a.key_heads * CHUNK;
    const Chunk chunk{item % a.key_heads, position, sequence.first + position, min(sequence.tokens - position, CHUNK)};
    ROLLED for (int member = WARPS - 1 - warp; member < GROUP; member += WARPS) find_decays(a, shared, chunk, member);
    ROLLED for (int job = warp; job < PARTS * RUNS; job += WARPS)
      convolve_run(a, shared, sequence, chunk, job / RUNS, job % RUNS);
    __syncthreads();
    constexpr int SQUARES = CHUNK_SQUARES * CHUNK_SQUARES;
    ROLLED for (int job = warp; job < FIRST_VALUE * SQUARES; job += WARPS)
      multiply(shared, job / SQUARES, job / CHUNK_SQUARES % CHUNK_SQUARES * SIDE, job % CHUNK_SQUARES * SIDE);
    __syncthreads();
    ROLLED for (int job = 2 * threadIdx.x; job < GROUP * EFFECTS; job += 2 * THREADS)
      solve(a, shared, chunk, job / EFFECTS, job % EFFECTS);
    __syncthreads();
  });
}

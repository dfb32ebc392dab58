// A layer's whole recurrence in one cooperative launch.
//
// A gang of blocks takes one direction of COLUMNS sequences through time. Each block has the weights of UNITS units on
// wgmma's 64-row side, gate by gate: the first HELD columns in registers, and any more in shared memory. Its two
// warpgroups take alternate runs of K, and their sums meet in shared memory, where a thread finds its units' gates.
#include "include/internal.cuh"
#include "ops/lstm/cell.cuh"
#include "ops/lstm/exchange.cuh"

constexpr int UNITS = MMA_ROWS / GATES, GANG_BLOCKS = DEPTH / UNITS, GROUP_THREADS = GROUP_WARPS * LANES;
constexpr int GROUPS = THREADS / GROUP_THREADS, RUN_VECTORS = MMA_DEPTH / VECTOR;
constexpr int RUNS = DEPTH / MMA_DEPTH / GROUPS, HELD_RUNS = HELD / MMA_DEPTH / GROUPS;  // of a warpgroup
constexpr int BLOCK_PAIRS = COLUMNS * UNITS / 2, THREAD_PAIRS = (BLOCK_PAIRS + THREADS - 1) / THREADS;
constexpr int STEPS_AHEAD = 3;  // that the input's gates are fetched into L2

// Both operands lie as [K / VECTOR][rows][VECTOR]. The held weights pass through the start of this memory first.
constexpr u32 WEIGHT_PITCH = MMA_ROWS * VECTOR_BYTES, H_PITCH = COLUMNS * VECTOR_BYTES;
constexpr u32 WEIGHTS_AT = 0, H_AT = (DEPTH - HELD) / VECTOR * WEIGHT_PITCH, SUMS_AT = H_AT + DEPTH / VECTOR * H_PITCH;
using Sums = float[GROUPS][COLUMNS][SUMS_PITCH];
using HExchange = Exchange<DEPTH / VECTOR * COLUMNS>;
static_assert(SUMS_AT + sizeof(Sums) <= SHARED_BYTES && HELD / VECTOR * WEIGHT_PITCH <= SHARED_BYTES);

// Two neighbours in a row that has `left` elements from there on. Any past its end are zeros, or are not stored.
INLINE u32 load_pair(const Element* from, int left) {
  if constexpr (ALIGNMENT > 1) return left > 0 ? __ldg(reinterpret_cast<const u32*>(from)) : 0;
  else return (left > 0 ? __ldg(&from[0].bits) : 0) | (left > 1 ? __ldg(&from[1].bits) << 16 : 0);
}
INLINE void store_pair(Element* to, int left, u32 pair) {
  if constexpr (ALIGNMENT > 1) *reinterpret_cast<u32*>(to) = pair;
  else UNROLL for (int i = 0; i < 2; i++) if (i < left) to[i].bits = pair >> 16 * i;
}

// Copies WIDTH columns of an operand to shared memory. Rows whose start is null, and columns past `hidden`, are zeros.
template <int ROWS, int WIDTH, class Start> INLINE void stage(u32 offset, int first_column, int hidden, Start start) {
  constexpr int ACROSS = WIDTH / VECTOR, TOGETHER = 8;  // rows that neighbouring lanes take, to share no bank
  _Pragma("unroll 8") for (int first = 0; first < ROWS * ACROSS; first += THREADS) {
    const u32 index = min(first + threadIdx.x, ROWS * ACROSS - 1);
    const int row = index / (TOGETHER * ACROSS) * TOGETHER + index % TOGETHER, vector = index / TOGETHER % ACROSS;
    const Element* from = start(row);
    const int column = first_column + vector * VECTOR, left = from ? hidden - column : 0;
    const auto pair = [&](int at) { return load_pair(from + column + at, left - at); };
    uint4 values{};
    if constexpr (ALIGNMENT < VECTOR) values = {pair(0), pair(2), pair(4), pair(6)};
    else if (left > 0) values = __ldg(reinterpret_cast<const uint4*>(from + column));
    if (first + threadIdx.x == index) shared_at<uint4>(offset + (vector * ROWS + row) * VECTOR_BYTES) = values;
  }
}

// A block's rows of the recurrent weight and bias.
struct Weights {
  u32 held[HELD_RUNS][4];
  float bias[2];
  int group = warp_index() / GROUP_WARPS, warp_row = warp_index() % GROUP_WARPS * WARP_ROWS;

  INLINE Weights(const Arguments& a, int direction, int first_unit) {
    const auto place = [&](int row) { return row / UNITS * a.hidden + first_unit + row % UNITS; };
    const auto real = [&](int row) { return first_unit + row % UNITS < a.hidden; };
    const auto start = [&](int row) { return real(row) ? a.weights[direction] + place(row) * a.hidden : nullptr; };
    UNROLL for (int half = 0; half < 2; half++) {
      const int row = warp_row + half * PATCH_HALF + patch_row();
      bias[half] = a.biases[direction] && group == 0 && real(row) ? widen(a.biases[direction][place(row)]) : 0;
    }
    stage<MMA_ROWS, HELD>(0, 0, a.hidden, start);
    __syncthreads();
    const u32 mine = lane_index() / WARP_ROWS * WEIGHT_PITCH + (warp_row + lane_index() % WARP_ROWS) * VECTOR_BYTES;
    UNROLL for (int run = 0; run < HELD_RUNS; run++)
      load_matrices(held[run], shared_address(mine + (run * GROUPS + group) * RUN_VECTORS * WEIGHT_PITCH));
    __syncthreads();
    if constexpr (DEPTH > HELD) stage<MMA_ROWS, DEPTH - HELD>(WEIGHTS_AT, HELD, a.hidden, start);
  }

  // By h, into the warpgroup's part of Sums.
  INLINE void multiply() const {
    const int first = uniform(group * RUN_VECTORS);  // anew at each step, or descriptors are kept in ordinary registers
    const u64 h = plain_descriptor(H_AT + first * H_PITCH, H_PITCH);
    const u64 rest = plain_descriptor(WEIGHTS_AT + first * WEIGHT_PITCH, WEIGHT_PITCH);
    float sums[COLUMNS / 2];
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) sums[i] = bias[i / 2 % 2];
    pin(sums);
    mma_begin();
    UNROLL for (int run = 0; run < RUNS; run++) {
      const u64 right = advance(h, run * GROUPS * RUN_VECTORS * H_PITCH);
      if (run < HELD_RUNS) mma_held(sums, held[run], right, 1);
      else mma(sums, advance(rest, (run - HELD_RUNS) * GROUPS * RUN_VECTORS * WEIGHT_PITCH), right, 1);
    }
    mma_commit();
    mma_wait<0>();
    pin(sums);
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) {
      const int column = i / PATCH_VALUES * PATCH_COLUMNS + patch_column() + i % 2;
      shared_at<Sums>(SUMS_AT)[group][column][warp_row + i / 2 % 2 * PATCH_HALF + patch_row()] = sums[i];
    }
  }
};

// A packed batch has its longest sequences first, and a table of the row at which each time starts.
INLINE int length_of(const Arguments& a, int sequence) {
  if (!a.starts) return sequence < a.batch ? a.steps : 0;
  int low = 0, high = a.steps;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (a.starts[middle + 1] - a.starts[middle] > sequence) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Two neighbouring units of one sequence: one word of the exchange. Backwards, a sequence starts from its own end, so
// all start at step 0. One that has ended runs on, in a column of its own, and stores nothing.
struct Pair {
  u32 column, place, unit, sequence, direction, slot;
  int length;
  float c[2];
  Pack<Element, 2> inputs[GATES] = {};

  INLINE void start(const Arguments& a, u32 index, u32 direction_, u32 first_sequence, u32 first_unit) {
    column = index / HExchange::WORDS % COLUMNS;
    place = index / (HExchange::WORDS * COLUMNS) * VECTOR + index % HExchange::WORDS * 2;
    sequence = first_sequence + column, unit = first_unit + place, direction = direction_;
    length = index < BLOCK_PAIRS && left(a) > 0 ? length_of(a, sequence) : 0;
    const Pack<Element, 2> first{a.c && length ? load_pair(a.c + state(a), left(a)) : 0};
    c[0] = first[0], c[1] = first[1];
  }

  INLINE int left(const Arguments& a) const { return a.hidden - unit; }
  INLINE u64 state(const Arguments& a) const { return u64{direction * a.batch + sequence} * u32(a.hidden) + unit; }
  // Among the [rows, directions] of the gates and of the result.
  INLINE u32 slot_at(const Arguments& a, int step) const {
    const u32 time = direction ? length - 1 - step : step;
    return ((a.starts ? __ldg(a.starts + time) : time * a.batch) + sequence) * a.directions + direction;
  }
  INLINE const Element* gate_at(const Arguments& a, u32 slot, u32 gate) const {
    return a.gates + u64{slot} * u32(GATES * a.hidden) + (gate * a.hidden + unit);
  }

  // An SM's loads return in order, so one that missed L2 would hold up the exchange. Each thread prefetches one gate.
  INLINE void fetch(const Arguments& a, int step) {
    if (step >= length) return;
    slot = slot_at(a, step);
    const u32 ahead = slot_at(a, min(step + STEPS_AHEAD, length - 1));
    __builtin_assume(left(a) > 0);
    UNROLL for (int gate = 0; gate < GATES; gate++) inputs[gate] = {load_pair(gate_at(a, slot, gate), left(a))};
    prefetch_line(gate_at(a, ahead, threadIdx.x % GATES));
  }

  INLINE void finish(const Arguments& a, int step, const HExchange& exchange, u32 word, bool poisoned) {
    const Sums& sums = shared_at<Sums>(SUMS_AT);
    float h[2];
    UNROLL for (int i = 0; i < 2; i++) {
      float gates[GATES];
      UNROLL for (int gate = 0; gate < GATES; gate++) {
        gates[gate] = inputs[gate][i];
        UNROLL for (const auto& part : sums) gates[gate] += part[column][gate * UNITS + place + i];
      }
      if (poisoned) c[i] = __uint_as_float(HExchange::HIGH_NAN);
      h[i] = step_cell(gates, c[i]);
    }
    const u32 pair = narrow_pair<Element>(left(a) > 0 ? h[0] : 0, left(a) > 1 ? h[1] : 0);
    exchange.send(step, word, pair);
    if (step < length) store_pair(a.out + u64{slot} * u32(a.hidden) + unit, left(a), pair);
    if (step != length - 1) return;
    store_pair(a.last_h + state(a), left(a), pair);
    store_pair(a.last_c + state(a), left(a), narrow_pair<Element>(c[0], c[1]));
  }
};

// A block that waits too long reports that, and runs on without waiting. All that it then sends or stores is NaN.
extern "C" __global__ void __launch_bounds__(THREADS, 1) lstm_resident(const __grid_constant__ Arguments a) {
  const int member = blockIdx.x % GANG_BLOCKS, first_unit = member * UNITS;
  bool poisoned = false;
  for (int job = blockIdx.x / GANG_BLOCKS; job < a.jobs; job += gridDim.x / GANG_BLOCKS) {
    const int direction = job % a.directions, first_sequence = job / a.directions * COLUMNS;
    const Weights weights(a, direction, first_unit);
    stage<COLUMNS, DEPTH>(H_AT, 0, a.hidden, [&](int column) {
      const int sequence = first_sequence + column;
      return a.h && sequence < a.batch ? a.h + (i64{direction} * a.batch + sequence) * a.hidden : nullptr;
    });
    const HExchange exchange{reinterpret_cast<u32*>(a.exchange) + i64{job} * DEPTH * COLUMNS};
    const bool receives = first_sequence + threadIdx.x % COLUMNS < a.batch;
    const int steps = uniform(length_of(a, first_sequence));
    Pair pairs[THREAD_PAIRS];
    UNROLL for (int i = 0; i < THREAD_PAIRS; i++)
      pairs[i].start(a, i * THREADS + threadIdx.x, direction, first_sequence, first_unit);

    ROLLED for (int step = 0; step < steps; step++) {
      UNROLL for (Pair& pair : pairs) pair.fetch(a, step);
      if (step && receives && !poisoned) poisoned = !exchange.receive(step - 1, H_AT, a.most_polls);
      fence_async_proxy();
      poisoned = __syncthreads_or(poisoned);
      weights.multiply();
      __syncthreads();
      if (threadIdx.x >= BLOCK_PAIRS) continue;
      UNROLL for (int i = 0; i < THREAD_PAIRS; i++)
        pairs[i].finish(a, step, exchange, member * BLOCK_PAIRS + i * THREADS + threadIdx.x, poisoned);
    }
    __syncthreads();
  }
  if (poisoned && threadIdx.x == 0) *a.stuck = 1;
}

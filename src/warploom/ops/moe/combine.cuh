// A thread sums one vector of a token's rows, in fp32 and in the order of its ids, onto what else is added.
#include "gemm/functions.cuh"
#include "include/internal.cuh"
#include "include/view.cuh"

// What a call may leave out counts as zeros, and as a weight of 1.
INLINE Pack<float, VECTOR> addend(Absent, int token, int column, int width) { return {}; }
INLINE auto addend(const auto& view, int token, int column, int width) {
  return load<VECTOR>(view, row_start(view, token), column, width);
}
INLINE float shared_weight(Absent, int token) { return 1; }
INLINE float shared_weight(const auto& logits, int token) { return sigmoid(widen(*row_start(logits, token))); }

// Told to fill less than half of an SM, the compiler keeps all of a batch's loads in flight.
constexpr int SM_THREADS = 768;

extern "C" __global__ __launch_bounds__(MOST_THREADS, SM_THREADS / MOST_THREADS)
void combine_rows(const __grid_constant__ Arguments a) {
  const u32 token = blockIdx.x / a.token_blocks;
  const int column = (blockIdx.x % a.token_blocks * blockDim.x + threadIdx.x) * VECTOR;
  let_next_kernel_start();
  if (!a.settled) wait_for_previous_kernel();  // or else only the rows are new
  if (column >= a.width) return;

  const auto residual = addend(a.residual, token, column, a.width);
  const auto shared = addend(a.shared, token, column, a.width);
  const float share = shared_weight(a.shared_logits, token);
  float sums[VECTOR];
  UNROLL for (int i = 0; i < VECTOR; i++) sums[i] = fmaf(share, shared[i], residual[i]);

  const auto own_weights = row_start(a.weights, token);
  const int* const own_places = a.places + static_cast<i64>(token) * a.top_k;
  ROLLED for (int first = 0; first < a.top_k; first += BATCH) {
    int places[BATCH];
    float weights[BATCH];
    Loaded<VECTOR, Rows> values[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++) {
      const int choice = min(first + b, a.top_k - 1), place = own_places[choice];
      places[b] = first + b < a.top_k ? place : SKIPPED;
      weights[b] = widen(*element(a.weights, own_weights, choice));
      if (places[b] < 0) weights[b] = places[b] == UNKNOWN && weights[b] != 0 ? not_a_number() : 0;
    }
    wait_for_previous_kernel();
    // A skipped pair reads row 0, so that no branch comes between the loads. That row may hold anything.
    UNROLL for (int b = 0; b < BATCH; b++)
      values[b] = load<VECTOR>(a.rows, row_start(a.rows, max(places[b], 0)), column, a.width);
    UNROLL for (int b = 0; b < BATCH; b++) UNROLL for (int i = 0; i < VECTOR; i++)
      sums[i] = fmaf(weights[b], places[b] < 0 ? 0 : values[b][i], sums[i]);
  }

  Element* const out = row_start(a.out, token);
  if constexpr (Out::VECTORS) {
    Pack<Element, VECTOR> result;
    UNROLL for (int i = 0; i < VECTOR / 2; i++) result.words[i] = narrow_pair<Element>(sums[2 * i], sums[2 * i + 1]);
    *reinterpret_cast<Pack<Element, VECTOR>*>(out + column) = result;
  } else {
    UNROLL for (int i = 0; i < VECTOR; i++)
      if (column + i < a.width) *element(a.out, out, column + i) = narrow<Element>(sums[i]);
  }
}

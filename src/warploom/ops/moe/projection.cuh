// The router's product with the RMS norm of a few tokens, by one cluster. A block has WARP_ROWS experts, and its warps
// divide the columns. Their weights wait in registers, already multiplied by the norm's gain, for the previous kernel.
#pragma once
#include "include/groups.cuh"
#include "include/internal.cuh"
#include "include/mma/fragments.cuh"
#include "include/mma/mma_sync.cuh"
#include "include/view.cuh"

template <class A> class Projection {
  // A sum does not care in what order its columns come, so a lane's vector serves as its part of two MMAs.
  static constexpr int TOKENS = PATCH_COLUMNS, ROW_LANES = 4, SPANS = A::WARP_SPANS;
  static constexpr int SQUARES = WARP_ROWS;  // where a token's partial sums have that of its squares
  using Vector = Pack<Element, VECTOR>;
  struct Scratch {
    float partials[ROW_WARPS][TOKENS][SQUARES + 1], logits[TOKENS][MOST_CLUSTER_BLOCKS * WARP_ROWS], biases[WARP_ROWS];
  };

  const A& a;
  Vector weights[SPANS][2];

  static INLINE Scratch& scratch() {
    __shared__ Scratch memory;
    return memory;
  }
  static INLINE int column(int span) {
    return ((span * ROW_WARPS + threadIdx.x / LANES) * ROW_LANES + threadIdx.x % ROW_LANES) * VECTOR;
  }
  INLINE int expert(int row) const { return min(cluster_rank() * WARP_ROWS + row, a.routing.experts - 1); }
  INLINE auto vector(const auto& view, int row, int span) const {
    return load_vector(view, row_start(view, row), column(span), a.width);
  }

 public:
  INLINE explicit Projection(const A& arguments) : a(arguments) {
    float bias = 0;
    if constexpr (PRESENT<decltype(a.router_bias)>)
      bias = widen(*element(a.router_bias, a.router_bias.data, expert(threadIdx.x % WARP_ROWS)));
    UNROLL for (int span = 0; span < SPANS; span++) UNROLL for (int half = 0; half < 2; half++)
      weights[span][half] = vector(a.router, expert(patch_row() + half * PATCH_HALF), span);
    UNROLL for (int span = 0; span < SPANS; span++) {
      const auto gain = vector(a.norm.weight, 0, span);
      UNROLL for (Vector& own : weights[span]) {
        const auto scaled = [&](int i) { return own[i] * (gain[i] + a.norm.offset); };
        UNROLL for (int i = 0; i < VECTOR / 2; i++)
          own.words[i] = narrow_pair<Element>(scaled(2 * i), scaled(2 * i + 1));
        pin(own.words);
      }
    }
    if (threadIdx.x < WARP_ROWS) scratch().biases[threadIdx.x] = bias;
    sync_cluster_relaxed();  // a peer's memory may be touched only once it has started
  }

  INLINE void compute() const {
    auto& [partials, logits, biases] = scratch();
    Vector x[SPANS];
    UNROLL for (int span = 0; span < SPANS; span++) x[span] = vector(a.x, min(patch_row(), a.rows - 1), span);
    float sums[PATCH_VALUES] = {}, squares = 0;
    UNROLL for (int span = 0; span < SPANS; span++) {
      if (column(span) >= a.width) x[span] = {};
      UNROLL for (int i = 0; i < VECTOR; i++) squares += x[span][i] * x[span][i];
      UNROLL for (int word = 0; word < VECTOR / 2; word += 2) {
        const u32 *upper = weights[span][0].words + word, *lower = weights[span][1].words + word;
        const u32 left[] = {upper[0], lower[0], upper[1], lower[1]};
        mma_sync<Element>(sums, left, x[span].words + word);
      }
    }
    UNROLL for (int reach = 1; reach < ROW_LANES; reach *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, reach);
    auto& own = partials[threadIdx.x / LANES];
    own[patch_row()][SQUARES] = squares;
    UNROLL for (int i = 0; i < PATCH_VALUES; i++)
      own[patch_column() + i % 2][patch_row() + i / 2 * PATCH_HALF] = sums[i];
    __syncthreads();

    if (const int token = threadIdx.x / WARP_ROWS, row = threadIdx.x % WARP_ROWS; token < a.rows) {
      float sum = 0, total = 0;
      UNROLL for (const auto& of_warp : partials) sum += of_warp[token][row], total += of_warp[token][SQUARES];
      const float logit = sum * rsqrtf(__fdividef(total, a.width) + a.norm.eps) + biases[row];
      const u32 address = __cvta_generic_to_shared(&logits[token][cluster_rank() * WARP_ROWS + row]);
      for (int rank = 0; rank < cluster_blocks(); rank++)
        asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(peer_address(address, rank)), "f"(logit) : "memory");
    }
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
  }

  INLINE float operator()(int token, int expert) const { return scratch().logits[token][expert]; }
};

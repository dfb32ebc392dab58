// QK norm, RoPE and KV append in a launch of their own: wl.Rope, wl.append_kv, and both where attention does not
// fuse them. Each warp takes HEADS_PER_WARP query heads of one token, or KV_HEADS_PER_WARP KV heads.
#include "ops/attention/kernels/norm_rope.cuh"

struct Destination {
  int position;
  Location loc;
};

// The last sequence that starts at or before the token.
template <class Batch> INLINE Sequence sequence_of(const Batch& batch, int token) {
  int low = Batch::VARLEN ? 0 : token;
  if constexpr (Batch::VARLEN) for (int span = count_sequences(batch); span > 1;) {
    const int stride = ceil_div(span, LANES), probe = lane_index() * stride;
    const bool reached = probe < span && query_start(batch, low + probe - 1) <= token;
    const int passed = max(__popc(__ballot_sync(ALL_LANES, reached)) - 1, 0) * stride;
    low += passed, span = min(stride, span - passed);
  }
  return find_sequence(batch, low);
}

template <class A> INLINE Destination find_destination(const A& a, int token) {
  if constexpr (PRESENT<decltype(a.positions)>) {
    const i64 position = *row_start(a.positions, token);
    return {position < 0 || position > MAX_INDEX ? -1 : static_cast<int>(position), NOWHERE};
  } else if constexpr (PRESENT<decltype(a.slots)>) {
    const int slot = read_index(a.slots, token);
    if (slot >= a.capacity) *a.alarm = 1;
    return {0, slot >= 0 && slot < a.capacity ? Location{slot / a.page_size, slot % a.page_size} : NOWHERE};
  } else {
    const Sequence sequence = sequence_of(a.batch, token);
    const int position = sequence.first_position + token - sequence.first_token;
    return {position, find_new_key(a.batch, sequence, position)};
  }
}

// By a warp. It is read only after the head has been summed, and would otherwise then come from memory.
template <int DIM, class Norm> INLINE void prefetch_weight(const Norm& norm) {
  if constexpr (Norm::HAS_WEIGHT) prefetch_line(element(norm.weight, norm.weight.data, lane_index() * DIM / LANES));
}

template <class A> INLINE void prepare(const A& a) {
  const int query_sets = ceil_div(a.heads, HEADS_PER_WARP);
  const int sets = query_sets + ceil_div(a.kv_heads, KV_HEADS_PER_WARP);
  const u32 warp = blockIdx.x * (THREADS / LANES) + warp_index(), token = warp / sets;
  const int set = warp % sets;
  if (!EARLY_SCHEDULE) wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (PRESENT<decltype(a.batch)>) if constexpr (decltype(a.batch)::VARLEN)
    if (!__syncthreads_and(starts_ascend<THREADS, 1>(a.batch, threadIdx.x))) return;  // attention then gives NaN
  if (token >= a.tokens) return;
  const Destination destination = find_destination(a, token);
  const Angles angles(a.qkv.rope, destination.position);
  if constexpr (EARLY_SCHEDULE && NORMALISES<decltype(a.qkv.v_norm)>) prefetch_weight<VALUE_DIM>(a.qkv.v_norm);
  if (EARLY_SCHEDULE) wait_for_previous_kernel();
  if constexpr (PRESENT<decltype(a.qkv.q)>) {
    const int head = set * HEADS_PER_WARP;
    const auto load = load_from(a.qkv.q, row_start(a.tokens_of_q, token) + head * a.qkv.q.head_stride);
    if (set < query_sets)
      HeadSet<HEADS_PER_WARP, HEAD_DIM>(a.heads - head, angles, load)
          .template write<QUERY>(a.qkv.q_norm, angles, store_to(a.qkv.q_out, {0, int(token)}, head));
  }
  if constexpr (PRESENT<decltype(a.qkv.k)>) {
    const int head = (set - query_sets) * KV_HEADS_PER_WARP;
    if (set >= query_sets)
      append_keys<KV_HEADS_PER_WARP>(a, token, head, a.kv_heads - head, destination.loc, angles, [](auto...) {});
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void prepare_qkv(const __grid_constant__ Arguments a) { prepare(a); }

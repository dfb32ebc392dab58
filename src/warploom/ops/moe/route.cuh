// A warp routes a token. Experts are ranked by logit, which the softmax's rounding cannot tie where they differ.
#include "include/groups.cuh"
#include "include/view.cuh"

// A key below UNUSED is the place that its expert has won. Every logit's key is above.
constexpr u32 UNUSED = 1 << 16, SIGN = 1u << 31;

// In the order of the logits, with both zeros alike. fmaxf drops a NaN, which so ranks as minus infinity.
INLINE u32 key_of(float logit) {
  const u32 bits = logit == 0 ? 0 : __float_as_uint(fmaxf(logit, Max::identity()));
  return bits & SIGN ? ~bits : bits | SIGN;
}

extern "C" __global__ __launch_bounds__(WARPS * LANES)
void route_tokens(const __grid_constant__ Arguments a) {
  const int token = blockIdx.x * WARPS + warp_index(), lane = lane_index();
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= a.tokens) return;

  const auto start = row_start(a.logits, token);
  float values[EXPERTS_A_LANE], top = Max::identity();
  u32 keys[EXPERTS_A_LANE];
  UNROLL for (int i = 0; i < EXPERTS_A_LANE; i++)
    values[i] = widen(*element(a.logits, start, min(i * LANES + lane, a.experts - 1)));
  UNROLL for (int i = 0; i < EXPERTS_A_LANE; i++) {
    keys[i] = i * LANES + lane < a.experts ? key_of(values[i]) : UNUSED;
    top = maximum(top, values[i]);
  }
  top = ThisWarp().max(top);

  ROLLED for (int place = 0; place < a.top_k; place++) {
    u32 best = 0, id = 0;
    UNROLL for (int i = 0; i < EXPERTS_A_LANE; i++)
      if (keys[i] > best) best = keys[i], id = i * LANES + lane;
    const u32 winner = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? id : ~0u);
    UNROLL for (int i = 0; i < EXPERTS_A_LANE; i++) keys[i] = i * LANES + lane == winner ? place : keys[i];
  }

  float total = 0;
  UNROLL for (int i = 0; i < EXPERTS_A_LANE; i++) {
    values[i] = expf(values[i] - top);
    if (RENORMALIZE ? keys[i] < UNUSED : keys[i] != UNUSED) total += values[i];
  }
  const float share = __fdividef(1, ThisWarp().sum(total));  // of at least 1, or NaN
  UNROLL for (int i = 0; i < EXPERTS_A_LANE; i++) {
    if (keys[i] >= UNUSED) continue;
    const i64 at = static_cast<i64>(token) * a.top_k + keys[i];
    a.ids[at] = i * LANES + lane;
    a.weights[at] = values[i] * share;
  }
}

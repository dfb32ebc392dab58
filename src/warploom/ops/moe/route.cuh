// A warp routes a token.
#include "ops/moe/routing.cuh"

extern "C" __global__ __launch_bounds__(WARPS * LANES)
void route_tokens(const __grid_constant__ Arguments a) {
  const int token = blockIdx.x * WARPS + warp_index();
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= a.tokens) return;

  Router(a.routing).choose(StoredLogits<Logits>{a.logits}, token, [&](int place, int expert, float weight) {
    const i64 at = static_cast<i64>(token) * a.routing.top_k + place;
    a.ids[at] = expert, a.weights[at] = weight;
  });
}

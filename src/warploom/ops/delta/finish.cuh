// Ends the sequences that have several tokens. An item saves a key head's history, which `delta_prepare` no longer
// needs, or applies the gated norm to a token's results in `out`.
#include "ops/delta/inputs.cuh"
#include "ops/delta/output.cuh"

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void delta_finish(const __grid_constant__ Arguments a) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const auto count = [&](int tokens) { return tokens > 1 ? a.key_heads + tokens : 0; };
  for_each_item(a, count, [&](const Sequence& sequence, int item) {
    if (item >= a.key_heads) {
      const int token = sequence.first + item - a.key_heads;
      const auto* const results = reinterpret_cast<const Pack<Element, VECTOR>*>(out_start(a, token, 0));
      write_heads(a, sequence, token, 0, a.key_heads * GROUP, [&](int i) { return results[i]; });
    } else if (sequence.live()) {
      ROLLED for (int part = warp_index(); part < PARTS; part += WARPS) {
        const Head head(a, item, part);
        Window<1>(a, head, sequence, sequence.tokens - 1).remember(a, head, sequence.slot);
      }
    }
  });
}

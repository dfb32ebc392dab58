// The logprobs of a row's token and of its likeliest tokens, which take a pass each.
#include "include/internal.cuh"
#include "ops/sample/row.cuh"

struct Ranked {
  int token;
  float logprob;
};

struct Scores {  // see choice.py
  float logprob;
  Ranked top[MOST_TOP];
};

extern "C" __global__ __launch_bounds__(THREADS)
void score_rows(const __grid_constant__ Arguments a) {
  __shared__ ClusterScratch scratch;
  ThisCluster cluster(scratch);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int count = a.counts[own_row() * a.counts_stride];
  if (!count) return;
  const Row<Unchanged> row{a, cluster, {}};
  Best found = row.largest();
  const float top = found.score;
  const float total = row.total_from(-LARGEST, [&](float logit) { return __expf(logit - top); });
  const float log_total = fabsf(top) > LARGEST ? not_a_number() : logf(total);
  const auto logprob = [&](float logit) { return logit - top - log_total; };  // so equal logits get equal bits
  Scores& scores = reinterpret_cast<Scores*>(a.out)[own_row()];
  if (leads_cluster()) {
    const int token = a.tokens[own_row() * a.tokens_stride];
    scores.logprob = logprob(widen(*element(a.logits, row_start(a.logits, own_row()), token)));
  }
  ROLLED for (int place = 0; place < count - 1; place++) {
    if (place) found = row.best([last = found](int token, float logit) {
      return logit < last.score || (logit == last.score && token > last.token) ? logit : Max::identity();
    });
    if (leads_cluster()) scores.top[place] = {found.token, logprob(found.score)};
  }
}

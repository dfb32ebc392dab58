// A cluster samples one row of 16-bit logits, as reference.py defines. Greedy reads the row once. Nothing is sorted:
// top-k and top-p each find their lowest logit a bit at a time, in 16 passes over a slice that stays in L1.
#include "include/groups.cuh"
#include "include/view.cuh"

constexpr int SWEEP = ROW_BLOCKS * THREADS * VECTOR, BATCH = 4, NOISE_BITS = 23;
constexpr float LARGEST = 3.402823466e38f;
constexpr u32 SIGN = 0x8000;

struct Choice {  // see choice.py
  float temperature, top_p;
  int top_k, position;
  u64 seed;
};

// That output of the SplitMix64 generator.
INLINE u64 draw(u64 stream, u64 counter) {
  u64 word = stream + (counter + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

INLINE float gumbel(u64 stream, int token) {
  const float uniform = (static_cast<u32>(draw(stream, token) >> (64 - NOISE_BITS)) + 0.5f) * (1.f / (1 << NOISE_BITS));
  return -logf(-logf(uniform));
}

// fmaxf drops a NaN, which so becomes the lowest value.
INLINE float finite(float value) { return fminf(fmaxf(value, -LARGEST), LARGEST); }

// The 16-bit values in rising order, as `finite` leaves them. Positive NaNs come last, and no logit reaches them.
INLINE float ranked_value(u32 rank) {
  const float value = widen(Element{static_cast<u16>(rank & SIGN ? rank ^ SIGN : ~rank)});
  return rank & SIGN && value != value ? -Max::nothing() : finite(value);
}

struct Best {
  float score;
  int token;
};

// Every thread of the cluster makes every call, and gets the same answer.
struct Row {
  const Arguments& a;
  ThisCluster& cluster;

  // This thread's tokens, in rising order.
  template <class Use> INLINE void each(Use use) const {
    const auto start = row_start(a.logits, blockIdx.x / ROW_BLOCKS);
    const int thread = blockIdx.x % ROW_BLOCKS * THREADS + threadIdx.x;
    ROLLED for (int first = thread * VECTOR; first < a.width; first += BATCH * SWEEP) {
      Loaded<VECTOR, LogitsView> values[BATCH];
      UNROLL for (int b = 0; b < BATCH; b++) values[b] = load_vector(a.logits, start, first + b * SWEEP, a.width);
      UNROLL for (int b = 0; b < BATCH; b++) UNROLL for (int i = 0; i < VECTOR; i++) {
        const int column = first + b * SWEEP;
        if (column + (LogitsView::VECTORS ? 0 : i) < a.width) use(column + i, finite(values[b][i]));
      }
    }
  }

  // Ties go to the lowest token. A thread keeps token 0 until it finds a better, so the answer is always in range.
  template <class Score> INLINE Best best(Score score_of) const {
    Best mine{Max::nothing(), 0};
    each([&](int token, float logit) {
      if (const float score = score_of(token, logit); score > mine.score) mine = {score, token};
    });
    const float top = cluster.max(mine.score);
    return {top, -static_cast<int>(cluster.max(mine.score == top ? -mine.token : Max::nothing()))};
  }

  template <class Weight> INLINE float total_from(float floor, Weight weight) const {
    float sum = 0;
    each([&](int, float logit) { sum += logit >= floor ? weight(logit) : 0; });
    return cluster.sum(sum);
  }

  // The highest floor from which the weights add up to what is needed.
  template <class Weight> INLINE float floor_holding(float needed, Weight weight) const {
    u32 rank = 0;
    ROLLED for (u32 bit = SIGN; bit; bit >>= 1)
      if (total_from(ranked_value(rank | bit), weight) >= needed) rank |= bit;
    return ranked_value(rank);
  }

  INLINE int drawn(const Choice& choice, float top) const {
    const float coldness = fminf(1 / choice.temperature, LARGEST);
    const auto weight = [&](float logit) { return __expf((logit - top) * coldness); };
    float floor = -LARGEST;
    if (choice.top_k > 0 && choice.top_k < a.width) floor = floor_holding(choice.top_k, [](float) { return 1.f; });
    if (choice.top_p < 1) floor = fminf(floor_holding(choice.top_p * total_from(floor, weight), weight), top);
    const u64 stream = draw(draw(choice.seed, 0), choice.position);
    const auto score = [&](int token, float logit) {
      return logit >= floor ? (logit - top) * coldness + gumbel(stream, token) : Max::nothing();
    };
    return best(score).token;
  }
};

extern "C" __global__ __launch_bounds__(THREADS)
void sample_rows(const __grid_constant__ Arguments a) {
  __shared__ ClusterScratch scratch;
  ThisCluster cluster(scratch);
  const Row row{a, cluster};
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Choice choice = reinterpret_cast<const Choice*>(a.choices)[blockIdx.x / ROW_BLOCKS];
  const Best greedy = row.best([](int, float logit) { return logit; });
  const int token = choice.temperature > 0 ? row.drawn(choice, greedy.score) : greedy.token;
  if (blockIdx.x % ROW_BLOCKS == 0 && threadIdx.x == 0) a.out[blockIdx.x / ROW_BLOCKS] = token;
}

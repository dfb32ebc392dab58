// A cluster reads one row of 16-bit logits, as reference.py defines. Greedy reads the row once. Nothing is sorted:
// top-k and top-p each find their lowest logit a bit at a time, with a pass for each over a slice that stays in L1.
#pragma once
#include "include/groups.cuh"
#include "include/splitmix.cuh"
#include "include/view.cuh"

constexpr int SWEEP = ROW_BLOCKS * THREADS * VECTOR, BATCH = 4, NOISE_BITS = 23;
constexpr float LARGEST = 3.402823466e38f;
constexpr int BYTE_BITS = 8;
template <class T> constexpr u32 SIGN = 1u << (sizeof(T) * BYTE_BITS - 1);
static_assert(VECTOR == BYTE_BITS, "a byte of a bitmap goes with a vector of logits");

struct Choice {  // see choice.py
  float temperature, top_p;
  int top_k, position;
  u64 seed;
  float penalty;
  int seen_row;
};

struct Outcome {
  int token, failed;
};

INLINE float gumbel(u64 stream, int token) {
  const u32 noise = splitmix(stream, token) >> (64 - NOISE_BITS);
  return -logf(-logf((noise + 0.5f) * (1.f / (1 << NOISE_BITS))));
}

INLINE float infinity() { return -Max::identity(); }
INLINE u32 own_row() { return blockIdx.x / ROW_BLOCKS; }
INLINE bool leads_cluster() { return blockIdx.x % ROW_BLOCKS == 0 && threadIdx.x == 0; }

// The values of a type in rising order. Negative NaNs come first, and positive ones last, where no logit reaches them.
template <class T> INLINE float ranked_value(u32 rank) {
  const u32 bits = rank & SIGN<T> ? rank ^ SIGN<T> : ~rank;
  float value = __uint_as_float(bits);
  if constexpr (!SAME<T, float>) value = widen(T{static_cast<u16>(bits)});
  return rank & SIGN<T> ? fminf(value, infinity()) : fmaxf(value, -LARGEST);  // both drop a NaN
}

// What a row does to its logits as it reads them, a vector at a time. Other such changes have the same members.
struct Unchanged {
  using Floor = Element;  // whose values top-k and top-p choose among

  INLINE u32 fetch(int) const { return 0; }
  INLINE void apply(u32, float (&)[VECTOR]) const {}
  INLINE float raised(float floor, float) const { return floor; }
};

// The repetition penalty. Its results lie between the ranked values, and count for a floor as the one below.
struct Penalty : Unchanged {
  u8* seen;  // null for none
  float negative_factor, positive_factor;

  INLINE Penalty(u8* bitmaps, int width, const Choice& choice)
      : seen(choice.penalty ? bitmaps + i64{choice.seen_row} * ((width + BYTE_BITS - 1) / BYTE_BITS) : nullptr),
        negative_factor(choice.penalty),
        positive_factor(1 / choice.penalty) {}

  INLINE u32 fetch(int token) const { return seen ? seen[token / BYTE_BITS] : 0; }
  INLINE void apply(u32 repeats, float (&logits)[VECTOR]) const {
    if (repeats) UNROLL for (int i = 0; i < VECTOR; i++)
      if (repeats >> i & 1) logits[i] *= logits[i] < 0 ? negative_factor : positive_factor;
  }
  INLINE void mark(int token) const {
    if (seen) seen[token / BYTE_BITS] |= 1 << token % BYTE_BITS;
  }
};

struct Best {
  float score;
  int token;
};

// Every thread of the cluster makes every call, and gets the same answer.
template <class Change> struct Row {
  using Floor = typename Change::Floor;
  const Arguments& a;
  ThisCluster& cluster;
  Change change;

  // This thread's tokens, in rising order.
  template <class Use> INLINE void each(Use use) const {
    const auto start = row_start(a.logits, own_row());
    const int thread = blockIdx.x % ROW_BLOCKS * THREADS + threadIdx.x;
    ROLLED for (int first = thread * VECTOR; first < a.width; first += BATCH * SWEEP) {
      Loaded<VECTOR, LogitsView> values[BATCH];
      decltype(change.fetch(0)) changes[BATCH];
      UNROLL for (int b = 0; b < BATCH; b++) {
        values[b] = load_vector(a.logits, start, first + b * SWEEP, a.width);
        changes[b] = change.fetch(min(first + b * SWEEP, a.width - 1));
      }
      UNROLL for (int b = 0; b < BATCH; b++) {
        const int column = first + b * SWEEP;
        float logits[VECTOR];
        UNROLL for (int i = 0; i < VECTOR; i++) logits[i] = values[b][i];
        change.apply(changes[b], logits);
        UNROLL for (int i = 0; i < VECTOR; i++)
          if (column + (LogitsView::VECTORS ? 0 : i) < a.width) use(column + i, logits[i]);
      }
    }
  }

  // Ties go to the lowest token. A thread keeps token 0 until it finds a better, so the answer is always in range.
  template <class Score> INLINE Best best(Score score_of) const {
    Best mine{Max::identity(), 0};
    each([&](int token, float logit) {
      if (const float score = score_of(token, logit); score > mine.score) mine = {score, token};
    });
    const float top = cluster.max(mine.score);
    return {top, -static_cast<int>(cluster.max(mine.score == top ? -mine.token : Max::identity()))};
  }

  // Its score is infinite unless the row has a softmax, since a NaN becomes infinity.
  INLINE Best largest() const {
    return best([](int, float logit) { return fminf(logit, infinity()); });
  }

  template <class Weight> INLINE float total_from(float floor, Weight weight) const {
    float sum = 0;
    each([&](int, float logit) { sum += logit >= floor ? weight(logit) : 0; });
    return cluster.sum(sum);
  }

  // The highest floor from which the weights add up to what is needed.
  template <class Weight> INLINE float floor_holding(float needed, Weight weight) const {
    u32 rank = 0;
    ROLLED for (u32 bit = SIGN<Floor>; bit; bit >>= 1)
      if (total_from(ranked_value<Floor>(rank | bit), weight) >= needed) rank |= bit;
    return ranked_value<Floor>(rank);
  }

  INLINE int drawn(const Choice& choice, float top) const {
    const float coldness = fminf(1 / choice.temperature, LARGEST);
    const auto weight = [&](float logit) { return __expf((logit - top) * coldness); };
    float floor = -LARGEST;
    if (choice.top_k > 0 && choice.top_k < a.width) floor = floor_holding(choice.top_k, [](float) { return 1.f; });
    if (choice.top_p < 1) floor = fminf(floor_holding(choice.top_p * total_from(floor, weight), weight), top);
    floor = change.raised(floor, top);
    const u64 stream = splitmix(splitmix(choice.seed, 0), choice.position);
    const auto score = [&](int token, float logit) {
      return logit >= floor ? (logit - top) * coldness + gumbel(stream, token) : Max::identity();
    };
    return best(score).token;
  }

  INLINE void sample(const Choice& choice, Outcome* outcomes) const {
    const Best greedy = largest();
    const bool failed = fabsf(greedy.score) > LARGEST;
    const int token = failed ? 0 : choice.temperature > 0 ? drawn(choice, greedy.score) : greedy.token;
    if (leads_cluster()) {
      outcomes[own_row()] = {token, failed};
      change.mark(token);  // every thread has read the bitmap, since the cluster has met since
    }
  }
};

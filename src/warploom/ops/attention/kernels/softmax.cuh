// The running softmax, in base 2, on scores as they lie in the accumulators.
#pragma once
#include "include/groups.cuh"
#include "ops/attention/kernels/job.cuh"

// A thread holds values of two rows, eight apart. In a tile of eight, the second repeats the first.
constexpr int HALVES = ROWS > PATCH_HALF ? 2 : 1;
constexpr int SCORES = KEYS / 2, SUMS = DIM / 2, ROW_LANES = 4;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
constexpr float LOWEST_SHIFT = -3e38f;  // finite, so that a row with no key yet subtracts no infinity from another
constexpr u32 MANTISSA = 0x7fffff;

// Where the i-th of a row's values lies among a thread's accumulators.
constexpr int value_index(int half, int i) { return i / 2 * PATCH_VALUES + 2 * half + i % 2; }

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Scores times `factor` are exponents. A plain positive scale costs nothing, since it goes into that factor.
struct Scaling {
  float scale, cap, rate, factor;

  INLINE explicit Scaling(const Arguments& a)
      : scale(a.scale), cap(a.softcap), rate(CAPPED ? __fdividef(2 * LOG2_E * scale, cap) : 0),
        factor(CAPPED || !POSITIVE_SCALE ? LOG2_E : scale * LOG2_E) {}

  // A shift is a rounded product and the exponents are not, so past HUGE the difference could overflow or erase a row's
  // weights. Such a row takes the next power of two for its factor, whose products are exact. Its unequal scores are
  // already 8 or more apart as exponents, so that changes the weights no more than the scores' last bit does.
  static constexpr float HUGE = 0x1p27f;
  INLINE float factor_at(float shift) const {
    float huge;  // 1 or 0, since a predicate is slower
    asm("set.gt.f32.f32 %0, %1, %2;" : "=f"(huge) : "f"(fabsf(shift)), "f"(HUGE));
    return fmaf(huge, __fsub_rn(2 * __uint_as_float(__float_as_uint(factor) & ~MANTISSA), factor), factor);
  }
  // What a row's shift would have been with `factor`.
  INLINE float true_shift(float shift) const {
    const float ratio = __uint_as_float(__float_as_uint(factor) & MANTISSA | __float_as_uint(0.5f));
    return fabsf(shift) > HUGE ? shift * ratio : shift;
  }

  // The hardware's own tanh is too coarse, since the cap multiplies its error. Near 0, where the quotient would
  // cancel, tanh(x) is x - x^3 / 3.
  INLINE float operator()(float score) const {
    if constexpr (!CAPPED) return POSITIVE_SCALE ? score : score * scale;
    constexpr float NEAR_ZERO = 0.125f, CUBIC = -LN_2 * LN_2 / 12;  // for an exponent of 2x / ln 2
    const float exponent = score * rate, series = score * fmaf(exponent * exponent, CUBIC * scale, scale);
    const float quotient = fmaf(-2 * cap, __fdividef(1, 1 + power_of_two(exponent)), cap);
    return fabsf(exponent) < NEAR_ZERO ? series : quotient;
  }
};

struct Mask {
  Range seen[HALVES];

  INLINE Mask(const Job& job, u32 row) {
    UNROLL for (int h = 0; h < HALVES; h++) seen[h] = job.seen[(row + h * PATCH_HALF) % ROWS];
  }

  // A bit for each of this thread's scores in a row that lies before the column.
  static INLINE u64 before(int column) {
    const int clipped = min(max(column, 0), KEYS);
    return (u64{1} << clipped / PATCH_COLUMNS * 2 + min(max(clipped % PATCH_COLUMNS - patch_column(), 0), 2)) - 1;
  }

  INLINE void apply(float (&scores)[SCORES], int key) const {
    bool cut = false;
    UNROLL for (int h = 0; h < HALVES; h++) cut |= seen[h].first > key || seen[h].end < key + KEYS;
    if (!__any_sync(ALL_LANES, cut)) return;
    UNROLL for (int h = 0; h < HALVES; h++) {
      const u64 shown = before(seen[h].end - key) & ~before(seen[h].first - key);
      UNROLL for (int i = 0; i < SCORES / 2; i++)
        if (!(static_cast<u32>(shown >> i / 32 * 32) & 1u << i % 32)) scores[value_index(h, i)] = Max::identity();
    }
  }
};

// A row's weights so far are 2^(exponent - shift), and add up to `sum`.
struct Total {
  float shift = LOWEST_SHIFT, sum = 0;

  // Returns what the weights so far must be multiplied by.
  INLINE float raise(float exponent) {
    const float raised = fmaxf(shift, exponent), shrink = power_of_two(shift - raised);
    shift = raised, sum *= shrink;
    return shrink;
  }
};

// Each of a row's four lanes keeps the sum of its own columns.
struct Softmax {
  Total totals[HALVES];
  float shrink[HALVES];

  INLINE void weigh(float (&scores)[SCORES], const Scaling& scaling, const Mask& mask, int key) {
    UNROLL for (int h = 0; h < HALVES; h++) UNROLL for (int i = 0; i < SCORES / 2; i++)
      scores[value_index(h, i)] = scaling(scores[value_index(h, i)]);
    mask.apply(scores, key);
    UNROLL for (int h = 0; h < HALVES; h++) {
      constexpr int CHAINS = 4;  // of maxima, which do not wait for one another
      float bests[CHAINS];
      UNROLL for (int i = 0; i < SCORES / 2; i++) {
        const float score = scores[value_index(h, i)];
        bests[i % CHAINS] = i < CHAINS ? score : fmaxf(bests[i % CHAINS], score);
      }
      float best = fmaxf(fmaxf(bests[0], bests[2]), fmaxf(bests[1], bests[3]));
      UNROLL for (int reach = 1; reach < ROW_LANES; reach *= 2)
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, reach));
      const float factor = scaling.factor_at(fmaxf(totals[h].shift, best * scaling.factor));
      shrink[h] = totals[h].raise(best * factor);
      UNROLL for (int i = 0; i < SCORES / 2; i++) {
        float& score = scores[value_index(h, i)];
        totals[h].sum += score = power_of_two(fmaf(score, factor, -totals[h].shift));
      }
    }
    // ptxas serialises the wgmmas unless every accumulator is written here.
    if (HALVES == 1) UNROLL for (int i = 0; i < SCORES / 2; i++) scores[value_index(1, i)] = scores[value_index(0, i)];
  }

  INLINE void rescale(float (&sums)[SUMS]) const {
    if (__all_sync(ALL_LANES, shrink[0] == 1 && shrink[HALVES - 1] == 1)) return;  // no maximum has grown
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] *= shrink[i / 2 % HALVES];
  }

  INLINE Total whole_row(int half) const {
    Total total = totals[half];
    UNROLL for (int reach = 1; reach < ROW_LANES; reach *= 2) total.sum += __shfl_xor_sync(ALL_LANES, total.sum, reach);
    return total;
  }
};

// Ends a row: returns the factor of its weighted sums, and writes its log-sum-exp if this thread `reports` it.
template <class A>
INLINE float close_row(const A& a, const Task& task, int row, Range seen, Total total, bool reports) {
  const Query query = task.query(row);
  total.shift = Scaling(a).true_shift(total.shift);
  float shrink = 1;
  if constexpr (PRESENT<decltype(a.sinks)>) {  // whose product must be rounded, as a shift is
    const float sink = __fmul_rn(widen(a.sinks.data[query.head * a.sinks.column_stride]), LOG2_E);
    shrink = total.raise(sink);
    total.sum += power_of_two(sink - total.shift);
  }
  if constexpr (PRESENT<decltype(a.lse)>)
    if (reports && row < task.rows)
      a.lse[(i64{task.sequence} * a.heads + query.head) * a.batch.tokens + query.token] =
          (total.shift + __log2f(total.sum)) * LN_2;
  if (total.sum != 0) return __fdividef(shrink, total.sum);
  return seen.first < seen.end ? not_a_number() : 0;  // it has keys only if all its scores overflowed downwards
}

INLINE Element* result_row(const Arguments& a, const Task& task, int row) {
  const Query query = task.query(row);
  return a.out + (i64{task.first_token + query.token} * a.heads + query.head) * DIM;
}

// The online softmax, in base 2, on scores as they lie in the accumulators.
#pragma once
#include "include/groups.cuh"
#include "ops/attention/kernels/work_tile.cuh"

// A thread holds values of two rows, eight apart. In a tile of eight, the second repeats the first.
constexpr int HALVES = BLOCK_M > PATCH_HALF ? 2 : 1;
constexpr int SCORES = BLOCK_N / 2, ACC_VALUES = ACC_COLUMNS / 2, ROW_LANES = 4;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
constexpr float LOWEST_MAX = -3e38f;  // finite, so that a row with no key yet subtracts no infinity from another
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
      : scale(a.scale), cap(a.softcap), rate(SOFTCAP ? __fdividef(2 * LOG2_E * scale, cap) : 0),
        factor(SOFTCAP || !POSITIVE_SCALE ? LOG2_E : scale * LOG2_E) {}

  // A row's maximum is a rounded product and the exponents are not, so past HUGE the difference could overflow or erase
  // the row's probabilities. Such a row takes the next power of two for its factor, whose products are exact. Its
  // unequal scores are already 8 or more apart as exponents, so that matters no more than the scores' last bit.
  static constexpr float HUGE = 0x1p27f;
  INLINE float factor_at(float row_max) const {
    float huge;  // 1 or 0, since a predicate is slower
    asm("set.gt.f32.f32 %0, %1, %2;" : "=f"(huge) : "f"(fabsf(row_max)), "f"(HUGE));
    return fmaf(huge, __fsub_rn(2 * __uint_as_float(__float_as_uint(factor) & ~MANTISSA), factor), factor);
  }
  // What a row's maximum would have been with `factor`.
  INLINE float true_max(float row_max) const {
    const float ratio = __uint_as_float(__float_as_uint(factor) & MANTISSA | __float_as_uint(0.5f));
    return fabsf(row_max) > HUGE ? row_max * ratio : row_max;
  }

  // The hardware's own tanh is too coarse, since the cap multiplies its error. Near 0, where the quotient would
  // cancel, tanh(x) is x - x^3 / 3.
  INLINE float operator()(float score) const {
    if constexpr (!SOFTCAP) return POSITIVE_SCALE ? score : score * scale;
    constexpr float NEAR_ZERO = 0.125f, CUBIC = -LN_2 * LN_2 / 12;  // for an exponent of 2x / ln 2
    const float exponent = score * rate, series = score * fmaf(exponent * exponent, CUBIC * scale, scale);
    const float quotient = fmaf(-2 * cap, __fdividef(1, 1 + power_of_two(exponent)), cap);
    return fabsf(exponent) < NEAR_ZERO ? series : quotient;
  }
};

struct Mask {
  Range visible[HALVES];

  INLINE Mask(const WorkTile& work, u32 row) {
    UNROLL for (int h = 0; h < HALVES; h++) visible[h] = work.visible[(row + h * PATCH_HALF) % BLOCK_M];
  }

  // A bit for each of this thread's scores in a row that lies before the column.
  static INLINE u64 before(int column) {
    const int clipped = min(max(column, 0), BLOCK_N);
    return (u64{1} << clipped / PATCH_COLUMNS * 2 + min(max(clipped % PATCH_COLUMNS - patch_column(), 0), 2)) - 1;
  }

  INLINE void apply(float (&scores)[SCORES], int key) const {
    bool masked = false;
    UNROLL for (int h = 0; h < HALVES; h++) masked |= visible[h].first > key || visible[h].end < key + BLOCK_N;
    if (!__any_sync(ALL_LANES, masked)) return;
    UNROLL for (int h = 0; h < HALVES; h++) {
      const u64 unmasked = before(visible[h].end - key) & ~before(visible[h].first - key);
      UNROLL for (int i = 0; i < SCORES / 2; i++)
        if (!(static_cast<u32>(unmasked >> i / 32 * 32) & 1u << i % 32)) scores[value_index(h, i)] = Max::identity();
    }
  }
};

// A row's unnormalised probabilities so far are 2^(exponent - row_max), and add up to `sum`.
struct RowStats {
  float row_max = LOWEST_MAX, sum = 0;

  // Returns the correction for all that has been accumulated so far.
  INLINE float update_max(float exponent) {
    const float new_max = fmaxf(row_max, exponent), correction = power_of_two(row_max - new_max);
    row_max = new_max, sum *= correction;
    return correction;
  }
};

// Each of a row's four lanes keeps the sum of its own columns.
struct Softmax {
  RowStats rows[HALVES];
  float correction[HALVES];

  INLINE void exponentiate(float (&scores)[SCORES], const Scaling& scaling, const Mask& mask, int key) {
    UNROLL for (int h = 0; h < HALVES; h++) UNROLL for (int i = 0; i < SCORES / 2; i++)
      scores[value_index(h, i)] = scaling(scores[value_index(h, i)]);
    mask.apply(scores, key);
    UNROLL for (int h = 0; h < HALVES; h++) {
      constexpr int CHAINS = 4;  // of maxima, which do not wait for one another
      float maxima[CHAINS];
      UNROLL for (int i = 0; i < SCORES / 2; i++) {
        const float score = scores[value_index(h, i)];
        maxima[i % CHAINS] = i < CHAINS ? score : fmaxf(maxima[i % CHAINS], score);
      }
      float tile_max = fmaxf(fmaxf(maxima[0], maxima[2]), fmaxf(maxima[1], maxima[3]));
      UNROLL for (int offset = 1; offset < ROW_LANES; offset *= 2)
        tile_max = fmaxf(tile_max, __shfl_xor_sync(ALL_LANES, tile_max, offset));
      const float factor = scaling.factor_at(fmaxf(rows[h].row_max, tile_max * scaling.factor));
      correction[h] = rows[h].update_max(tile_max * factor);
      UNROLL for (int i = 0; i < SCORES / 2; i++) {
        float& score = scores[value_index(h, i)];
        rows[h].sum += score = power_of_two(fmaf(score, factor, -rows[h].row_max));
      }
    }
    // ptxas serialises the wgmmas unless every accumulator is written here.
    if (HALVES == 1) UNROLL for (int i = 0; i < SCORES / 2; i++) scores[value_index(1, i)] = scores[value_index(0, i)];
  }

  template <int VALUES> INLINE void rescale(float (&acc)[VALUES]) const {
    if (__all_sync(ALL_LANES, correction[0] == 1 && correction[HALVES - 1] == 1)) return;  // no maximum has grown
    UNROLL for (int i = 0; i < VALUES; i++) acc[i] *= correction[i / 2 % HALVES];
  }

  INLINE RowStats whole_row(int half) const {
    RowStats stats = rows[half];
    UNROLL for (int bit = 1; bit < ROW_LANES; bit *= 2) stats.sum += __shfl_xor_sync(ALL_LANES, stats.sum, bit);
    return stats;
  }
};

// Returns the factor that normalises a row's accumulators, and writes its log-sum-exp if this thread `reports` it.
template <class A>
INLINE float finalise_row(const A& a, const QueryTile& q_tile, int row, Range visible, RowStats stats, bool reports) {
  const Query query = q_tile.query(row);
  stats.row_max = Scaling(a).true_max(stats.row_max);
  float correction = 1;
  if constexpr (PRESENT<decltype(a.sinks)>) {  // whose product must be rounded, as a maximum is
    const float sink = __fmul_rn(widen(a.sinks.data[query.head * a.sinks.column_stride]), LOG2_E);
    correction = stats.update_max(sink);
    stats.sum += power_of_two(sink - stats.row_max);
  }
  if constexpr (PRESENT<decltype(a.lse)>)
    if (reports && row < q_tile.rows)
      a.lse[(i64{q_tile.sequence} * a.heads + query.head) * a.batch.tokens + query.token] =
          (stats.row_max + __log2f(stats.sum)) * LN_2;
  if (stats.sum != 0) return __fdividef(correction, stats.sum);
  return visible.first < visible.end ? not_a_number() : 0;  // it has keys only if all its scores overflowed downwards
}

// With a wide head, a warpgroup accumulates a piece of each half of the values. This gives the first group's columns.
constexpr int PIECE_COLUMNS = WIDE ? ACC_COLUMNS / 2 : 0;
constexpr int result_column(int accumulated) { return accumulated + (accumulated >= PIECE_COLUMNS) * PIECE_COLUMNS; }

// Whether column `at` of a run of those, moved to the group's first column, is one of V's. That is mostly a constant.
INLINE bool is_result(int first_column, int run, int run_columns, int at) {
  return PIECE_COLUMNS + run + run_columns <= VALUE_DIM || first_column + run + at < VALUE_DIM;
}

INLINE Element* result_row(const Arguments& a, const QueryTile& q_tile, int row) {
  const Query query = q_tile.query(row);
  return a.out + (i64{q_tile.first_token + query.token} * a.heads + query.head) * VALUE_DIM;
}

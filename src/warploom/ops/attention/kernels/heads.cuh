// What happens to a token's heads before attention: a norm and RoPE in fp32, on the way to their place. A warp moves a
// few heads at a time, and each lane holds pairs of columns that turn together.
#pragma once
#include "include/norm.cuh"
#include "include/view.cuh"
#include "ops/attention/kernels/tensors.cuh"

constexpr int HEAD_PAIRS = (DIM / 2 + LANES - 1) / LANES;  // a lane's

INLINE int pair_index(int i) { return i * LANES + lane_index(); }
INLINE bool has_pair(int i) { return DIM / 2 % LANES == 0 || pair_index(i) < DIM / 2; }

struct Unchanged {};

// The angles of one position. Columns that do not turn are paired with their neighbours.
template <class Rope> struct Angles {
  const Rope& rope;
  float cos[HEAD_PAIRS], sin[HEAD_PAIRS];

  INLINE Angles(const Rope& rope, int position) : rope(rope) {
    if constexpr (Rope::TURNS) UNROLL for (int i = 0; i < HEAD_PAIRS; i++) {
      const auto look_up = [&](const auto& table) {
        const bool known = turns(i) && position >= 0 && position < rope.positions;
        return known ? widen(*element(table, row_start(table, position), pair_index(i))) : not_a_number();
      };
      cos[i] = look_up(rope.cos), sin[i] = look_up(rope.sin);
    }
  }
  INLINE bool turns(int i) const { return Rope::TURNS && pair_index(i) < rope.pairs; }
  INLINE int column(int i, int side) const {
    return !Rope::INTERLEAVED && turns(i) ? pair_index(i) + side * rope.pairs : 2 * pair_index(i) + side;
  }
};

template <class Norm, class Rope>
INLINE void normalise_head(float (&x)[HEAD_PAIRS][2], const Norm& norm, const Angles<Rope>& angles) {
  const auto average = [&](auto term) {
    float sum = 0;
    UNROLL for (int i = 0; i < HEAD_PAIRS; i++) sum += has_pair(i) ? term(x[i][0]) + term(x[i][1]) : 0;
    return warp_sum(sum) * (1.0f / DIM);
  };
  const float mean = Norm::CENTRE ? average([](float value) { return value; }) : 0;
  const float factor = rsqrtf(average([&](float value) { return (value - mean) * (value - mean); }) + norm.eps);
  UNROLL for (int i = 0; i < HEAD_PAIRS; i++) UNROLL for (int side = 0; side < 2; side++) {
    const int column = has_pair(i) ? angles.column(i, side) : 0;
    const auto read = [&](const auto& view, bool) { return widen(*element(view, view.data, column)); };
    const auto affine = load_affine(norm, read);
    x[i][side] = (x[i][side] - mean) * factor * ((Norm::HAS_WEIGHT ? affine.weight : 1) + norm.offset) + affine.bias;
  }
}

// Reading is apart from writing so that the reads of several sets can be in flight together.
template <int COUNT> struct HeadSet {
  Element values[COUNT][HEAD_PAIRS][2];
  int count;  // at least one

  template <class Heads, class Rope>
  INLINE HeadSet(const Heads& from, const Element* first, int count, const Angles<Rope>& angles) : count(count) {
    UNROLL for (int h = 0; h < COUNT; h++) UNROLL for (int i = 0; i < HEAD_PAIRS; i++)
      UNROLL for (int side = 0; side < 2; side++)
        values[h][i][side] =
            column_of(from, first + min(h, count - 1) * from.head_stride, has_pair(i) ? angles.column(i, side) : 0);
  }

  template <bool TURN, class Heads, class Norm, class Rope>
  INLINE void write(const Heads& to, Element* first, const Norm& norm, const Angles<Rope>& angles) const {
    UNROLL for (int h = 0; h < COUNT; h++) {
      if (h >= count) break;
      float x[HEAD_PAIRS][2];
      UNROLL for (int i = 0; i < HEAD_PAIRS; i++) x[i][0] = widen(values[h][i][0]), x[i][1] = widen(values[h][i][1]);
      constexpr bool NORMALISE = requires { norm.eps; };
      if constexpr (NORMALISE) normalise_head(x, norm, angles);
      UNROLL for (int i = 0; i < HEAD_PAIRS; i++) UNROLL for (int side = 0; side < 2; side++) {
        Element result = NORMALISE ? narrow<Element>(x[i][side]) : values[h][i][side];
        if (TURN && angles.turns(i))
          result = narrow<Element>(x[i][side] * angles.cos[i] + (side ? x[i][0] : -x[i][1]) * angles.sin[i]);
        if (has_pair(i)) column_of(to, first + h * to.head_stride, angles.column(i, side)) = result;
      }
    }
  }
};

template <int COUNT, class New, class Rope>
INLINE void prepare_queries(const New& fresh, const Element* from, int token, int head, int count,
                            const Angles<Rope>& angles) {
  HeadSet<COUNT>(fresh.q, from + head * fresh.q.head_stride, count, angles)
      .template write<true>(fresh.q_out, head_start(fresh.q_out, {0, token}, head), fresh.q_norm, angles);
}

template <int COUNT, class A, class Rope>
INLINE void append_keys(const A& a, int token, int head, int count, Spot spot, const Angles<Rope>& angles) {
  const HeadSet<COUNT> k(a.fresh.k, head_start(a.fresh.k, {0, token}, head), count, angles);
  const HeadSet<COUNT> v(a.fresh.v, head_start(a.fresh.v, {0, token}, head), count, angles);
  if (spot.outer < 0) return;
  k.template write<true>(a.k, head_start(a.k, spot, head), a.fresh.k_norm, angles);
  v.template write<false>(a.v, head_start(a.v, spot, head), Unchanged{}, angles);
}

// QK norm and RoPE in fp32, on the way to attention or the KV cache. A warp moves a few heads at a time, and each lane
// holds pairs of columns that rotate together.
#pragma once
#include "include/internal.cuh"
#include "include/norm.cuh"
#include "include/view.cuh"
#include "ops/attention/kernels/indexing.cuh"

template <int DIM> constexpr int PAIRS = (DIM / 2 + LANES - 1) / LANES;  // a lane's
constexpr int HEAD_PAIRS = PAIRS<HEAD_DIM>;

INLINE int pair_index(int i) { return i * LANES + lane_index(); }
template <int DIM> INLINE bool has_pair(int i) { return DIM / 2 % LANES == 0 || pair_index(i) < DIM / 2; }

enum HeadKind { QUERY, KEY, VALUE };

struct NoNorm;
template <class Norm> constexpr bool NORMALISES = PRESENT<Norm> && !SAME<Norm, NoNorm>;

// The angles of one position. Columns that do not rotate are paired with their neighbours.
template <class Rope> struct Angles {
  static constexpr bool SCALES = PRESENT<decltype(Rope::scales)>;
  const Rope& rope;
  float cos[HEAD_PAIRS], sin[HEAD_PAIRS], query_scale;

  INLINE Angles(const Rope& rope, int position) : rope(rope) {
    if constexpr (Rope::ROTATES) UNROLL for (int i = 0; i < HEAD_PAIRS; i++) {
      const auto look_up = [&](const auto& table) {
        const bool known = rotates(i) && position >= 0 && position < rope.positions;
        return known ? widen(*element(table, row_start(table, position), pair_index(i))) : not_a_number();
      };
      cos[i] = look_up(rope.cos), sin[i] = look_up(rope.sin);
    }
    if constexpr (SCALES)
      query_scale = *element(rope.scales, rope.scales.data, min(max(position, 0), rope.positions - 1));
  }
  INLINE bool rotates(int i) const { return Rope::ROTATES && pair_index(i) < rope.pairs; }
  // Any pairing suits values, but the keys' might reach past a narrower head.
  template <int DIM> INLINE int column(int i, int side) const {
    const bool apart = DIM == HEAD_DIM && !Rope::INTERLEAVED && rotates(i);
    return apart ? pair_index(i) + side * rope.pairs : 2 * pair_index(i) + side;
  }
};

template <int DIM, class Norm, class Rope>
INLINE void normalise_head(float (&x)[PAIRS<DIM>][2], const Norm& norm, const Angles<Rope>& angles) {
  const auto average = [&](auto term) {
    float sum = 0;
    UNROLL for (int i = 0; i < PAIRS<DIM>; i++) sum += has_pair<DIM>(i) ? term(x[i][0]) + term(x[i][1]) : 0;
    return warp_sum(sum) * (1.0f / DIM);
  };
  const float mean = Norm::CENTRE ? average([](float value) { return value; }) : 0;
  const float factor = rsqrtf(average([&](float value) { return (value - mean) * (value - mean); }) + norm.eps);
  UNROLL for (int i = 0; i < PAIRS<DIM>; i++) UNROLL for (int side = 0; side < 2; side++) {
    const int column = has_pair<DIM>(i) ? angles.template column<DIM>(i, side) : 0;
    const auto read = [&](const auto& view, bool) { return widen(*element(view, view.data, column)); };
    const auto affine = load_affine(norm, read);
    x[i][side] = (x[i][side] - mean) * factor * ((Norm::HAS_WEIGHT ? affine.weight : 1) + norm.offset) + affine.bias;
  }
}

// Reading is apart from writing so that the reads of several sets can be in flight together.
template <int COUNT, int DIM> struct HeadSet {
  Element values[COUNT][PAIRS<DIM>][2];
  int count;  // at least one

  // `load(head, column)` gives each element.
  template <class Rope, class Load> INLINE HeadSet(int count, const Angles<Rope>& angles, Load load) : count(count) {
    UNROLL for (int h = 0; h < COUNT; h++) UNROLL for (int i = 0; i < PAIRS<DIM>; i++)
      UNROLL for (int side = 0; side < 2; side++)
        values[h][i][side] = load(min(h, count - 1), has_pair<DIM>(i) ? angles.template column<DIM>(i, side) : 0);
  }

  // `store(head, column, value)` takes each result.
  template <HeadKind KIND, class Norm, class Rope, class Store>
  INLINE void write(const Norm& norm, const Angles<Rope>& angles, Store store) const {
    constexpr bool SCALED = KIND == QUERY && Angles<Rope>::SCALES;
    UNROLL for (int h = 0; h < COUNT; h++) {
      if (h >= count) break;
      float x[PAIRS<DIM>][2];
      UNROLL for (int i = 0; i < PAIRS<DIM>; i++) x[i][0] = widen(values[h][i][0]), x[i][1] = widen(values[h][i][1]);
      if constexpr (NORMALISES<Norm>) normalise_head<DIM>(x, norm, angles);
      if constexpr (SCALED) UNROLL for (auto& pair : x) pair[0] *= angles.query_scale, pair[1] *= angles.query_scale;
      UNROLL for (int i = 0; i < PAIRS<DIM>; i++) UNROLL for (int side = 0; side < 2; side++) {
        Element result = NORMALISES<Norm> || SCALED ? narrow<Element>(x[i][side]) : values[h][i][side];
        if (KIND != VALUE && angles.rotates(i))
          result = narrow<Element>(x[i][side] * angles.cos[i] + (side ? x[i][0] : -x[i][1]) * angles.sin[i]);
        if (has_pair<DIM>(i)) store(h, angles.template column<DIM>(i, side), result);
      }
    }
  }
};

template <class Heads> INLINE auto load_from(const Heads& from, const Element* first) {
  return [&from, first](int head, int column) { return column_of(from, first + head * from.head_stride, column); };
}

// A store to the heads from `first` on, which does nothing if they lie nowhere.
template <class Heads> INLINE auto store_to(const Heads& to, Location loc, int first) {
  return [&to, start = head_start(to, loc, first), valid = loc.outer >= 0](int head, int column, Element value) {
    if (valid) column_of(to, start + head * to.head_stride, column) = value;
  };
}

// `observe(is_value, column, value)` sees each element too.
template <int COUNT, class A, class Rope>
INLINE void append_keys(const A& a, int token, int head, int count, Location loc, const Angles<Rope>& angles,
                        auto observe) {
  const HeadSet<COUNT, HEAD_DIM> k(count, angles, load_from(a.qkv.k, head_start(a.qkv.k, {0, token}, head)));
  const HeadSet<COUNT, VALUE_DIM> v(count, angles, load_from(a.qkv.v, head_start(a.qkv.v, {0, token}, head)));
  const auto into = [&](const auto& pages, bool is_value) {
    return [=, store = store_to(pages, loc, head)](int h, int column, Element value) {
      observe(is_value, column, value), store(h, column, value);
    };
  };
  k.template write<KEY>(a.qkv.k_norm, angles, into(a.k, false));
  v.template write<VALUE>(a.qkv.v_norm, angles, into(a.v, true));
}

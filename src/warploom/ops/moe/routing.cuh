// A warp chooses a token's experts. Lane l has experts l, l + LANES and so on. See routing.py.
#pragma once
#include "include/groups.cuh"
#include "include/view.cuh"

// A key below UNUSED is the place that its expert has won. Every number's key is above.
constexpr u32 UNUSED = 1 << 16, SIGN = 1u << 31;

// In the order of the numbers, with both zeros alike. fmaxf drops a NaN, which so ranks as minus infinity.
INLINE u32 key_of(float number) {
  const u32 bits = number == 0 ? 0 : __float_as_uint(fmaxf(number, Max::identity()));
  return bits & SIGN ? ~bits : bits | SIGN;
}
INLINE float number_of(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

// Turns the warp's `count` highest keys into their places, with ties to the lowest index. Returns their numbers' sum.
template <int N> INLINE float rank(u32 (&keys)[N], int count) {
  float sum = 0;
  ROLLED for (int place = 0; place < count; place++) {
    u32 best = 0, index = 0;
    UNROLL for (int i = 0; i < N; i++)
      if (keys[i] > best) best = keys[i], index = i * LANES + lane_index();
    const u32 top = __reduce_max_sync(ALL_LANES, best);
    const u32 winner = __reduce_min_sync(ALL_LANES, best == top ? index : ~0u);
    UNROLL for (int i = 0; i < N; i++) keys[i] = i * LANES + lane_index() == winner ? place : keys[i];
    sum += number_of(top);
  }
  return sum;
}

template <class View> struct StoredLogits {
  const View& view;

  INLINE void compute() const {}
  INLINE float operator()(int token, int expert) const { return widen(*element(view, row_start(view, token), expert)); }
};

struct Router {
  static constexpr int N = Routing::EXPERTS_A_LANE;
  const Routing& routing;
  float biases[N] = {};

  INLINE int expert(int i) const { return i * LANES + lane_index(); }
  INLINE int clamped(int i) const { return min(expert(i), routing.experts - 1); }

  INLINE explicit Router(const Routing& r) : routing(r) { read_biases(r.bias); }
  INLINE void read_biases(Absent) {}
  INLINE void read_biases(const auto& bias) {
    UNROLL for (int i = 0; i < N; i++) biases[i] = widen(*element(bias, bias.data, clamped(i)));
  }

  // Lane g scores group g.
  INLINE void keep_top_groups(u32 (&keys)[N]) const {
    int groups[N];
    UNROLL for (int i = 0; i < N; i++) groups[i] = expert(i) / (routing.experts / Routing::GROUPS);
    u32 of_group[1] = {UNUSED};
    UNROLL for (int group = 0; group < Routing::GROUPS; group++) {
      u32 members[N];
      UNROLL for (int i = 0; i < N; i++) members[i] = groups[i] == group ? keys[i] : UNUSED;
      const u32 key = key_of(rank(members, routing.group_top));
      if (lane_index() == group) of_group[0] = key;
    }
    rank(of_group, routing.top_groups);
    const u32 kept = __ballot_sync(ALL_LANES, of_group[0] < UNUSED);
    UNROLL for (int i = 0; i < N; i++) keys[i] = kept >> groups[i] % LANES & 1 ? keys[i] : UNUSED;
  }

  // Whichever lane has a chosen expert calls use(place, id, weight). Ids count from the first expert that is held here,
  // and the others' are SKIPPED.
  INLINE void choose(const auto& logit_of, int token, auto use) const {
    float logits[N], scores[N], top = Max::identity(), all = 0, chosen = 0;
    UNROLL for (int i = 0; i < N; i++) logits[i] = logit_of(token, clamped(i));
    UNROLL for (int i = 0; i < N; i++) top = maximum(top, logits[i]);
    top = ThisWarp().max(top);
    UNROLL for (int i = 0; i < N; i++) {
      scores[i] = Routing::SIGMOID ? __fdividef(1, 1 + expf(-logits[i])) : expf(logits[i] - top);
      if (expert(i) < routing.experts) all += scores[i];
    }
    if constexpr (!Routing::SIGMOID && !(Routing::BY_LOGIT && Routing::RENORMALIZE)) {
      const float share = __fdividef(1, ThisWarp().sum(all));
      UNROLL for (float& score : scores) score *= share;
    }

    u32 keys[N];
    UNROLL for (int i = 0; i < N; i++)
      keys[i] = expert(i) < routing.experts ? key_of(Routing::BY_LOGIT ? logits[i] : scores[i] + biases[i]) : UNUSED;
    if constexpr (Routing::GROUPS > 1) keep_top_groups(keys);
    rank(keys, routing.top_k);

    UNROLL for (int i = 0; i < N; i++) chosen += keys[i] < UNUSED ? scores[i] : 0;
    float factor = isnan(top) ? top : routing.scale;
    if constexpr (Routing::RENORMALIZE) factor *= __fdividef(1, ThisWarp().sum(chosen) + routing.least_total);
    UNROLL for (int i = 0; i < N; i++) {
      const int id = expert(i) - routing.first_held;
      if (keys[i] < UNUSED) use(keys[i], id >= 0 && id < routing.held ? id : SKIPPED, scores[i] * factor);
    }
  }
};

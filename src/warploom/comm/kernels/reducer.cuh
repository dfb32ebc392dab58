// The reduction itself: in fp32, rounded once, under the caller's overflow policy.
#pragma once
#include "comm/kernels/block_comm.cuh"

constexpr int ELEMENTS = VECTOR_BYTES / sizeof(Element);
// The largest finite value, and the least fp32 value that rounds to infinity.
constexpr float LARGEST = SAME<Element, f16> ? 0x1.ffcp15f : SAME<Element, bf16> ? 0x1.fep127f : 0x1.fffffep127f;
constexpr float INFINITE = __builtin_bit_cast(float, 0x7f800000);
constexpr float TOO_LARGE = SAME<Element, f16> ? 0x1.ffep15f : SAME<Element, bf16> ? 0x1.ffp127f : INFINITE;

INLINE bool is_finite(float value) { return fabsf(value) < INFINITE; }

struct Floats {
  float of[ELEMENTS];

  static INLINE Floats from(Vector v) {
    const auto pack = bit_cast<Pack<Element, ELEMENTS>>(v);
    Floats wide;
    UNROLL for (int i = 0; i < ELEMENTS; i++) wide.of[i] = pack[i];
    return wide;
  }
  INLINE Floats times(float factor) const {
    Floats product;
    UNROLL for (int i = 0; i < ELEMENTS; i++) product.of[i] = of[i] * factor;
    return product;
  }
  INLINE bool all_finite() const {
    bool all = true;
    UNROLL for (const float value : of) all &= is_finite(value);
    return all;
  }
  INLINE Vector rounded() const {
    Pack<Element, ELEMENTS> pack;
    UNROLL for (int i = 0; i < VECTOR_BYTES / sizeof(u32); i++) {
      if constexpr (SAME<Element, float>) pack.words[i] = __float_as_uint(of[i]);
      else pack.words[i] = narrow_pair<Element>(of[2 * i % ELEMENTS], of[(2 * i + 1) % ELEMENTS]);
    }
    return bit_cast<Vector>(pack);
  }
};

constexpr int FP32_VECTORS = sizeof(Floats) / sizeof(Vector);

// The amax (largest finite magnitude) of the block's span of the tensor and of any residual. By the whole block, once.
INLINE float finite_amax(const Arguments& a, const Span& span) {
  const Span residual = span.of(a.residual);
  const auto load = [&](auto i) { return Vectors<2>{span.load(i), a.residual.data ? residual.load(i) : Vector{}}; };
  float amax = 0;
  ThreadGroup::block().each<IN_FLIGHT / 4>(span.extent() & residual.extent(), load, [&](int, const Vectors<2>& pair) {
    UNROLL for (const Vector v : pair.of) UNROLL for (const float value : Floats::from(v).of)
      amax = is_finite(value) ? fmaxf(amax, fabsf(value)) : amax;
  });
  __shared__ u32 by_warp[WARPS];  // magnitudes are in the order of their bits
  u32 most = __reduce_max_sync(ALL_LANES, __float_as_uint(amax));
  if (lane_index() == 0) by_warp[threadIdx.x / LANES] = most;
  __syncthreads();
  UNROLL for (const u32 other : by_warp) most = max(most, other);
  return __uint_as_float(most);
}

// Only a result that is itself too large may overflow, so what leads up to it is scaled down by a power of two.
class Reducer {
  static constexpr float HEADROOM = 1.0f / MAX_RANKS;  // at which no partial sum can overflow
  BlockComm& comm;
  const bool forwarded;

  // It costs 16-bit terms no bits, and fp16 has no need of it. In fp32 it would cost a sum its subnormals.
  INLINE float headroom() const { return comm.a.op == AVG || (SAME<Element, bf16> && comm.a.op == SUM) ? HEADROOM : 1; }

  INLINE Floats sum(const Vectors<WORLD>& terms, float by) const {
    Floats total = Floats::from(terms.of[0]).times(by);
    add(total, terms.of + 1, WORLD - 1, by);
    return total;
  }

  INLINE void add(Floats& total, const Vector* more, int count, float by) const {
    const auto fold = [&](auto combine) {
      UNROLL for (int n = 0; n < count; n++) {
        const Floats term = Floats::from(more[n]);
        UNROLL for (int i = 0; i < ELEMENTS; i++) total.of[i] = combine(total.of[i], term.of[i]);
      }
    };
    if (comm.a.op == MAX) fold([by](float a, float b) { return maximum(a, b * by); });
    else if (comm.a.op == MIN) fold([by](float a, float b) { return minimum(a, b * by); });
    else fold([by](float a, float b) { return fmaf(b, by, a); });
  }

 public:
  // The tensor holds values times this, until they are `rescaled`. A residual or a norm can bring a reduction that is
  // too large for the dtype back into range, so it must reach them finite.
  float scale;

  // `forwarded`: partial sums pass from rank to rank, so none has all the terms to add up a second time.
  INLINE explicit Reducer(BlockComm& comm, bool forwarded = false)
      : comm(comm), forwarded(forwarded), scale(fused() && !uses_amax() ? HEADROOM / 2 : 1) {}

  INLINE bool fused() const { return comm.a.residual.data || comm.a.normed.data; }

  // Whether the scale comes from each rank's amax. That takes time to find, but fp16 has no range to spare.
  INLINE bool uses_amax() const {
    if (comm.a.overflow == SCALE) return true;
    return fused() ? SAME<Element, f16> : SAME<Element, float> && forwarded && comm.a.op == SUM;
  }

  // For the handshake, by the whole block. A scale that the caller gets is one for all the blocks, so there the amax is
  // from the kernel before this one.
  INLINE float local_amax(const Span& span) const {
    if (comm.a.overflow != SCALE) return uses_amax() ? finite_amax(comm.a, span) : 0;
    float amax = 0;
    if (is_flag_thread())
      ROLLED for (int b = 0; b < gridDim.x; b++) amax = fmaxf(amax, __ldcg(comm.own.control().block_amax + b));
    return amax;
  }

  // The largest power of two, up to 1, at which no sum of the ranks' values can overflow.
  INLINE void agree_on_scale() {
    if (!uses_amax()) return;
    constexpr float SHRINK = HEADROOM / 2, ROOM = LARGEST * SHRINK * (1 - 0x1p-6f);  // less what roundings can add
    float total = 0, most = 0;
    UNROLL for (const auto& peer : messages) total += peer.amax * SHRINK, most = fmaxf(most, peer.amax * SHRINK);
    const float bound = (comm.a.op == SUM ? total : most) + (comm.a.residual.data ? most : 0);
    while (bound * scale > ROOM) scale /= 2;
  }

  INLINE float final_scale() const { return comm.a.overflow == SCALE ? scale : 1; }
  INLINE bool needs_rescale() const { return scale != final_scale(); }
  INLINE Vector rescaled(Vector v) const { return Floats::from(v).times(__fdividef(final_scale(), scale)).rounded(); }

  INLINE Floats start(Vector v) const { return Floats::from(v).times(scale * headroom()); }
  INLINE void add(Floats& total, Vector term) const { add(total, &term, 1, scale * headroom()); }

  // Of a result: records an overflow, and applies the policy.
  INLINE Vector round(Floats result) const {
    float amax = 0;
    UNROLL for (const float value : result.of) amax = fmaxf(amax, fabsf(value));
    if (const float most = LARGEST * scale; amax >= TOO_LARGE * scale || (SAME<Element, float> && amax > most)) {
      comm.overflowed = true;
      if (comm.a.overflow == SATURATE) UNROLL for (float& x : result.of) x = minimum(maximum(x, -most), most);
    }
    return result.rounded();
  }
  // Of a sum, which is the result unless a residual follows.
  INLINE Vector round_sum(const Floats& sum) const { return comm.a.residual.data ? sum.rounded() : round(sum); }

  INLINE Vector finish(Floats total) const {
    if (comm.a.op == MAX || comm.a.op == MIN) return total.rounded();
    if (comm.a.op == AVG) UNROLL for (float& value : total.of) value /= WORLD * HEADROOM;
    else if (SAME<Element, bf16>) total = total.times(1 / HEADROOM);
    return round_sum(total);
  }

  // In the order of the ranks, whichever rank does it.
  INLINE Vector reduce(const Vectors<WORLD>& terms) const {
    Floats total = sum(terms, scale * headroom());
    if (SAME<Element, float> && comm.a.op == SUM && !total.all_finite()) {
      const Floats again = sum(terms, scale * HEADROOM).times(1 / HEADROOM);
      UNROLL for (int i = 0; i < ELEMENTS; i++) total.of[i] = is_finite(total.of[i]) ? total.of[i] : again.of[i];
    }
    return finish(total);
  }
};

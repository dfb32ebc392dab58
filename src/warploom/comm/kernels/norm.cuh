// The all-reduce's fused epilogue: a residual, and then a norm of the rows in a block's span.
#pragma once
#include "comm/kernels/reducer.cuh"
#include "include/groups.cuh"

constexpr int ROW_BATCH = 512 / THREADS;  // the more threads, the fewer registers each has

INLINE Vector with_residual(const Reducer& reducer, Vector reduced, Vector residual) {
  Floats sum = Floats::from(reduced);
  const Floats term = Floats::from(residual);
  UNROLL for (int i = 0; i < ELEMENTS; i++) sum.of[i] = fmaf(term.of[i], reducer.scale, sum.of[i]);
  return reducer.round(sum);
}

// Gives `use` the index of each vector of the span, and the vector with any residual added.
template <class Use>
INLINE void add_residual(const Arguments& a, const Reducer& reducer, ThreadGroup group, Span span, Use use) {
  const Span residual = span.of(a.residual);
  const auto load = [&](auto i) { return Vectors<2>{span.load(i), a.residual.data ? residual.load(i) : Vector{}}; };
  group.each<ROW_BATCH>(span.extent() & residual.extent(), load, [&](auto i, Vectors<2> pair) {
    use(i, a.residual.data ? with_residual(reducer, pair.of[0], pair.of[1]) : pair.of[0]);
  });
}

// A row whose squares come near to overflowing fp32 is taken again, times SHRINK. In fp16 none does.
constexpr float SHRINK = 0x1p-80f, MIN_NORMAL = 0x1p-126f;
INLINE bool too_large(float squares) { return !SAME<Element, f16> && !(squares < 0x1p120f); }

// Beside a shrunk row, eps would underflow, but must still keep one of equal values from dividing by zero.
INLINE float inverse_deviation(const Arguments& a, const Reducer& reducer, float squares, bool shrunk) {
  return rsqrtf(__fdividef(squares, a.width) + (shrunk ? MIN_NORMAL : a.eps * reducer.scale * reducer.scale));
}

// A norm's weight or bias. It may be missing, or be in fp32.
class Parameter {
  const bool fp32;
  const Span span;

 public:
  INLINE Parameter(const Tensor& tensor, bool fp32, i64 width)
      : fp32(fp32), span{tensor, 0, width * static_cast<i64>(fp32 ? sizeof(float) : sizeof(Element))} {}
  INLINE Extent extent() const { return {0, span.extent().aligned / (fp32 ? FP32_VECTORS : 1)}; }

  template <class Index> INLINE Vectors<FP32_VECTORS> load(Index i) const {
    Vectors<FP32_VECTORS> loaded = {};
    UNROLL for (int n = 0; n < FP32_VECTORS; n++)
      if (span.tensor.data && (fp32 || n == 0)) loaded.of[n] = span.load(Index{fp32 ? FP32_VECTORS * i + n : i});
    return loaded;
  }
  INLINE Floats values(const Vectors<FP32_VECTORS>& loaded) const {
    return fp32 ? bit_cast<Floats>(loaded) : Floats::from(loaded.of[0]);
  }
};

// A warp where the block has rows for many, and otherwise the whole block.
struct RowGroup : ThreadGroup {
  ThisBlock& block;
  INLINE RowGroup(ThreadGroup group, ThisBlock& block) : ThreadGroup(group), block(block) {}
  INLINE float sum(float value) const { return threads == LANES ? ThisWarp().sum(value) : block.sum(value); }
};

INLINE void normalise_row(const Arguments& a, const Reducer& reducer, const RowGroup& group, Span row) {
  float sum = 0, squares = 0, mean = 0, shrink = 1;
  const auto accumulate = [&](int, Vector v) {
    UNROLL for (const float value : Floats::from(v).times(shrink).of) sum += value, squares += value * value;
  };
  const auto reread = [&](auto use) { group.each<ROW_BATCH>(row.extent(), [&](auto i) { return row.load(i); }, use); };
  add_residual(a, reducer, group, row, [&](auto i, Vector v) {
    if (a.residual.data) row.store(i, v);
    accumulate(i, v);
  });
  ROLLED while (true) {
    if (a.centre) {
      mean = __fdividef(group.sum(sum), a.width), squares = 0;
      reread([&](int index, Vector v) {
        const Floats x = Floats::from(v).times(shrink);
        UNROLL for (int i = 0; i < ELEMENTS; i++)
          if (index * ELEMENTS + i < a.width) squares += (x.of[i] - mean) * (x.of[i] - mean);
      });
    }
    squares = group.sum(squares);
    if (!too_large(squares) || shrink < 1) break;
    shrink = SHRINK, sum = squares = 0;
    reread(accumulate);
  }
  const float inverse = inverse_deviation(a, reducer, squares, shrink < 1);
  const float offset = a.offset + !a.weight.data;
  const Parameter weight(a.weight, a.fp32_weight, a.width), bias(a.bias, a.fp32_bias, a.width);
  const Span out = row.of(a.normed);
  struct Loaded { Vector x; Vectors<FP32_VECTORS> weight, bias; };
  const auto load = [&](auto i) { return Loaded{row.load(i), weight.load(i), bias.load(i)}; };
  const Extent extent = row.extent() & out.extent() & weight.extent() & bias.extent();
  group.each<ROW_BATCH>(extent, load, [&](auto index, const Loaded& in) {
    const Floats gain = weight.values(in.weight), shift = bias.values(in.bias);
    Floats y = Floats::from(in.x).times(shrink);
    UNROLL for (int i = 0; i < ELEMENTS; i++)
      y.of[i] = (y.of[i] - mean) * inverse * (gain.of[i] + offset) + shift.of[i];
    out.store(index, y.rounded());
  });
  if (reducer.needs_rescale()) reread([&](auto i, Vector v) { row.store(i, reducer.rescaled(v)); });
}

// Any norm, width and layout, in two or three passes over each row.
INLINE void normalise_any_rows(const Arguments& a, const Reducer& reducer, Span span) {
  constexpr int MIN_WARP_ROWS = WARPS / 2;
  __shared__ BlockScratch scratch;
  ThisBlock block(scratch);
  const i64 bytes = a.width * i64{sizeof(Element)};
  const bool by_warp = span.bytes() >= MIN_WARP_ROWS * bytes;
  const RowGroup group{by_warp ? ThreadGroup{lane_index(), LANES} : ThreadGroup::block(), block};
  const i64 step = by_warp ? WARPS * bytes : bytes;
  ROLLED for (i64 start = span.start + (by_warp ? warp_index() * bytes : 0); start < span.end; start += step)
    normalise_row(a, reducer, group, {span.tensor, start, start + bytes});
}

// An RMSNorm whose rows each fit in the registers of a few warps, and so take a single trip to memory.
class RowsInRegisters {
  static constexpr int PER_THREAD = 2 * ROW_BATCH;  // vectors in a thread
  const Arguments& a;
  const Span span;
  const int vectors, warps;  // of a row

  INLINE int min_warps() const { return 1 << (LANES - __clz(max(vectors - 1, 0) / (PER_THREAD * LANES))); }

 public:
  // A lone row is spread over the block, since a thread's vectors take their time one after another.
  INLINE RowsInRegisters(const Arguments& a, Span span)
      : a(a), span(span), vectors(a.width / ELEMENTS),
        warps(span.vectors() == vectors ? max(WARPS, min_warps()) : min_warps()) {}

  INLINE bool applies() const {
    const auto is_vectorised = [](const Tensor& tensor) { return !tensor.axes && is_aligned(tensor.data); };
    const bool simple = !a.centre && a.weight.data && (FP32_VECTORS == 1 || !a.fp32_weight);
    return simple && a.width % ELEMENTS == 0 && warps <= WARPS &&
           is_vectorised(a.output) && is_vectorised(a.residual) && is_vectorised(a.weight);
  }

  INLINE void normalise(const Reducer& reducer) const {
    __shared__ float sums[2][WARPS];  // a double buffer, so that each total needs only one sync
    const int warp = warp_index(), leader = warp & -warps;
    const int threads = warps * LANES, thread = threadIdx.x & (threads - 1);
    const int group = warp >> (__ffs(warps) - 1), groups = WARPS >> (__ffs(warps) - 1), count = span.vectors();
    const Span residual = span.of(a.residual), out = span.of(a.normed), weight{a.weight, 0, 0};
    ROLLED for (int first = 0, half = 0; first < count; first += groups * vectors) {
      const int row = first + group * vectors, mine = row < count ? vectors : 0;
      const auto each_own = [&](auto use) {
        UNROLL for (int h = 0; h < PER_THREAD; h++)
          if (const int column = thread + h * threads; column < mine) use(h, Aligned{row + column}, Aligned{column});
      };
      Vector x[PER_THREAD] = {}, added[PER_THREAD] = {}, gain[PER_THREAD] = {};
      each_own([&](int h, Aligned at, Aligned column) {
        x[h] = span.load(at), gain[h] = weight.load(column);
        if (a.residual.data) added[h] = residual.load(at);
      });
      float squares = 0;
      const auto add_squares = [&](int h) { UNROLL for (const float v : Floats::from(x[h]).of) squares += v * v; };
      // Of the row, in place of the thread's. Returns whether any warp of the block found its part too large.
      const auto total = [&] {
        squares = ThisWarp().sum(squares);
        if (lane_index() == 0) sums[half][warp] = squares;
        const bool any = __syncthreads_or(too_large(squares));
        squares = 0;
        UNROLL for (int other = 0; other < WARPS; other++)
          squares += (other & -warps) == leader ? sums[half][other] : 0;
        half ^= 1;
        return any;
      };
      each_own([&](int h, Aligned at, Aligned) {
        if (a.residual.data) x[h] = with_residual(reducer, x[h], added[h]);
        span.store(at, reducer.rescaled(x[h]));
        add_squares(h);
      });
      bool shrunk = false;
      if (total()) {
        shrunk = too_large(squares), squares = 0;
        each_own([&](int h, Aligned, Aligned) {
          x[h] = Floats::from(x[h]).times(shrunk ? SHRINK : 1).rounded(), add_squares(h);
        });
        total();
      }
      const float inverse = inverse_deviation(a, reducer, squares, shrunk);
      each_own([&](int h, Aligned at, Aligned) {
        const Floats factor = Floats::from(gain[h]);
        Floats y = Floats::from(x[h]);
        UNROLL for (int i = 0; i < ELEMENTS; i++) y.of[i] = y.of[i] * inverse * (factor.of[i] + a.offset);
        out.store(at, y.rounded());
      });
    }
  }
};

// The few-row kernel's fused norm. Once the weight is streaming, every trip to memory queues behind it, so all of x and
// the norm's parameters come to shared memory in one trip, and x is normalised there and stays for every tile.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"
#include "include/norm.cuh"
#include "include/view.cuh"

// The warps that will multiply take part too.
constexpr int NORMALISER_WARPS = Math::WARPS + Helpers::WARPS, NORMALISERS = NORMALISER_WARPS * LANES;
INLINE void sync_normalisers() { sync_warps<1, NORMALISER_WARPS>(); }

INLINE Moments& moments_of(int row) { return shared_at<Moments>(X::OFFSET + X::BYTES - (row + 1) * sizeof(Moments)); }

// x lies vector by vector, with all the rows' side by side: wgmma's unswizzled layout, which needs no padding to eight
// rows. Where wgmma reads past the last row it makes results that are never stored. An odd pitch spreads the banks.
struct ResidentX {
  u32 pitch;

  INLINE explicit ResidentX(const Arguments& a) : pitch((a.rows | 1) * VECTOR_BYTES) {}
  INLINE u32 offset(u32 row, u32 column) const { return X::OFFSET + column / VECTOR * pitch + row * VECTOR_BYTES; }
  INLINE u64 descriptor(const RingReader::Stage&, int step, int slab, int k, int) const {
    const int vectors = (slab * SLAB + k * MMA_DEPTH) / VECTOR;
    return advance(plain_descriptor(offset(0, step * STEP_DEPTH), pitch), vectors * pitch);
  }
};

// By every normaliser. Returns the bytes taken.
template <class View> INLINE u32 fetch_parameter(const View& view, int width, u32 to, int thread) {
  const u32 bytes = width * sizeof(*view.data);
  ROLLED for (u32 at = thread * VECTOR_BYTES; at < bytes; at += NORMALISERS * VECTOR_BYTES)
    copy_vector_async(shared_address(to + at), reinterpret_cast<const u8*>(view.data) + at);
  return bytes;
}

template <class T> INLINE Pack<T, VECTOR>& vector_at(u32 offset, const T*) {
  return shared_at<Pack<T, VECTOR>>(offset);
}

// Through registers: asynchronous copies to scattered places would each be a request of their own.
INLINE void fetch_x(const Arguments& a, const ResidentX& x, int thread) {
  constexpr int BATCH = 4;
  const int count = a.rows * a.row_vectors.value;
  ROLLED for (int first = thread; first < count; first += BATCH * NORMALISERS) {
    Pack<Element, VECTOR> values[BATCH];
    const auto each = [&](auto use) {
      UNROLL for (int b = 0, index = first; b < BATCH; b++, index += NORMALISERS)
        if (index < count) use(values[b], index / a.row_vectors, index % a.row_vectors * VECTOR);
    };
    each([&](auto& value, int row, int column) { value = load<VECTOR>(a.x, row_start(a.x, row), column, a.depth); });
    each([&](auto& value, int row, int column) { vector_at(x.offset(row, column), a.x.data) = value; });
  }
}

// Ahead of the weight's prefetches, in case x and the parameters are not in L2 already.
template <class A> INLINE void prefetch_row(const A& a, int row) {
  const auto fetch = [&](const auto* data) { Bytes{data, static_cast<u32>(a.depth * sizeof(*data))}.prefetch(); };
  fetch(row_start(a.x, row));
  if (row != 0) return;
  if constexpr (decltype(a.norm)::HAS_WEIGHT) fetch(a.norm.weight.data);
  if constexpr (decltype(a.norm)::HAS_BIAS) fetch(a.norm.bias.data);
}

template <class A> INLINE void normalise_x(const A& a, const Block& block) {
  using Norm = decltype(a.norm);
  const ResidentX x(a);
  const int warp = warp_index(), thread = threadIdx.x;
  const u32 weight_at = x.offset(0, a.schedule.steps * STEP_DEPTH);
  u32 bias_at = weight_at;
  if (Math::is_mine()) prefetch_biases(a, block.locate(a, block.first_unit));
  if (blockIdx.x == 0 && warp < a.rows && elect_lane()) prefetch_row(a, warp);
  wait_for_previous_kernel();
  if constexpr (Norm::HAS_WEIGHT) bias_at += fetch_parameter(a.norm.weight, a.depth, weight_at, thread);
  if constexpr (Norm::HAS_BIAS) fetch_parameter(a.norm.bias, a.depth, bias_at, thread);
  fetch_x(a, x, thread);
  wait_for_async_copies();
  sync_normalisers();

  const auto x_at = [&](int row, int column) -> auto& { return vector_at(x.offset(row, column), a.x.data); };
  ROLLED for (int row = warp; row < a.rows; row += NORMALISER_WARPS) {
    const auto vector = [&](int, int column) { return x_at(row, min(column, a.depth - VECTOR)); };
    const Moments moments = row_moments<LANES, 4, true>(a.norm, a.depth, lane_index(), vector, warp_sum);
    if (lane_index() == 0) moments_of(row) = moments;
  }
  sync_normalisers();

  // Only this block's share of K. Past the end of K, x must be zero like the weight: zero times NaN would be NaN.
  ROLLED for (int index = thread; index < a.rows * block.steps * (STEP_DEPTH / VECTOR); index += NORMALISERS) {
    const int row = index % a.row_count, column = block.first_step * STEP_DEPTH + index / a.row_count * VECTOR;
    Pack<Element, VECTOR> values{};
    if (column < a.depth) {
      const auto affine = load_affine(a.norm, [&](const auto& view, bool is_bias) {
        return vector_at((is_bias ? bias_at : weight_at) + column * sizeof(*view.data), view.data);
      });
      values = normalise<Element>(a.norm, x_at(row, column), affine, moments_of(row), VECTOR);
    }
    x_at(row, column) = values;
  }
}

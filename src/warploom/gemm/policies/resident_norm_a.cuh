// A: the norm at small M. Once B is streaming, every trip to memory queues behind it, so all of x and the norm's
// parameters come to shared memory in one trip, and x is normalised there and stays for every tile.
#pragma once
#include "gemm/epilogue.cuh"
#include "include/norm.cuh"

// x lies vector by vector, with all the rows' side by side: wgmma's unswizzled layout, which needs no padding to eight
// rows. Where wgmma reads past the last row it makes results that are never stored. An odd pitch spreads the banks.
template <class C> class ResidentNormA : public OperandA {
  using Element = C::Mma::Element;
  static constexpr int K = C::Tile::K, WARPS = Consumer::WARPS + NormWarps::WARPS, WORKERS = WARPS * LANES;
  static constexpr int BATCH = 4;  // vectors that a thread has in flight
  u32 pitch;

  INLINE u32 offset(u32 row, u32 column) const { return ATile::OFFSET + column / VECTOR * pitch + row * VECTOR_BYTES; }
  template <class T> static INLINE auto& vector_at(u32 offset, const T*) { return shared_at<Pack<T, VECTOR>>(offset); }
  static INLINE Moments& moments_of(int row) {
    return shared_at<Moments>(ATile::OFFSET + ATile::BYTES - (row + 1) * sizeof(Moments));
  }

  // Ahead of B's prefetches, in case x and the parameters are not in L2 already.
  static INLINE void prefetch_row(const auto& a, int row) {
    const auto fetch = [&](const auto* data) { Bytes{data, static_cast<u32>(a.depth * sizeof(*data))}.prefetch(); };
    fetch(row_start(a.x, row));
    if (row != 0) return;
    if constexpr (NormArguments::HAS_WEIGHT) fetch(a.norm.weight.data);
    if constexpr (NormArguments::HAS_BIAS) fetch(a.norm.bias.data);
  }

  // Returns the bytes taken.
  static INLINE u32 fetch_parameter(const auto& view, int width, u32 to, int thread) {
    const u32 bytes = width * sizeof(*view.data);
    ROLLED for (u32 at = thread * VECTOR_BYTES; at < bytes; at += WORKERS * VECTOR_BYTES)
      copy_vector_async(shared_address(to + at), reinterpret_cast<const u8*>(view.data) + at);
    return bytes;
  }

  // Through registers: asynchronous copies to scattered places would each be a request of their own.
  INLINE void fetch_x(const Arguments& a, int thread) const {
    const int count = a.rows * a.row_vectors.value;
    ROLLED for (int first = thread; first < count; first += BATCH * WORKERS) {
      Pack<Element, VECTOR> values[BATCH];
      const auto each = [&](auto use) {
        UNROLL for (int b = 0, index = first; b < BATCH; b++, index += WORKERS)
          if (index < count) use(values[b], index / a.row_vectors, index % a.row_vectors * VECTOR);
      };
      each([&](auto& value, int row, int column) { value = load<VECTOR>(a.x, row_start(a.x, row), column, a.depth); });
      each([&](auto& value, int row, int column) { vector_at(offset(row, column), a.x.data) = value; });
    }
  }

  INLINE void normalise_x(const auto& a, const Block& block) const {
    const int warp = warp_index(), thread = threadIdx.x;
    const u32 weight_at = offset(0, a.grid.k_tiles * K);
    u32 bias_at = weight_at;
    if (Consumer::is_mine()) EpiloguePrefetch<C>::biases(a, C::Schedule::locate(a, block, block.first_unit));
    if (blockIdx.x == 0 && warp < a.rows && elect_lane()) prefetch_row(a, warp);
    wait_for_previous_kernel();
    if constexpr (NormArguments::HAS_WEIGHT) bias_at += fetch_parameter(a.norm.weight, a.depth, weight_at, thread);
    if constexpr (NormArguments::HAS_BIAS) fetch_parameter(a.norm.bias, a.depth, bias_at, thread);
    fetch_x(a, thread);
    wait_for_async_copies();
    sync_warps<NORM_BARRIER, WARPS>();

    const auto x_at = [&](int row, int column) -> auto& { return vector_at(offset(row, column), a.x.data); };
    ROLLED for (int row = warp; row < a.rows; row += WARPS) {
      const auto vector = [&](int, int column) { return x_at(row, min(column, a.depth - VECTOR)); };
      const Moments moments = row_moments<LANES, BATCH, true>(a.norm, a.depth, lane_index(), vector, warp_sum);
      if (lane_index() == 0) moments_of(row) = moments;
    }
    sync_warps<NORM_BARRIER, WARPS>();

    // Only this block's split of K. Past the end of K, x must be zero like B: zero times NaN would be NaN.
    ROLLED for (int index = thread; index < a.rows * block.k_tiles * (K / VECTOR); index += WORKERS) {
      const int row = index % a.row_count, column = block.first_k_tile * K + index / a.row_count * VECTOR;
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

 public:
  INLINE ResidentNormA(const Arguments& a, const Pipe&, WarpPlace) : pitch((a.rows | 1) * VECTOR_BYTES) {}

  static INLINE bool prologue(const Arguments& a, const Block& block, const Pipe& pipe) {
    ResidentNormA(a, pipe, {}).normalise_x(a, block);
    if (NormWarps::is_mine()) return Writer<NormWarps, ATile>(pipe).acquire().publish(), false;
    Writer<Consumer, ATile>(pipe).acquire().publish();
    Reader<Consumer, ATile>(pipe).wait();
    return true;
  }
  INLINE u64 descriptor(const Iteration& now, int k_block, int k) const {
    const int vectors = (k_block * C::Tile::K_BLOCK + k * MMA_DEPTH) / VECTOR;
    return advance(plain_descriptor(offset(0, now.k_tile * K), pitch), vectors * pitch);
  }
  INLINE u32 vector_offset(const Iteration& now, int k_block, int row, int vector) const {
    return offset(row, now.k_tile * K + k_block * C::Tile::K_BLOCK + vector * VECTOR);
  }
  static INLINE void finish(const Pipe& pipe) { Reader<Consumer, ATile>(pipe).finish(pipe); }
};

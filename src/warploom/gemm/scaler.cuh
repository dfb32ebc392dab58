// The few-row kernel's fused RMSNorm for an x too large to stay on the chip. The norm's gain is applied to each slot
// of x as it arrives, and a row's own factor, which commutes with the product, to the sums. Only for bf16, since in
// fp16 an x that has its gain and not yet its factor can overflow.
#pragma once
#include "gemm/split.cuh"
#include "include/norm.cuh"

// Every block's first slots wait for the gains, which would otherwise queue behind the weight on their way from memory.
template <class A> INLINE void prefetch_gains(const A& a) {
  if constexpr (NormArguments::HAS_WEIGHT)
    if (blockIdx.x == 0 && threadIdx.x == 0) Bytes{a.norm.weight.data, u32(a.depth * sizeof(Element))}.prefetch();
}

class ScaledX : public RingX {
  static constexpr int LINE_VECTORS = SLAB / VECTOR, ROWS_AT_ONCE = Math::WARPS * LANES / LINE_VECTORS;
  static constexpr int PASSES = TILE_ROWS / ROWS_AT_ONCE;
  static_assert(Math::FIRST == 0 && Gains::OFFSET % (8 * LINE_BYTES) == 0, "as threadIdx and the swizzle are used");
  using Vector = Pack<Element, VECTOR>;

  const Arguments& a;
  float* const row_squares;
  const int vector = threadIdx.x % LINE_VECTORS, first_row = threadIdx.x / LINE_VECTORS;
  float squares[PASSES] = {};

  static INLINE void sync() { sync_warps<1, Math::WARPS>(); }
  INLINE Vector& at(u32 tile, int line) const { return shared_at<Vector>(tile + vector_offset(line, vector)); }

 public:
  INLINE ScaledX(const Arguments& a, const Pipe& pipe)
      : a(a), row_squares(Keeper<Math, Squares>(pipe).data<float>()) {}

  INLINE void receive(const RingReader::Stage& slot) {
    Vector gains[SLABS], values[PASSES][SLABS];
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      if constexpr (NormArguments::HAS_WEIGHT) gains[slab] = at(slot.offset<Gains>(), slab);
      UNROLL for (int pass = 0; pass < PASSES; pass++)
        values[pass][slab] = at(slot.offset<X>(), slab * TILE_ROWS + pass * ROWS_AT_ONCE + first_row);
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      if (pass * ROWS_AT_ONCE >= a.rows) break;
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        const Vector& x = values[pass][slab];
        UNROLL for (int i = 0; i < VECTOR; i++) squares[pass] += x[i] * x[i];
        at(slot.offset<X>(), slab * TILE_ROWS + pass * ROWS_AT_ONCE + first_row) =
            normalise<Element>(a.norm, x, Affine<Vector, Vector>{gains[slab]}, {0, 1}, VECTOR);
      }
    }
    fence_async_proxy();
    sync();
  }

  // sum_splits, with the rows' sums of squares as one more block of accumulators, and then each row's factor.
  template <class Finish>
  INLINE bool total(Accumulators& sums, const Block& block, const Pipe& pipe, Finish finish_reading) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      UNROLL for (int reach = 1; reach < LINE_VECTORS; reach *= 2)
        squares[pass] += __shfl_xor_sync(ALL_LANES, squares[pass], reach);
      if (vector == 0) row_squares[pass * ROWS_AT_ONCE + first_row] = squares[pass];
      squares[pass] = 0;
    }
    sync();
    float all[MMA_BLOCKS + 1][BLOCK_VALUES];
    UNROLL for (int i = 0; i < BLOCK_VALUES; i++) {
      UNROLL for (int b = 0; b < MMA_BLOCKS; b++) all[b][i] = sums[b][i];
      all[MMA_BLOCKS][i] = row_squares[i / PATCH_VALUES * PATCH_COLUMNS + patch_column() + i % 2];
    }
    if (!sum_splits(all, block, pipe, finish_reading)) return false;
    const float share = __fdividef(1, a.depth);
    UNROLL for (int i = 0; i < BLOCK_VALUES; i++) {
      const float factor = rsqrtf(all[MMA_BLOCKS][i] * share + a.norm.eps);
      UNROLL for (int b = 0; b < MMA_BLOCKS; b++) sums[b][i] = all[b][i] * factor;
    }
    return true;
  }
};

// A: the RMSNorm of an x too large to stay on the chip. The norm's gain is applied to each stage of x as it arrives,
// and a row's own factor, which commutes with the GEMM, to the sums. Only for bf16, since in fp16 an x that has its
// gain and not yet its factor can overflow.
#pragma once
#include "gemm/policies/dense_a.cuh"
#include "include/norm.cuh"

template <class C> class StreamedNormA : public DenseA<C> {
  using Tile = C::Tile;
  using Mma = C::Mma;
  using Vector = Pack<bf16, VECTOR>;
  static constexpr bool GAINS = NormArguments::HAS_WEIGHT;
  static constexpr int LINE_VECTORS = LINE_BYTES / VECTOR_BYTES, ROWS_AT_ONCE = Consumer::WARPS * LANES / LINE_VECTORS;
  static constexpr int PASSES = Tile::M / ROWS_AT_ONCE;
  static_assert(Consumer::FIRST == 0 && Gains::OFFSET % (8 * LINE_BYTES) == 0, "as threadIdx and the swizzle are used");

  const Arguments& a;
  float* const row_squares;
  const int vector = threadIdx.x % LINE_VECTORS, own_row = threadIdx.x / LINE_VECTORS;
  float squares[PASSES] = {};

  INLINE Vector& at(u32 tile, int line) const { return shared_at<Vector>(tile + ::vector_offset(line, vector)); }

 public:
  INLINE StreamedNormA(const Arguments& a, const Pipe& pipe, WarpPlace place)
      : DenseA<C>(a, pipe, place), a(a), row_squares(Keeper<Consumer, Squares>(pipe).data<float>()) {}

  static INLINE int omitted_rows(int overhanging) { return overhanging + !GAINS; }
  static INLINE void prefetch_maps(const auto& load) {
    DenseA<C>::prefetch_maps(load);
    if constexpr (GAINS) prefetch_map(load.a.gain_map);
  }
  static INLINE void load_beside(const auto& load, const EmptyStage& stage, const Box& box, int k_block) {
    if constexpr (GAINS) stage.load<Gains>(Box{load.a.gain_map, box.column, 0}, k_block * LINE_BYTES);
  }

  // Every block's first stages wait for the gains, which would otherwise queue behind B on their way from memory.
  static INLINE bool prologue(const auto& a, const Block&, const Pipe&) {
    if constexpr (GAINS)
      if (blockIdx.x == 0 && threadIdx.x == 0) Bytes{a.norm.weight.data, u32(a.depth * sizeof(bf16))}.prefetch();
    return true;
  }

  INLINE void receive(const FullStage& stage) {
    Vector gains[Tile::K_BLOCKS], values[PASSES][Tile::K_BLOCKS];
    const auto x_at = [&](int pass, int k_block) -> Vector& {
      return at(stage.offset<ATile>(), k_block * Tile::M + pass * ROWS_AT_ONCE + own_row);
    };
    UNROLL for (int k_block = 0; k_block < Tile::K_BLOCKS; k_block++) {
      if constexpr (GAINS) gains[k_block] = at(stage.offset<Gains>(), k_block);
      UNROLL for (int pass = 0; pass < PASSES; pass++) values[pass][k_block] = x_at(pass, k_block);
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      if (pass * ROWS_AT_ONCE >= a.rows) break;
      UNROLL for (int k_block = 0; k_block < Tile::K_BLOCKS; k_block++) {
        const Vector& x = values[pass][k_block];
        UNROLL for (int i = 0; i < VECTOR; i++) squares[pass] += x[i] * x[i];
        x_at(pass, k_block) = normalise<bf16>(a.norm, x, Affine<Vector, Vector>{gains[k_block]}, {0, 1}, VECTOR);
      }
    }
    fence_async_proxy();
    sync_warps<NORM_BARRIER, Consumer::WARPS>();
  }

  // The rows' sums of squares go through split-K as one more block of accumulators, and then give each row's factor.
  INLINE bool reduce(Mma::Accumulators& acc, auto over_splits) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      UNROLL for (int reach = 1; reach < LINE_VECTORS; reach *= 2)
        squares[pass] += __shfl_xor_sync(ALL_LANES, squares[pass], reach);
      if (vector == 0) row_squares[pass * ROWS_AT_ONCE + own_row] = squares[pass];
      squares[pass] = 0;
    }
    sync_warps<NORM_BARRIER, Consumer::WARPS>();
    float all[Mma::BLOCKS + 1][Mma::VALUES];
    UNROLL for (int i = 0; i < Mma::VALUES; i++) {
      UNROLL for (int b = 0; b < Mma::BLOCKS; b++) all[b][i] = acc[b][i];
      all[Mma::BLOCKS][i] = row_squares[i / PATCH_VALUES * PATCH_COLUMNS + patch_column() + i % 2];
    }
    if (!over_splits(all)) return false;
    const float share = __fdividef(1, a.depth);
    UNROLL for (int i = 0; i < Mma::VALUES; i++) {
      const float factor = rsqrtf(all[Mma::BLOCKS][i] * share + a.norm.eps);
      UNROLL for (int b = 0; b < Mma::BLOCKS; b++) acc[b][i] = all[b][i] * factor;
    }
    return true;
  }
  static INLINE void finish(const Pipe& pipe) { Keeper<Consumer, Squares>(pipe).finish(pipe); }
};

// B: INT8 or FP8 in plain rows, by a 16-bit A. A value is upcast exactly, and its row's scale multiplies the sums.
#pragma once
#include "gemm/policies/dequantised_b.cuh"
#include "gemm/policies/scaled_b.cuh"

template <class C, int LINE = C::Tile::K < LINE_BYTES ? C::Tile::K : LINE_BYTES>
using RowsOfBytes = DenseB<C, false, C::Tile::K / LINE, LINE, LINE>;

template <class C, class Value> struct EightBitB : DequantisedB<RowsOfBytes<C>> {
  using P = Pair<typename C::Mma::Element>;
  static constexpr bool INTEGER = SAME<Value, i8>;
  static constexpr auto SCALE_TERMS = ScaleTerms::NONE;
  static constexpr int PITCH = RowsOfBytes<C>::PITCH, GROUP_MMAS = 2 * K_BLOCK_MMAS;
  static constexpr int SHRINK = !INTEGER ? 0 : P::MANTISSA_BITS - 1;  // a value comes out 2^SHRINK times too small

  struct Scales : RowScales<C> {
    INLINE float apply(float sum, int block, int i) const { return RowScales<C>::apply(sum, block, i) * (1 << SHRINK); }
  };

  // The upper half of a warp loads its odd rows first, since rows that lie eight apart share their banks.
  static INLINE int first_loaded() { return lane_index() / (LANES / 2); }
  struct Stored { u32 pairs[K_BLOCK_MMAS][2][2]; };  // by half of the MMA's depth, and then in the order of loading

  u32 rows[2];  // where the thread's first pair of each lies in a stage

  INLINE explicit EightBitB(WarpPlace place) : EightBitB::DequantisedB(place) {
    UNROLL for (int turn = 0; turn < 2; turn++) {
      const u32 row = this->warp_row() + 2 * patch_row() + (turn ^ first_loaded());
      rows[turn] = swizzle<PITCH>(row * PITCH + patch_column());
    }
    pin(rows);  // or they are worked out again in every iteration
  }

  INLINE void read(Stored& stored, const Iteration& now, int block, int k_block) const {
    const int first = k_block * C::Tile::K_BLOCK;
    const int line = first / PITCH * this->K_BLOCK_BYTES + this->row_of(block) * PITCH;
    UNROLL for (int turn = 0; turn < 2; turn++) UNROLL for (int k = 0; k < K_BLOCK_MMAS; k++) {
      const u8* const at = now.stage.data<BTile, u8>() + line + (rows[turn] ^ (first % PITCH + k * MMA_DEPTH));
      UNROLL for (int half = 0; half < 2; half++)
        stored.pairs[k][half][turn] = *reinterpret_cast<const u16*>(at + half * PATCH_COLUMNS);
    }
  }

  static INLINE float scale(const Stored&, int, int) { return 1; }
  static INLINE u32 upcast(const Stored& stored, int k, int i) {
    constexpr u32 ZERO_EXTEND = 0x2120, SIGN_EXTEND = 0x9180, OF_SECOND = 0x4444;
    const u32 selector = (INTEGER ? ZERO_EXTEND : SIGN_EXTEND) + (i % 2 ^ first_loaded()) * OF_SECOND;
    const u32 wide = permute_bytes(stored.pairs[k][i / 2][0], stored.pairs[k][i / 2][1], selector);
    if constexpr (INTEGER) {
      // A byte is, as a 16-bit float, that many of the smallest subnormal. The sum takes away what made it unsigned.
      constexpr int SIGN_BIT = 7;
      const u32 offset = P::SIGNS | P::power_of_two(SIGN_BIT - SHRINK);
      return P::fma(wide ^ P::twice(1 << SIGN_BIT), P::power_of_two(P::BIAS), offset);
    } else {
      // With its mantissa in place, only the exponent's bias differs.
      constexpr int E4M3_BIAS = 7, SHIFT = P::MANTISSA_BITS - 3;
      return P::multiply(wide << SHIFT & (P::SIGNS | P::twice(0x7f << SHIFT)), P::power_of_two(P::BIAS - E4M3_BIAS));
    }
  }
};

// Mma: for a weight-only B and a few rows, where upcasting is most of the work. A warp's own MMAs interleave with that,
// and their sums are at hand, so a group's scale multiplies those and not each weight. Accumulators lie as wgmma's do.
#pragma once
#include "gemm/policies/dequantised_b.cuh"
#include "gemm/policies/wgmma.cuh"
#include "include/mma/mma_sync.cuh"

template <class C, class T, class Accumulator, bool SWAPPED, int BLOCKS>
struct DequantisingMmaSync : Wgmma<C, T, Accumulator, SWAPPED, BLOCKS, 0> {
  using Base = DequantisingMmaSync::Wgmma;
  static constexpr int VALUES = Base::VALUES, PATCHES = VALUES / PATCH_VALUES;
  static constexpr int MATRICES = 4, MMA_VECTORS = MMA_DEPTH / VECTOR;  // that load_matrices takes, and an MMA

  static INLINE void accumulate(Base::Accumulators& acc, auto loop) {
    UNROLL for (auto& block : acc) UNROLL for (float& sum : block) sum = 0;
    loop(acc);
  }

  template <class B>
  INLINE void iterate(auto& acc, StageReader& stages, const Iteration& now, B& weight, auto& x, const auto&) {
    constexpr int MMAS = C::Tile::K_BLOCKS * K_BLOCK_MMAS;
    // Each MMA would wait for the one before, unless other blocks or groups lie between.
    constexpr int CHAINS = BLOCKS == 1 && B::GROUP_MMAS > K_BLOCK_MMAS ? 2 : 1;
    typename B::Stored stored[BLOCKS];
    float partial[BLOCKS][CHAINS][VALUES] = {};
    UNROLL for (int k_block = 0; k_block < C::Tile::K_BLOCKS; k_block++) {
      u32 rows[PATCHES][2][MATRICES];  // of x: a load holds two MMAs' worth
      UNROLL for (int p = 0; p < PATCHES; p++) UNROLL for (int half = 0; half < 2; half++) {
        const int row = p * PATCH_COLUMNS + lane_index() % PATCH_COLUMNS;
        const int vector = half * MATRICES + lane_index() / PATCH_COLUMNS;
        load_matrices(rows[p][half], shared_address(x.vector_offset(now, k_block, row, vector)));
      }
      UNROLL for (int b = 0; b < BLOCKS; b++) weight.read(stored[b], now, b, k_block);
      UNROLL for (int k = 0; k < K_BLOCK_MMAS; k++) UNROLL for (int b = 0; b < BLOCKS; b++) {
        u32 values[4];
        UNROLL for (int i = 0; i < 4; i++) values[i] = B::upcast(stored[b], k, i);
        UNROLL for (int p = 0; p < PATCHES; p++)
          mma_sync<T>(&partial[b][k % CHAINS][p * PATCH_VALUES], values, &rows[p][k / 2][k % 2 * MMA_VECTORS]);
        const int done = k_block * K_BLOCK_MMAS + k + 1;
        if (done % B::GROUP_MMAS && done < MMAS) continue;
        UNROLL for (auto& sums : partial[b]) UNROLL for (int i = 0; i < VALUES; i++)
          acc[b][i] += sums[i] * B::scale(stored[b], k, i / 2 % 2), sums[i] = 0;
      }
    }
    stages.release(now.stage);
  }
  static INLINE void drain(auto&, StageReader&, const WorkTile&) {}
};

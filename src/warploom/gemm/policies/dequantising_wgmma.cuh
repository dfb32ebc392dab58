// Mma: for a weight-only B and many rows. Each batch of wgmmas runs while the next one's registers are dequantised,
// from one stage to the next too.
#pragma once
#include "gemm/policies/dequantised_b.cuh"
#include "gemm/policies/wgmma.cuh"

template <class C, class T, class Accumulator, bool SWAPPED, int BLOCKS>
class DequantisingWgmma : public Wgmma<C, T, Accumulator, SWAPPED, BLOCKS, 1> {
  using P = Pair<T>;
  static constexpr int K_BLOCKS = C::Tile::K_BLOCKS, STEPS = BLOCKS * K_BLOCKS;
  static constexpr int BATCH = STEPS == 1 ? K_BLOCK_MMAS / 2 : K_BLOCK_MMAS;  // an iteration needs at least two

  template <class B> static INLINE u32 dequantise(const B::Stored& stored, int k, int i) {
    const u32 value = B::upcast(stored, k, i);
    if constexpr (B::SCALE_TERMS == ScaleTerms::NONE) return value;
    const float scale = B::scale(stored, k, i % 2);
    const u32 high = narrow_pair<T>(scale, scale);
    if constexpr (B::SCALE_TERMS == ScaleTerms::ONE) return P::multiply(value, high);
    const float rest = scale - Pack<T, 2>{high}[0];
    return P::fma(value, high, P::multiply(value, narrow_pair<T>(rest, rest)));
  }

  // No loop, which the compiler may leave rolled: a batch would then overwrite the registers of the one in flight.
  template <int STEP, class B>
  INLINE void step(auto& acc, StageReader& stages, const Iteration& now, B& weight, auto& x, const B::Stored stored) {
    constexpr int BLOCK = STEP / K_BLOCKS, K_BLOCK = STEP % K_BLOCKS;
    auto next = stored;
    if constexpr (STEP + 1 < STEPS) weight.read(next, now, (STEP + 1) / K_BLOCKS, (STEP + 1) % K_BLOCKS);
    const auto batch = [&](int first) {
      u32 held[BATCH][4];
      UNROLL for (int k = 0; k < BATCH; k++) UNROLL for (int i = 0; i < 4; i++)
        held[k][i] = dequantise<B>(stored, first + k, i);
      UNROLL for (int k = 0; k < BATCH; k++) pin(held[k]);
      mma_begin();
      UNROLL for (int k = first; k < first + BATCH; k++)
        wgmma(acc[BLOCK], held[k - first], x.descriptor(now, K_BLOCK, k), now.accumulate || K_BLOCK || k);
      mma_commit();
      mma_wait<1>();  // which frees the registers of the batch before
    };
    batch(0);
    // What the threads loaded from the stage before has been through MMAs that have ended, so it needs no fence.
    if (STEP == 0 && now.index) stages.release_after_mma(this->behind);
    // ptxas serialises the wgmmas unless a branch comes ahead of an iteration's last batch.
    if constexpr (STEP > 0 && STEP == STEPS - 2) compute_by_here(now.index);
    if constexpr (BATCH < K_BLOCK_MMAS) batch(BATCH);
    if constexpr (STEP + 1 < STEPS) step<STEP + 1>(acc, stages, now, weight, x, next);
  }

 public:
  template <class B>
  INLINE void iterate(auto& acc, StageReader& stages, const Iteration& now, B& weight, auto& x, const auto&) {
    typename B::Stored first;
    weight.read(first, now, 0, 0);
    step<0>(acc, stages, now, weight, x, first);
    this->behind = now.stage;
  }
};

// Sampling again the rows that also have offsets to their logits, a mask of allowed tokens, or min-p.
#include "ops/sample/row.cuh"

constexpr int NONE = -1;
constexpr u32 ALL_ALLOWED = (1 << VECTOR) - 1;

struct Adjustment {  // see choice.py
  Choice choice;
  int active;
  float margin;
  int offsets_row, changed_token;
  float changed_offset;
  int mask_row;
};

struct Adjusted : Penalty {
  using Floor = float;  // an offset moves a logit to where 16 bits are too coarse
  using Offsets = Pack<float, VECTOR>;
  struct Fetched {
    u32 repeats, allowed;
    Offsets offsets;
  };

  const Offsets* offsets;  // null for none, as is the mask
  const u8* mask;
  float margin;

  INLINE Fetched fetch(int token) const {
    const int vector = token / VECTOR;
    return {Penalty::fetch(token), mask ? mask[vector] : ALL_ALLOWED, offsets ? offsets[vector] : Offsets{}};
  }

  // The sum is never fused with the penalty's product, so every pass gets the same bits.
  INLINE void apply(const Fetched& fetched, float (&logits)[VECTOR]) const {
    Penalty::apply(fetched.repeats, logits);
    UNROLL for (int i = 0; i < VECTOR; i++)
      logits[i] = __fadd_rn(logits[i], fetched.allowed >> i & 1 ? fetched.offsets[i] : -infinity());
  }

  INLINE float raised(float floor, float top) const { return fmaxf(floor, top - margin); }
};

template <class T> INLINE T* row_or_null(T* rows, int row, int stride) {
  return row == NONE ? nullptr : rows + i64{row} * stride;
}

extern "C" __global__ __launch_bounds__(THREADS)
void adjust_rows(const __grid_constant__ Arguments a) {
  __shared__ ClusterScratch scratch;
  ThisCluster cluster(scratch);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Adjustment asked = *reinterpret_cast<const Adjustment*>(a.choices + own_row() * a.choices_stride);
  if (!asked.active) return;
  float* const offsets = row_or_null(a.offsets, asked.offsets_row, a.offsets_stride);
  if (offsets && leads_cluster()) offsets[asked.changed_token] = asked.changed_offset;
  cluster.sync();
  const Adjusted adjusted{Penalty(a.seen, a.width, asked.choice), reinterpret_cast<const Adjusted::Offsets*>(offsets),
                          reinterpret_cast<const u8*>(row_or_null(a.masks, asked.mask_row, a.masks_stride)),
                          asked.margin};
  Row<Adjusted>{a, cluster, adjusted}.sample(asked.choice, reinterpret_cast<Outcome*>(a.out));
}

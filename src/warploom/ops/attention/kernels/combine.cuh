// The split-KV combine. Each block of a split tile leaves its partial result in scratch, and the last to do so combines
// them all, in the order of the keys. No block waits for another.
#pragma once
#include "ops/attention/kernels/softmax.cuh"

// Counts the splits that are ready. Scratch is not cleared, so a count carries a mark that tells it from what was there
// before, and is wiped after use. Only a launch that debug mode stops can leave a mark behind.
class SplitCounter {
  static constexpr u64 MARK = 0x9e3779b97f4a7c00, COUNT_MASK = 0x3ff;
  u64* word;

 public:
  template <class A>
  INLINE SplitCounter(const A& a, const Splits& of) : word(reinterpret_cast<u64*>(a.counters) + of.first_block) {}

  // By each of the blocks, before it counts. Only the first changes anything.
  INLINE void open() const {
    u64 found;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(found) : "l"(word) : "memory");
    if ((found & ~COUNT_MASK) != MARK) atomicCAS(word, found, MARK);
  }
  INLINE bool count_is_last(int splits) const {
    u64 found;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(found) : "l"(word) : "memory");
    if (found != MARK + splits - 1) return false;
    *word = 0;
    return true;
  }
};

struct alignas(VECTOR_BYTES) PartialRow {
  float acc[VALUE_DIM];
  float2 stats;
};
static_assert(sizeof(PartialRow) == PARTIAL_ROW_FLOATS * sizeof(float));

// A block has at most two partial results: the end of a tile that began earlier, and the beginning of one.
template <class A> INLINE PartialRow* partial_rows(const A& a, const Splits& splits, int block) {
  return reinterpret_cast<PartialRow*>(a.partials) + (2 * block + (block == splits.first_block)) * BLOCK_M;
}

// A thread takes QUADS runs of four columns in a row, and has BATCH splits of them in flight.
template <class A> INLINE void combine_splits(const A& a, const WorkTile& work) {
  constexpr int QUAD = 4, ROW_THREADS = WIDE ? LANES : VALUE_DIM / QUAD, PITCH = ROW_THREADS * QUAD;
  constexpr int QUADS = (VALUE_DIM + PITCH - 1) / PITCH, BATCH = WIDE || HEAD_DIM > 128 || VALUE_DIM > 128 ? 4 : 16;
  const Splits splits = work.splits;
  ROLLED for (int index = threadIdx.x; index < work.rows * ROW_THREADS; index += Consumer::WARPS * LANES) {
    const int row = index / ROW_THREADS, column = index % ROW_THREADS * QUAD;
    const auto each_quad = [&](auto use) {
      UNROLL for (int q = 0; q < QUADS; q++)
        if (VALUE_DIM % PITCH == 0 || column + q * PITCH < VALUE_DIM) use(q, column + q * PITCH);
    };
    RowStats stats;
    float4 acc[QUADS] = {};
    const PartialRow* next = partial_rows(a, splits, splits.first_block) + row;
    ROLLED for (int first = 0; first < splits.count; first += BATCH) {
      float4 values[BATCH][QUADS];
      float2 theirs[BATCH];
      float batch_max = LOWEST_MAX;
      UNROLL for (int i = 0; i < BATCH; i++) {
        UNROLL for (float4& value : values[i]) value = {};
        theirs[i] = {LOWEST_MAX, 0};
        if (i < splits.count - first) {
          each_quad([&](int q, int at) { values[i][q] = __ldcg(reinterpret_cast<const float4*>(next->acc + at)); });
          theirs[i] = __ldcg(&next->stats);
        }
        next += (2 * A::WORKER_BLOCKS - (i == 0 && first == 0)) * BLOCK_M;
      }
      UNROLL for (int i = 0; i < BATCH; i++) batch_max = fmaxf(batch_max, theirs[i].x);
      const float correction = stats.update_max(batch_max);
      UNROLL for (float4& x : acc) x = {x.x * correction, x.y * correction, x.z * correction, x.w * correction};
      UNROLL for (int i = 0; i < BATCH; i++) {
        const float weight = power_of_two(theirs[i].x - stats.row_max);
        stats.sum += weight * theirs[i].y;
        UNROLL for (int q = 0; q < QUADS; q++) {
          acc[q].x += weight * values[i][q].x, acc[q].y += weight * values[i][q].y;
          acc[q].z += weight * values[i][q].z, acc[q].w += weight * values[i][q].w;
        }
      }
    }
    const float factor = finalise_row(a, work, row, work.visible[row], stats, column == 0);
    each_quad([&](int q, int at) {
      const float4& x = acc[q];
      *reinterpret_cast<uint2*>(result_row(a, work, row) + at) = {
          narrow_pair<Element>(x.x * factor, x.y * factor), narrow_pair<Element>(x.z * factor, x.w * factor)};
    });
  }
}

// By all the consumers. `row` is the first of the thread's two.
template <class A>
INLINE void store_partial(const A& a, const WorkTile& work, const float (&acc)[ACC_VALUES], const Softmax& softmax,
                          int row, int first_column) {
  constexpr int BARRIER = 1;
  const Splits splits = work.splits;
  UNROLL for (int h = 0; h < HALVES; h++) {
    const RowStats stats = softmax.whole_row(h);
    if (row + h * PATCH_HALF >= work.rows) continue;
    PartialRow& partial = partial_rows(a, splits, blockIdx.x)[row + h * PATCH_HALF];
    UNROLL for (int i = 0; i < ACC_VALUES / 2; i += 2)
      if (const int column = result_column(i / 2 * PATCH_COLUMNS); is_result(first_column, column, PATCH_COLUMNS, 0))
        *reinterpret_cast<float2*>(partial.acc + first_column + column + patch_column()) = {
            acc[value_index(h, i)], acc[value_index(h, i + 1)]};
    if (first_column + patch_column() == 0) partial.stats = {stats.row_max, stats.sum};
  }
  sync_warps<BARRIER, Consumer::WARPS>();
  if (any_of_warps<BARRIER, Consumer::WARPS>(threadIdx.x == 0 && SplitCounter(a, splits).count_is_last(splits.count)))
    combine_splits(a, work);
}

// The producer brings Q, K and V into swizzled shared memory: by TMA from dense tensors that it can address, and
// otherwise row by row with cp.async, which serves any page size and any strides, and puts zeros where there is no key.
#pragma once
#include "ops/attention/kernels/work_tile.cuh"

constexpr int count_slabs(int dim) { return (dim + SLAB - 1) / SLAB; }
constexpr int count_mmas(int dim) { return (dim + MMA_DEPTH - 1) / MMA_DEPTH; }
constexpr int SLABS = count_slabs(HEAD_DIM), VALUE_SLABS = count_slabs(VALUE_DIM), QK_MMAS = count_mmas(HEAD_DIM);
// In latent attention the scores are q @ K + qv @ V, and a tile's qv lies after its q.
template <class A> constexpr bool LATENT = PRESENT<decltype(A::qv)>;
constexpr u32 QV_OFFSET = SLABS * BLOCK_M * LINE_BYTES;
// The columns in a stage of keys or values. Those of a wide head's values are divided between two buffers.
template <class B> constexpr int COLUMNS = HEAD_DIM;
template <> constexpr int COLUMNS<Values> = VALUE_DIM < ACC_COLUMNS ? VALUE_DIM : ACC_COLUMNS;
template <> constexpr int COLUMNS<MoreValues> = VALUE_DIM - COLUMNS<Values>;
constexpr int LINE_VECTORS = LINE_BYTES / VECTOR_BYTES, ROWS_AT_ONCE = LANES / LINE_VECTORS;
constexpr int LEAD_STEPS = 2;  // of memory-bound work, that are left to load when PDL should start the next kernel

// Where the k-th 16 columns start in a tile of so many rows, before the swizzle.
constexpr u32 depth_offset(int k, int rows) {
  return k * MMA_DEPTH / SLAB * rows * LINE_BYTES + k * MMA_DEPTH % SLAB * sizeof(Element);
}

template <class Heads> INLINE void copy_vector(const Heads& heads, u32 to, const Element* row, int column, bool valid) {
  if constexpr (Heads::VECTORS) {
    copy_vector_async(shared_address(to), row + column, valid);
  } else {
    Pack<Element, VECTOR> values = {};
    const Element* from = &column_of(heads, row, column);
    if (valid) UNROLL for (int i = 0; i < VECTOR; i++, from += heads.column_stride)
      values.words[i / 2] |= u32{from->bits} << i % 2 * 16;
    shared_at<Pack<Element, VECTOR>>(to) = values;
  }
}

// A producer warp's rows of a tile of COUNT. Each lane finds one row in 32, and tells the lanes that copy it.
template <int COUNT> struct Rows {
  static constexpr int PER_WARP = COUNT / Producer::WARPS, LANE_ROWS = (PER_WARP + LANES - 1) / LANES;
  static_assert(PER_WARP % (2 * ROWS_AT_ONCE) == 0 || PER_WARP == ROWS_AT_ONCE);
  const int first = Producer::warp() * PER_WARP;

  INLINE int own(int i) const { return first + i * LANES + lane_index(); }

  struct Starts { u64 of[LANE_ROWS]; };

  // `find(i)` gives where row own(i) starts, or null for zeros.
  static INLINE Starts starts(auto find) {
    Starts starts;
    UNROLL for (int i = 0; i < LANE_ROWS; i++) starts.of[i] = reinterpret_cast<u64>(find(i));
    return starts;
  }

  // Rows from `end` on may keep what they held.
  template <int DIM, class Heads>
  INLINE void copy(u32 tile, const Heads& tensor, const Starts& starts, int end = COUNT) const {
    const int vector = lane_index() % LINE_VECTORS, below = lane_index() / LINE_VECTORS;
    const u32 top = tile + vector_offset(first + below, vector);
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
#pragma unroll Heads::VECTORS ? LANES / ROWS_AT_ONCE : 1
      for (int row = 0; row < min(LANES, PER_WARP - i * LANES); row += ROWS_AT_ONCE) {
        if (end < COUNT && first + i * LANES + row >= end) return;
        const auto* start = reinterpret_cast<const Element*>(__shfl_sync(ALL_LANES, starts.of[i], row + below));
        const u32 line = (top ^ (row & ROWS_AT_ONCE) * VECTOR_BYTES) + (i * LANES + row) * LINE_BYTES;  // swizzled
#pragma unroll Heads::VECTORS || !WIDE ? count_slabs(DIM) : 1
        for (int slab = 0; slab < count_slabs(DIM); slab++) {
          const int column = slab * SLAB + vector * VECTOR;
          const bool whole = (slab + 1) * SLAB <= DIM;
          if (whole || column < count_mmas(DIM) * MMA_DEPTH)
            copy_vector(tensor, line + slab * COUNT * LINE_BYTES, start, column, start && (whole || column < DIM));
        }
      }
    }
  }

  // A step's keys or values. If bit i of `unmapped` is set, key own(i) gets a NaN.
  template <class B>
  INLINE void gather(Writer<Producer, B>& writer, const auto& tensor, auto find, u32 unmapped) const {
    const Starts found = starts(find);
    const auto stage = writer.acquire();
    if constexpr (COLUMNS<B>) copy<COLUMNS<B>>(stage.template offset<B>(), tensor, found);
    if (SAME<B, Keys> && decltype(Arguments::batch)::PAGED && __any_sync(ALL_LANES, unmapped)) {
      wait_for_async_copies();
      __syncwarp();
      UNROLL for (int i = 0; i < LANE_ROWS; i++)
        if (unmapped >> i & 1 && own(i) < first + PER_WARP)
          shared_at<Element>(stage.template offset<B>() + vector_offset(own(i), 0)) = NAN_ELEMENT;
    }
    stage.publish_when_copied();
  }
};

// With a fused append the scheduler's warps write the queries, and otherwise the producer's. The other role holds none.
template <class R> INLINE auto query_writer(const Pipe& pipe) {
  if constexpr (SAME<R, Scheduler> == FUSED_APPEND) return Writer<R, Queries>(pipe);
  else return Absent{};
}

template <class B> INLINE auto optional_writer(const Pipe& pipe) {
  if constexpr (PRESENT<B>) return Writer<Producer, B>(pipe);
  else return Absent{};
}

struct Writers {
  const Pipe& pipe;
  decltype(query_writer<Producer>(pipe)) queries = query_writer<Producer>(pipe);
  Writer<Producer, Keys> keys{pipe};
  Writer<Producer, Values> values{pipe};
  decltype(optional_writer<MoreValues>(pipe)) more_values = optional_writer<MoreValues>(pipe);
};

template <class A> INLINE void gather_queries(const A& a, auto& writer, const QueryTile& q_tile) {
  const Rows<BLOCK_M> rows;
  const auto starts_in = [&](const auto& tensor) {
    return rows.starts([&](int i) {
      const Query query = q_tile.query(rows.own(i));
      constexpr bool PAGED = decltype(a.batch)::PAGED;
      const auto loc = PAGED ? Location{0, q_tile.first_token + query.token} : Location{q_tile.sequence, query.token};
      return rows.own(i) < q_tile.rows ? head_start(tensor, loc, query.head) : nullptr;
    });
  };
  const auto starts = starts_in(a.q);
  const int end = WIDE ? q_tile.rows : BLOCK_M;  // padding reaches no result, and wide rows take long to zero
  const auto stage = writer.acquire();
  rows.template copy<HEAD_DIM>(stage.template offset<Queries>(), a.q, starts, end);
  if constexpr (LATENT<A>)
    rows.template copy<VALUE_DIM>(stage.template offset<Queries>() + QV_OFFSET, a.qv, starts_in(a.qv), end);
  stage.publish_when_copied();
}

// An SM's loads return in order, so a page number takes as long as the copies before it. Fetching it a step ahead
// keeps two steps' copies in flight.
template <class A>
INLINE void load_by_cp_async(const A& a, auto& writers, const QueryTile& q_tile, Range range, int steps, int later) {
  const Rows<BLOCK_N> rows;
  constexpr int LANE_ROWS = Rows<BLOCK_N>::LANE_ROWS;
  decltype(fetch_outer(a.batch, 0, 0, false)) outers[LANE_ROWS];
  const int listed = min(range.end, a.batch.keys);
  const auto fetch = [&](int key, bool wanted) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++)
      outers[i] = fetch_outer(a.batch, q_tile.sequence, key + rows.own(i), wanted && key + rows.own(i) < listed);
  };
  fetch(range.first, true);
  if (EARLY_SCHEDULE && !EARLY_LOADS) wait_for_previous_kernel();
  if constexpr (!FUSED_APPEND) gather_queries(a, writers.queries, q_tile);
  const int head = kv_head(a, q_tile);
  ROLLED for (int key = range.first; steps--; key += BLOCK_N) {
    Location locs[LANE_ROWS];
    bool more = steps;
    u32 unmapped = 0;  // keys that have no page in the cache, and so make NaN of each query that sees them
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
      locs[i] = locate_key(a.batch, outers[i], key + rows.own(i));
      // Always true. It keeps each page number's use ahead of the next fetch, for which that use would otherwise wait.
      asm("" : "+r"(locs[i].outer));
      more &= locs[i].outer >= NOWHERE.outer;
      unmapped |= (locs[i].outer < 0 & key + rows.own(i) < range.end) << i;
    }
    fetch(key + BLOCK_N, more);
    if (A::SPLIT_KV && steps + later < LEAD_STEPS) let_next_kernel_start();
    const auto gather = [&](auto& writer, const auto& from, int column = 0) {
      const auto find = [&](int i) {
        return locs[i].outer < 0 ? nullptr : &column_of(from, head_start(from, locs[i], head), column);
      };
      rows.gather(writer, from, find, unmapped);
    };
    gather(writers.keys, a.k);
    gather(writers.values, a.v);
    if constexpr (PRESENT<decltype(writers.more_values)>)
      gather(writers.more_values, a.v, COLUMNS<Values>);
  }
}

template <class A> INLINE void load_by_tma(const A& a, auto& writers, const QueryTile& q_tile, Range range, int steps) {
  const auto load = [&]<class B>(Writer<Producer, B>& writer, const TensorMap& map, int head, int token) {
    const auto stage = writer.acquire();
    if (!elect_lane()) return;
    stage.expect();
    constexpr int BOXES = SAME<B, Values> ? VALUE_SLABS : SLABS;
    UNROLL for (int slab = 0; slab < BOXES; slab++)
      stage.load(Box4{map, slab * SLAB, head, token, q_tile.sequence}, slab * (B::BYTES / BOXES));
  };
  load(writers.queries, a.q, q_tile.group * PACK, q_tile.first_row / PACK);
  const int head = kv_head(a, q_tile);
  ROLLED for (int key = range.first; steps--; key += BLOCK_N) {
    load(writers.keys, a.k, head, key);
    load(writers.values, a.v, head, key);
  }
}

template <class A> INLINE void run_producer(const A& a, const Pipe& pipe) {
  Reader<Producer, WorkTiles> work_tiles(pipe);
  Writers writers{pipe};
  ROLLED for (;;) {
    const auto stage = work_tiles.wait();
    const WorkTile& work = *stage.data<WorkTiles, WorkTile>();
    const QueryTile q_tile = work;
    const Range range{work.keys.first, FUSED_APPEND ? min(work.keys.end, work.new_key) : work.keys.end};
    const int steps = uniform(work.steps), later_steps = work.later_steps;
    if (!steps) break;
    work_tiles.release(stage);
    if constexpr (A::CP_ASYNC) load_by_cp_async(a, writers, q_tile, range, steps, later_steps);
    else load_by_tma(a, writers, q_tile, range, steps);
  }
  let_next_kernel_start();
  if constexpr (A::CP_ASYNC) wait_for_async_copies();
}

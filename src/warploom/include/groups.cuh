// Barriers and reductions for some lanes of a warp, a block, a cluster and a grid. Every member makes every call.
// Values combine in a fixed order, so the same inputs give the same bits. Blocks and grids have one dimension.
#pragma once
#include "include/sync/mbarrier.cuh"

struct Sum {
  static INLINE float identity() { return 0; }
  static INLINE float combine(float a, float b) { return a + b; }
};
struct Max {  // propagates NaN, as PyTorch does
  static INLINE float identity() { return __uint_as_float(0xff800000); }  // minus infinity
  static INLINE float combine(float a, float b) { return maximum(a, b); }
};

// What reduce_scatter leaves in a thread: the total of every member's values[index], or an index of -1.
struct Share {
  int index;
  float value;
};

// sum and max give every thread the total. A group defines `reduce`.
template <class Group> struct Reductions {
  INLINE float sum(float value) { return static_cast<Group*>(this)->template reduce<Sum>(value); }
  INLINE float max(float value) { return static_cast<Group*>(this)->template reduce<Max>(value); }
};

class ThisWarp : public Reductions<ThisWarp> {
  u32 mask;

 public:
  // Only the lanes in `mask` may call.
  INLINE explicit ThisWarp(u32 mask = ALL_LANES) : mask(mask) {}
  INLINE void sync() const { __syncwarp(mask); }

  template <class Op> INLINE float reduce(float value) const {
    if (mask == ALL_LANES) {
      UNROLL for (int offset = LANES / 2; offset; offset /= 2)
        value = Op::combine(value, __shfl_xor_sync(ALL_LANES, value, offset));
      return value;
    }
    float total = Op::identity();
    for (u32 left = mask; left; left &= left - 1) total = Op::combine(total, __shfl_sync(mask, value, __ffs(left) - 1));
    return total;
  }

  // Lane i gets total i. A butterfly: in each round a lane keeps half of its values, and takes its partner's for those.
  template <class Op = Sum> INLINE Share reduce_scatter(const float (&values)[LANES]) const {
    const int lane = lane_index();
    float kept[LANES] = {};
    if (mask != ALL_LANES) {
      UNROLL for (int i = 0; i < LANES; i++)
        if (const float total = reduce<Op>(values[i]); i == lane) kept[0] = total;
      return {lane, kept[0]};
    }
    UNROLL for (int i = 0; i < LANES; i++) kept[i] = values[i];
    UNROLL for (int round = 1; round <= 5; round++) UNROLL for (int i = 0; i < LANES / 2; i++) {
      const int half = LANES >> round;
      if (i >= half) continue;
      const float low = kept[i], high = kept[i + half];
      kept[i] = Op::combine(lane & half ? high : low, __shfl_xor_sync(ALL_LANES, lane & half ? low : high, half));
    }
    return {lane, kept[0]};
  }
};

constexpr int MOST_WARPS = 32, MOST_CLUSTER_BLOCKS = 8;

// In shared memory, one for each group object. Lanes always touch neighbouring words, so no two share a bank.
struct BlockScratch {
  u64 barrier;
  float by_warp[MOST_WARPS][LANES];
};
struct ClusterScratch : BlockScratch {
  float by_block[2][MOST_CLUSTER_BLOCKS][LANES];
};

// All the threads of a block, which is whole warps.
class ThisBlock : public Reductions<ThisBlock> {
  BlockScratch& scratch;
  u32 parity = 0;

  INLINE detail::Barrier barrier() const { return {static_cast<u32>(__cvta_generic_to_shared(&scratch.barrier))}; }
  static INLINE int warps() { return blockDim.x / LANES; }

 public:
  INLINE explicit ThisBlock(BlockScratch& scratch) : scratch(scratch) {
    if (threadIdx.x == 0) barrier().init(warps());
    sync();
  }
  INLINE void sync() const { __syncthreads(); }
  INLINE void arrive() const { barrier().arrive(); }
  INLINE void wait() {
    barrier().wait(parity);
    parity ^= 1;
  }

  template <class Op> INLINE float reduce(float value) const {
    value = ThisWarp().reduce<Op>(value);
    if (lane_index() == 0) scratch.by_warp[0][threadIdx.x / LANES] = value;
    sync();
    value = lane_index() < warps() ? scratch.by_warp[0][lane_index()] : Op::identity();
    sync();
    return ThisWarp().reduce<Op>(value);
  }

  // Thread i gets total i.
  template <class Op = Sum> INLINE Share reduce_scatter(const float (&values)[LANES]) const {
    scratch.by_warp[threadIdx.x / LANES][lane_index()] = ThisWarp().reduce_scatter<Op>(values).value;
    sync();
    Share share{threadIdx.x < LANES ? lane_index() : -1, Op::identity()};
    if (share.index >= 0)
      for (int w = 0; w < warps(); w++) share.value = Op::combine(share.value, scratch.by_warp[w][share.index]);
    sync();
    return share;
  }
};

// All the threads of a cluster. Blocks store into their peers and read only their own memory, so any may exit at once.
class ThisCluster : public Reductions<ThisCluster> {
  ThisBlock block;
  ClusterScratch& scratch;
  int half = 0;  // of a double buffer: a peer that is one call ahead writes the other

  INLINE void send(int rank, int index, float value) const {
    const u32 address = __cvta_generic_to_shared(&scratch.by_block[half][cluster_rank()][index]);
    asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(peer_address(address, rank)), "f"(value) : "memory");
  }
  template <class Op> INLINE float gather(int index) {
    sync();
    float total = Op::identity();
    for (int rank = 0; rank < cluster_blocks(); rank++)
      total = Op::combine(total, scratch.by_block[half][rank][index]);
    half ^= 1;
    return total;
  }

 public:
  // A peer's memory may be touched only once it has started.
  INLINE explicit ThisCluster(ClusterScratch& scratch) : block(scratch), scratch(scratch) { sync_cluster_relaxed(); }
  INLINE void arrive() const { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
  INLINE void wait() const { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
  INLINE void sync() const { arrive(), wait(); }

  template <class Op> INLINE float reduce(float value) {
    value = block.reduce<Op>(value);
    if (threadIdx.x < cluster_blocks()) send(threadIdx.x, 0, value);
    return gather<Op>(0);
  }

  // Thread i of the block of rank i % blocks gets total i.
  template <class Op = Sum> INLINE Share reduce_scatter(const float (&values)[LANES]) {
    const Share share = block.reduce_scatter<Op>(values);
    const int owner = lane_index() % cluster_blocks();
    if (share.index >= 0) send(owner, share.index, share.value);
    return {owner == cluster_rank() ? share.index : -1, gather<Op>(lane_index())};
  }
};

// What the launch of a cooperative kernel provides, as `a.grid`.
struct GridLaunch {
  float* by_block;  // [2][blocks][LANES]
  u32* timeouts;    // in host memory
  i64 timeout_ns;
};

// All the threads of a cooperative launch. A block that waits too long reports that and exits.
class ThisGrid : public Reductions<ThisGrid> {
  // A barrier's arrivals add up to exactly this, so the counter is as good as new after each, in a replayed graph too.
  static constexpr u32 PHASE = 1u << 31;
  static constexpr int POLLS = 256;  // between looks at the clock
  ThisBlock block;
  GridLaunch launch;
  u32 before = 0;  // the counter, as this block found it
  int half = 0;

  // The driver gives each cooperative launch a counter, after the size word of a workspace that these registers name.
  static INLINE u32* counter() {
    u64 workspace;
    asm("{ .reg .b32 high, low; mov.u32 high, %%envreg1; mov.u32 low, %%envreg2; mov.b64 %0, {low, high}; }"
        : "=l"(workspace));
    return reinterpret_cast<u32*>(workspace) + 1;
  }
  static INLINE u32 weight() { return blockIdx.x ? 1 : PHASE - (gridDim.x - 1); }
  INLINE bool passed(u32 count) const { return (count ^ before) & PHASE; }

  // Withdraws the block's arrival, so that the counter is left as it was found. False if the last block came after all.
  INLINE bool withdraw(u32 count) const {
    if (atomicCAS(counter(), count, count - weight()) != count) return false;
    *launch.timeouts = 1;
    return true;
  }

  INLINE bool wait_for_blocks() const {
    u64 start = 0;
    for (u32 polls = 1;; polls++) {
      u32 count;
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(counter()) : "memory");
      if (passed(count)) return true;
      if (polls % POLLS) continue;
      if (!start) start = nanoseconds();
      if (nanoseconds() - start > launch.timeout_ns && withdraw(count)) return false;
    }
  }

  INLINE float& partial(int block_index, int index) const {
    return launch.by_block[(half * gridDim.x + block_index) * LANES + index];
  }

 public:
  INLINE ThisGrid(BlockScratch& scratch, const GridLaunch& launch) : block(scratch), launch(launch) {}
  INLINE void arrive() {
    block.sync();
    if (threadIdx.x == 0)
      asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter()), "r"(weight()) : "memory");
  }
  INLINE void wait() const {
    if (__syncthreads_or(threadIdx.x == 0 && !wait_for_blocks())) exit_thread();
  }
  INLINE void sync() { arrive(), wait(); }

  template <class Op> INLINE float reduce(float value) {
    value = block.reduce<Op>(value);
    if (threadIdx.x == 0) partial(blockIdx.x, 0) = value;
    sync();
    value = Op::identity();
    for (int other = threadIdx.x; other < gridDim.x; other += blockDim.x) value = Op::combine(value, partial(other, 0));
    half ^= 1;
    return block.reduce<Op>(value);
  }

  // Thread i of block i % blocks gets total i.
  template <class Op = Sum> INLINE Share reduce_scatter(const float (&values)[LANES]) {
    Share share = block.reduce_scatter<Op>(values);
    if (share.index >= 0) partial(blockIdx.x, share.index) = share.value;
    sync();
    share = {lane_index() % gridDim.x == blockIdx.x ? share.index : -1, Op::identity()};
    if (share.index >= 0)
      for (int b = 0; b < gridDim.x; b++) share.value = Op::combine(share.value, partial(b, share.index));
    half ^= 1;
    return share;
  }
};

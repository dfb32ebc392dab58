// One cluster sorts the (token, id) pairs by expert, by counting. Atomics decide the order within an expert, which no
// result depends on. A single SM would take as long over a prompt's pairs as the rest of the GPU over x.
#include "include/shared.cuh"
#include "include/sync/cluster.cuh"
#include "include/view.cuh"
#include "ops/moe/tiles.cuh"

// Calls use(pair, expert) for this thread's pairs, with an expert of SKIPPED for a negative id, and of
// UNKNOWN for one past the last. Either then stands for the pair's place.
template <class Use> INLINE void each_pair(const Arguments& a, Use use) {
  const u32 sweep = gridDim.x * blockDim.x, pairs = a.pairs, top_k = a.top_k;
  ROLLED for (u32 first = blockIdx.x * blockDim.x + threadIdx.x; first < pairs; first += BATCH * sweep) {
    i64 ids[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++) {
      const u32 pair = min(first + b * sweep, pairs - 1), token = pair / top_k;
      ids[b] = *element(a.ids, row_start(a.ids, token), pair - token * top_k);
    }
    UNROLL for (int b = 0; b < BATCH; b++)
      if (first + b * sweep < pairs)
        use(first + b * sweep, ids[b] < 0 ? SKIPPED : ids[b] < a.experts ? static_cast<int>(ids[b]) : UNKNOWN);
  }
}

INLINE int load_from_peer(const int& word, int rank) {
  int value;
  const u32 address = peer_address(__cvta_generic_to_shared(&word), rank);
  asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

extern "C" __global__ __launch_bounds__(MOST_THREADS, 1)
void arrange_pairs(const __grid_constant__ Arguments a) {
  __shared__ int counts[MOST_THREADS], next_rows[MOST_THREADS];
  const bool alone = gridDim.x == 1;
  counts[threadIdx.x] = 0;
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();
  each_pair(a, [&](u32, int expert) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  });

  int rows = 0, in_earlier_blocks = 0;  // of this thread's expert
  if (alone) {
    __syncthreads();
    rows = counts[threadIdx.x];
  } else {
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
    int of_blocks[MOST_BLOCKS];
    UNROLL for (int rank = 0; rank < MOST_BLOCKS; rank++)
      of_blocks[rank] = rank < gridDim.x && threadIdx.x < a.experts ? load_from_peer(counts[threadIdx.x], rank) : 0;
    UNROLL for (int rank = 0; rank < MOST_BLOCKS; rank++) {
      rows += of_blocks[rank];
      if (rank < blockIdx.x) in_earlier_blocks += of_blocks[rank];
    }
  }
  const Scanned ends = scan(rows, [](int x, int y) { return x + y; });
  next_rows[threadIdx.x] = ends.through - rows + in_earlier_blocks;
  write_tiles(a, ends.through - rows, ends.through);  // whose scan has the barrier that next_rows needs

  each_pair(a, [&](u32 pair, int expert) { a.places[pair] = expert < 0 ? expert : atomicAdd(&next_rows[expert], 1); });
  __syncwarp();
  if (!alone) sync_cluster_relaxed();  // a block's counts must outlive its peers' loads, all of which were used above
}

// Mma: Hopper's warpgroup MMA, whose instruction `wgmma` is generated. Only its left operand, of 64 rows, can be sparse
// or come from registers, and only its right one can be narrow. SWAP_AB puts B on the left.
#pragma once
#include "gemm/common.cuh"

constexpr int K_BLOCK_MMAS = LINE_BYTES / MMA_DEPTH_BYTES<false>;  // of any dtype

// Of a thread's accumulator: B's part, and the place in the result from its warp's origin.
struct AccumulatorCoord { int part, row, column; };

// A warpgroup has BLOCKS accumulators of 64 x N. With a group IN_FLIGHT the tensor cores never drain between
// iterations; with none, each stage is refilled an iteration sooner.
template <class C, class T, class Accumulator, bool SWAPPED, int BLOCK_COUNT, int IN_FLIGHT> struct Wgmma {
  using Tile = C::Tile;
  using Element = T;
  static constexpr bool SWAP_AB = SWAPPED, PROMOTED = false;
  static constexpr int N = SWAP_AB ? Tile::M : Tile::PARTS * Tile::N, VALUES = N / PATCH_COLUMNS * PATCH_VALUES;
  static constexpr int BLOCKS = BLOCK_COUNT, PART_BLOCKS = SWAP_AB ? BLOCKS / Tile::PARTS : BLOCKS;
  using Accumulators = float[BLOCKS][VALUES];

  static INLINE WarpPlace place() {
    const int warp = SWAP_AB ? Consumer::warp() : Consumer::warp_in_team();
    const int group = Tile::SMALL_M ? 0 : warp / GROUP_WARPS * PART_BLOCKS * MMA_ROWS;
    if constexpr (SWAP_AB) return {{0, group}, warp, 0};
    else return {{group, 0}, warp, group + warp % GROUP_WARPS * WARP_ROWS};
  }
  // Of the warp's results, from that of their tile.
  static INLINE Coord warp_origin(Coord tile, WarpPlace place) {
    return {tile.row + place.row, tile.column + place.group.column + SWAP_AB * (place.warp % GROUP_WARPS * WARP_ROWS)};
  }
  static INLINE AccumulatorCoord coord_of(int block, int i) {
    const int half = i / 2 % 2, across = i / PATCH_VALUES * PATCH_COLUMNS;
    const int down = C::B::DEQUANTISES ? 2 * patch_row() + half : half * PATCH_HALF + patch_row();
    if (SWAP_AB) return {block / PART_BLOCKS, across + patch_column() + i % 2, block % PART_BLOCKS * MMA_ROWS + down};
    return {across / Tile::N, block * MMA_ROWS + down, across % Tile::N + patch_column() + i % 2};
  }

  // An operand as it lies in a stage's Buffer, from `first_row` of its tile on. Block b is 64 rows further on than
  // block b - 1, except where it starts B's next part.
  template <class Buffer, u32 K_BLOCK_BYTES, bool TRANSPOSED = false, int ROW_BYTES = LINE_BYTES> struct Operand {
    static constexpr bool THREADS_READ = false;  // whether the consumers' own loads read the stage, and not only wgmma
    static constexpr bool DEQUANTISES = false;   // see dequantised_b.cuh
    static constexpr int ROW_MMAS = K_BLOCK_MMAS * ROW_BYTES / LINE_BYTES;
    int first_row;

    static INLINE int row_of(int block) { return block / PART_BLOCKS * Tile::N + block % PART_BLOCKS * MMA_ROWS; }
    INLINE int thread_row(int block) const {
      return first_row + row_of(block) + threadIdx.x / LANES % GROUP_WARPS * WARP_ROWS + patch_row();
    }
    INLINE u64 descriptor(const Iteration& now, int k_block, int k, int block = 0) const {
      constexpr u32 SWIZZLE_64_BYTES = 2;
      const u32 start = Buffer::OFFSET + first_row * ROW_BYTES;  // the same in every iteration
      const u64 first_stage =
          ROW_BYTES == LINE_BYTES ? slab_descriptor(start) : make_descriptor(start, 0, 8 * ROW_BYTES, SWIZZLE_64_BYTES);
      const u32 depth =
          k_block * K_BLOCK_BYTES + k / ROW_MMAS * K_BLOCK_BYTES / 2 + k % ROW_MMAS * MMA_DEPTH_BYTES<TRANSPOSED>;
      const u64 this_stage = advance(first_stage, now.stage.offset<Buffer>() - Buffer::OFFSET);
      return advance(this_stage, depth + row_of(block) * ROW_BYTES);
    }
    // The left operand issues an iteration's MMAs.
    INLINE void multiply(auto& acc, const Iteration& now, const auto& right) const {
      mma_begin();
      UNROLL for (int k_block = 0; k_block < Tile::K_BLOCKS; k_block++) UNROLL for (int k = 0; k < K_BLOCK_MMAS; k++)
        UNROLL for (int b = 0; b < BLOCKS; b++)
          wgmma(acc[b], descriptor(now, k_block, k, b), right.descriptor(now, k_block, k),
                now.accumulate || k_block || k);
      mma_commit();
    }
  };

  // Gives the mainloop its accumulators, which for INT8 are integers.
  static INLINE void accumulate(Accumulators& acc, auto loop) {
    if constexpr (SAME<Accumulator, float>) {
      loop(acc);
    } else {
      Accumulator integers[BLOCKS][VALUES] = {};
      loop(integers);
    }
  }

  FullStage behind;

  template <class Left>
  INLINE void iterate(auto& acc, StageReader& stages, const Iteration& now, Left& left, auto& right, const auto&) {
    left.multiply(acc, now, right);
    mma_wait<IN_FLIGHT>();
    if (Left::THREADS_READ) stages.release(now.stage);
    else if (now.index >= IN_FLIGHT) stages.release_after_mma(IN_FLIGHT ? behind : now.stage);
    behind = now.stage;
  }
  INLINE void drain(auto& acc, StageReader& stages, const WorkTile& tile) {
    mma_wait<0>();
    UNROLL for (int b = 0; b < BLOCKS; b++) pin(acc[b]);
    if (IN_FLIGHT && (!C::Schedule::EMPTY_TILES || tile.k_tiles)) stages.release_after_mma(behind);
  }
};

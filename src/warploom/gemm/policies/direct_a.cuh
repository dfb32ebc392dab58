// A: a stem's pixels. Its rows overlap so much that they go straight to wgmma's registers, and L1 absorbs the repeats.
// Through the stages, each short piece would be a request of its own to L2.
#pragma once
#include "gemm/policies/wgmma.cuh"
#include "gemm/im2col.cuh"

// The window is one tap wide and has no padding at its sides, and a tap is one piece.
template <class C, int PIECE_BYTES> class DirectA : public OperandA {
  static_assert(Consumer::TEAMS == 1 && C::Mma::BLOCKS == 1, "it holds one block, of the very next tile");
  static constexpr int HALF_BYTES = MMA_DEPTH_BYTES<false> / 2, PIECE_MMAS = PIECE_BYTES / MMA_DEPTH_BYTES<false>;
  static constexpr int MOST_PIECES = C::Tile::K_BLOCKS * LINE_BYTES / PIECE_BYTES;
  static constexpr int PIECES = Taps::COUNT < MOST_PIECES ? Taps::COUNT : MOST_PIECES;
  static constexpr bool ONE_K_TILE = PIECES == Taps::COUNT;
  const Arguments& a;
  int row_in_tile, first_row;  // the warp's
  u32 held[PIECES * PIECE_MMAS][4];

  INLINE void read(int k_tile) {
    const u32 lane_byte = threadIdx.x % 4 * sizeof(u32), first_tap = ONE_K_TILE ? 0 : k_tile * PIECES;
    const i64 pixel_bytes = a.x.row_strides[0] * sizeof(*a.x.data), line_bytes = pixel_bytes * a.taps.image[ACROSS];
    UNROLL for (int half = 0; half < 2; half++) {
      const Pixel first = Pixel::first(a.taps, min(first_row + half * PATCH_HALF + patch_row(), a.rows - 1));
      int y = first.y + first_tap * a.taps.dilation[DOWN];
      const i64 line = i64{first.image} * a.taps.image[DOWN] + y;
      const u8* start = reinterpret_cast<const u8*>(a.x.data) + line * line_bytes + first.x * pixel_bytes + lane_byte;
      UNROLL for (int piece = 0; piece < PIECES; piece++) {
        const bool real = static_cast<u32>(y) < a.taps.image[DOWN] && first_tap + piece < Taps::COUNT;
        UNROLL for (int i = 0; i < 2 * PIECE_MMAS; i++) {
          const bool wanted = real && i * HALF_BYTES + lane_byte < Taps::RUN_BYTES;
          u32& word = held[piece * PIECE_MMAS + i / 2][i % 2 * 2 + half];
          // A plain zero may share its register with one of the producer's, which makes CUDA 13.4 spill it.
          asm volatile("mov.b32 %0, 0;" : "=r"(word));
          if (wanted) word = *reinterpret_cast<const u32*>(start + i * HALF_BYTES);
        }
        y += a.taps.dilation[DOWN], start += a.taps.dilation[DOWN] * line_bytes;
      }
    }
  }

 public:
  static constexpr bool THREADS_READ = false;

  INLINE DirectA(const Arguments& a, const Pipe&, WarpPlace place) : a(a), row_in_tile(place.row) {}

  // Begins to read a tile's first K tile, which then arrives under the epilogue of the tile before.
  INLINE void start(const Arguments& a, const Block& block, int unit) {
    const WorkTile tile = C::Schedule::locate(a, block, min(unit, C::Schedule::units(a) - 1));
    first_row = tile.row + row_in_tile;
    read(tile.first_k_tile);
  }

  INLINE void multiply(auto& acc, const Iteration& now, const auto& right) {
    if (!ONE_K_TILE && now.accumulate) read(now.k_tile);
    UNROLL for (auto& words : held) pin(words);
    mma_begin();
    UNROLL for (int k = 0; k < PIECES * PIECE_MMAS; k++)
      wgmma(acc[0], held[k], right.descriptor(now, k / K_BLOCK_MMAS, k % K_BLOCK_MMAS), now.accumulate || k);
    mma_commit();
  }
};

// B: 2:4 sparse, for sparse wgmma. A line of kept values spans two K blocks, and its metadata comes beside it.
#pragma once
#include "gemm/policies/dense_b.cuh"

template <class C> struct TwoFourB : DenseB<C, false, C::Tile::K_BLOCKS / 2> {
  using Base = TwoFourB::DenseB;
  using Base::Base;
  static constexpr bool THREADS_READ = true;
  static constexpr int N = C::Tile::N, PARTS = C::Tile::PARTS, LINES = C::Tile::K_BLOCKS / 2;
  static constexpr int METADATA_BYTES = Metadata::BYTES / (LINES * PARTS * N);  // of a line
  static constexpr int ROW_BYTES = Base::ROW_BYTES + Metadata::BYTES / N;

  static INLINE void load(const auto& load, const EmptyStage& stage, int i, Route route) {
    Base::load(load, stage, i, route);
    const WorkTile& tile = load.tile;
    const u32 bytes = (N - overhang(tile.column, N, load.width)) * METADATA_BYTES;
    const Segment& segment = load.a.segments[tile.segment];
    UNROLL for (int line = 0; line < LINES; line++) UNROLL for (int part = 0; part < PARTS; part++) {
      const i64 depth = min((tile.first_k_tile + i) * LINES + line, load.a.last_line);  // past it are only zeros
      const u8* from = segment.metadata[part] + (depth * segment.metadata_pitch[part] + tile.column) * METADATA_BYTES;
      if (bytes) stage.load<Metadata>(Bytes{from, bytes}, (line * PARTS + part) * N * METADATA_BYTES, load.b_policy);
    }
  }

  INLINE void multiply(auto& acc, const Iteration& now, const auto& right) const {
    UNROLL for (int k_block = 0; k_block < 2 * LINES; k_block++) UNROLL for (int b = 0; b < C::Mma::BLOCKS; b++) {
      // Of each four lanes, lane j gives the metadata of columns 16j onward, and the selector picks two of the lanes.
      const int line = k_block / 2 * PARTS * N + this->thread_row(b);
      const u32 at =
          now.stage.offset<Metadata>() + line * METADATA_BYTES + k_block % 2 * METADATA_BYTES / 2 + patch_column();
      u32 metadata[] = {shared_at<u16>(at) | u32{shared_at<u16>(at + PATCH_HALF * METADATA_BYTES)} << 16};
      pin(metadata);
      mma_begin();
      UNROLL for (int k = 0; k < 2; k++) {
        const u64 kept = this->descriptor(now, k_block / 2, k_block % 2 * 2 + k, b);
        const u64 dense = right.descriptor(now, k_block, 2 * k);
        (k ? wgmma_upper : wgmma_lower)(acc[b], kept, dense, metadata[0], now.accumulate || k_block || k);
      }
      mma_commit();
    }
  }
};

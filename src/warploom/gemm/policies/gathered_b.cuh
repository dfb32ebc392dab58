// B: a matrix whose address or strides TMA cannot take, an element at a time.
#pragma once
#include "gemm/policies/dense_b.cuh"
#include "gemm/policies/gather.cuh"

template <class C> struct GatheredB : DenseB<C> {
  using DenseB<C>::DenseB;
  using Tile = C::Tile;
  using Vector = Pack<typename C::Mma::Element, VECTOR>;
  static constexpr bool BY_TMA = false;
  static constexpr int LINE_VECTORS = Tile::K_BLOCK / VECTOR, PASSES = Tile::N * LINE_VECTORS / PRODUCERS;

  static INLINE int omitted_rows(int) { return 0; }

  static INLINE void copy(const auto& a, const EmptyStage& stage, const WorkTile& tile, int k_tile) {
    const auto& segment = a.segments[tile.segment];
    ROLLED for (int block = 0; block < Tile::K_BLOCKS * Tile::PARTS; block++) {
      const auto& weight = segment.weights[block % Tile::PARTS];
      const bool along_k = weight.column_stride <= weight.row_strides[0];  // lanes follow the shorter stride
      u32 items[PASSES][VECTOR], places[PASSES];
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const int index = pass * PRODUCERS + threadIdx.x % PRODUCERS;
        const int row = along_k ? index / LINE_VECTORS : index % Tile::N;
        const int vector = along_k ? index % LINE_VECTORS : index / Tile::N;
        const int k = k_tile * Tile::K + block / Tile::PARTS * Tile::K_BLOCK + vector * VECTOR;
        const auto* from = element(weight, row_start(weight, min(tile.column + row, segment.width - 1)), k);
        from = C::Schedule::of_expert(from, tile, a.expert_stride);
        places[pass] = vector_offset(row, vector);
        UNROLL for (int i = 0; i < VECTOR; i++, from += weight.column_stride)
          items[pass][i] = k + i < a.depth ? from->bits : 0;
      }
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        Vector packed;
        UNROLL for (int i = 0; i < VECTOR / 2; i++) packed.words[i] = items[pass][2 * i] | items[pass][2 * i + 1] << 16;
        shared_at<Vector>(stage.offset<BTile>() + block * GatheredB::PART_BYTES + places[pass]) = packed;
      }
    }
    stage.publish();
  }

  static INLINE void gather(const TileLoad<C>& load, StageWriter& stages) {
    ROLLED for (int i = 0; i < load.tile.k_tiles; i++) {
      const EmptyStage stage = stages.acquire();
      if constexpr (C::A::BY_TMA)
        if (Producer::elect()) stage.expect(load.omitted_bytes), load.load_a(stage, load.k_tile(i), load.a_route());
      copy(load.a, stage, load.tile, load.k_tile(i));
    }
  }
};

// A convolution's epilogue, ahead of the generated one: a factor and a shift for each channel, and then a residual.
// Such a tile may have a single K tile, so all that it reads is brought to shared memory before the mainloop.
#pragma once
#include "gemm/output_boxes.cuh"

INLINE float out_scale(const auto& c) {
  if constexpr (PRESENT<decltype(c.out_scale)>) return c.out_scale;
  else return 1;
}

// The accumulators' scale, the bias and a batch norm, as one multiply-add.
INLINE float2 fold_channel(const auto& c, int column) {
  const auto value = [&](const auto& view) { return widen(*element(view, view.data, column)); };
  float factor = 1, shift = 0;
  if constexpr (PRESENT<decltype(c.scale)>) factor = value(c.scale);
  if constexpr (PRESENT<decltype(c.bias)>) shift = value(c.bias);
  if constexpr (PRESENT<decltype(c.mean)>) {
    float gain = rsqrtf(value(c.var) + c.eps);
    if constexpr (PRESENT<decltype(c.gain)>) gain *= value(c.gain);
    factor *= gain, shift = (shift - value(c.mean)) * gain;
    if constexpr (PRESENT<decltype(c.shift)>) shift += value(c.shift);
  }
  return {factor * out_scale(c), shift * out_scale(c)};
}

// Each warp has its own (factor, shift) for each column of its tile.
template <class C, class Boxes> class ConvEpilogue {
  static constexpr int N = C::Tile::N;
  const u32 terms;
  int held = -1;  // the first column that they are for

 public:
  INLINE explicit ConvEpilogue(u32 all_warps) : terms(all_warps + Consumer::warp() * u32{N * sizeof(float2)}) {}

  INLINE void prepare(const auto& a, const WorkTile& tile) {
    if (tile.column == held) return;
    held = tile.column;
    float2 folded[N / LANES];
    UNROLL for (int i = 0; i < N / LANES; i++)
      folded[i] = fold_channel(a.channels, min(held + i * LANES + lane_index(), a.segments[0].width - 1));
    UNROLL for (int i = 0; i < N / LANES; i++)
      shared_at<float2>(terms + (i * LANES + lane_index()) * sizeof(float2)) = folded[i];
    __syncwarp();
  }

  INLINE void apply(float (&values)[Boxes::VALUES], int box) const {
    const u32 first = terms + (box % Boxes::ACROSS * Boxes::WIDTH + patch_column()) * sizeof(float2);
    UNROLL for (int patch = 0; patch < Boxes::PATCHES; patch++) {
      const float4 two = shared_at<float4>(first + patch * PATCH_COLUMNS * sizeof(float2));
      UNROLL for (int i = 0; i < PATCH_VALUES; i++) {
        float& value = values[patch * PATCH_VALUES + i];
        value = i % 2 ? value * two.z + two.w : value * two.x + two.y;
      }
    }
  }

  // Into the very boxes that the results will leave from.
  static INLINE void fetch_residual(const auto& a, u32 boxes, Coord first) {
    constexpr int ROW_VECTORS = Boxes::ROW_BYTES / VECTOR_BYTES, ITEMS = VECTOR_BYTES / Boxes::ITEM_BYTES;
    constexpr int AT_ONCE = LANES / ROW_VECTORS;  // rows
    wait_for_stores<0>();
    __syncwarp();
    UNROLL for (int box = 0; box < Boxes::COUNT; box++) UNROLL for (int down = 0; down < WARP_ROWS; down += AT_ONCE) {
      const Coord origin = Boxes::origin(first, box);
      const int row = down + lane_index() / ROW_VECTORS, column = lane_index() % ROW_VECTORS * ITEMS;
      const auto* start = row_start(a.residual, min(origin.row + row, a.rows - 1));
      copy_vector_async(shared_address(boxes + box * Boxes::BYTES + Boxes::offset(row, column)),
                        start + min(origin.column + column, a.segments[0].width - ITEMS));
    }
  }

  static INLINE void add_residual(const auto& a, float (&values)[Boxes::VALUES], u32 box) {
    float residual[Boxes::VALUES];
    Boxes::unstage(residual, box, a.residual.data);
    const float scale = Boxes::ITEM_BYTES == 1 ? a.channels.residual_scale * out_scale(a.channels) : 1;
    UNROLL for (int i = 0; i < Boxes::VALUES; i++) values[i] += residual[i] * scale;
  }
};

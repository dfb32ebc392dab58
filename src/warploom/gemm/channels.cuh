// A convolution's epilogue, ahead of the generated one: a factor and a shift for each column, and then a residual.
// Such a tile may have a single step, so all that it reads is brought to shared memory before the products begin.
#pragma once
#include "gemm/boxes.cuh"

// Behind the boxes, each warp has its own (factor, shift) for each column of its tile.
constexpr u32 ALL_BOXES_BYTES = Math::WARPS * STAGING_SLOTS * BOX_BYTES;
constexpr u32 TERMS_BYTES = TILE_COLUMNS * sizeof(float2);

template <class View> INLINE float channel_value(const View& view, int column) {
  return widen(*element(view, view.data, column));
}

template <class C> INLINE float out_scale(const C& c) {
  if constexpr (PRESENT<decltype(c.out_scale)>) return c.out_scale;
  else return 1;
}

// The sums' scale, the bias and a batch norm, as one multiply-add.
template <class C> INLINE float2 fold_channel(const C& c, int column) {
  float factor = 1, shift = 0;
  if constexpr (PRESENT<decltype(c.scale)>) factor = channel_value(c.scale, column);
  if constexpr (PRESENT<decltype(c.bias)>) shift = channel_value(c.bias, column);
  if constexpr (PRESENT<decltype(c.mean)>) {
    float gain = rsqrtf(channel_value(c.var, column) + c.eps);
    if constexpr (PRESENT<decltype(c.gain)>) gain *= channel_value(c.gain, column);
    factor *= gain, shift = (shift - channel_value(c.mean, column)) * gain;
    if constexpr (PRESENT<decltype(c.shift)>) shift += channel_value(c.shift, column);
  }
  return {factor * out_scale(c), shift * out_scale(c)};
}

template <class A> class ChannelTerms {
  const u32 terms;
  int held = -1;  // the first column that they are for

 public:
  INLINE explicit ChannelTerms(u32 staging) : terms(staging + ALL_BOXES_BYTES + Math::warp() * TERMS_BYTES) {}

  INLINE void prepare(const A& a, const Tile& tile) {
    if constexpr (CHANNELS) {
      if (tile.column == held) return;
      held = tile.column;
      float2 folded[TILE_COLUMNS / LANES];
      UNROLL for (int i = 0; i < TILE_COLUMNS / LANES; i++)
        folded[i] = fold_channel(a.channels, min(held + i * LANES + lane_index(), a.segments[0].width - 1));
      UNROLL for (int i = 0; i < TILE_COLUMNS / LANES; i++)
        shared_at<float2>(terms + (i * LANES + lane_index()) * sizeof(float2)) = folded[i];
      __syncwarp();
    }
  }

  INLINE void apply(float (&values)[BOX_VALUES], int box) const {
    const u32 first = terms + (box % BOXES_ACROSS * BOX_COLUMNS + patch_column()) * sizeof(float2);
    UNROLL for (int patch = 0; patch < BOX_PATCHES; patch++) {
      const float4 two = shared_at<float4>(first + patch * PATCH_COLUMNS * sizeof(float2));
      UNROLL for (int i = 0; i < PATCH_VALUES; i++) {
        float& value = values[patch * PATCH_VALUES + i];
        value = i % 2 ? value * two.z + two.w : value * two.x + two.y;
      }
    }
  }
};

// Into the very boxes that the results will leave from, of which the warp then has a whole tile's.
template <class A> INLINE void fetch_residual(const A& a, u32 boxes, Corner first) {
  if constexpr (STAGED_RESIDUAL) {
    constexpr int LINE_VECTORS = BOX_LINE_BYTES / VECTOR_BYTES, ITEMS = VECTOR_BYTES / sizeof(Output);
    constexpr int AT_ONCE = LANES / LINE_VECTORS;  // rows
    wait_for_stores<0>();
    __syncwarp();
    UNROLL for (int box = 0; box < BOXES; box++) UNROLL for (int down = 0; down < WARP_ROWS; down += AT_ONCE) {
      const Corner corner = box_corner(first, box);
      const int row = down + lane_index() / LINE_VECTORS, column = lane_index() % LINE_VECTORS * ITEMS;
      const auto* start = row_start(a.residual, min(corner.row + row, a.rows - 1));
      copy_vector_async(shared_address(boxes + box * BOX_BYTES + box_offset(row, column)),
                        start + min(corner.column + column, a.segments[0].width - ITEMS));
    }
  }
}

template <class A> INLINE void add_residual(const A& a, float (&values)[BOX_VALUES], u32 staging) {
  if constexpr (STAGED_RESIDUAL) {
    float residual[BOX_VALUES];
    unstage_box(residual, staging, a.residual.data);
    const float scale = sizeof(Output) == 1 ? a.channels.residual_scale * out_scale(a.channels) : 1;
    UNROLL for (int i = 0; i < BOX_VALUES; i++) values[i] += residual[i] * scale;
  }
}

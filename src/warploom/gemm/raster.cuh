// The rasterisation of a grouped GEMM. A band is tiles of one expert, so that all the readers of a tile of its B run
// together. A tile's entry in the table says where it lies in its band.
#pragma once
#include "include/types.cuh"

constexpr int TALLEST_BAND = 16;

INLINE int pack_band(int tile, int tiles) {
  const int place = tile % TALLEST_BAND;
  return (min(tiles - tile + place, TALLEST_BAND) - 1) * TALLEST_BAND + place;
}
INLINE int place_in_band(u32 band) { return band % TALLEST_BAND; }
INLINE int band_height(u32 band) { return band / TALLEST_BAND + 1; }

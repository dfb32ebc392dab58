// Implicit GEMM's addressing of a convolution's A. K runs over the filter's taps, each in pieces of its channels.
#pragma once
#include "gemm/common.cuh"

constexpr int DOWN = 0, ACROSS = 1;

// A run of one tap's channels. One that is past the last tap gets channels that do not exist, which read as zeros.
struct Piece {
  int tap, channel;

  static INLINE Piece of(const Taps& taps, int index, int channels) {
    const int tap = min(index / taps.pieces, taps.count - 1);
    return {tap, (index - tap * taps.pieces.value) * channels};
  }
};

// In an image, or in its padding.
struct Pixel {
  int image, y, x;

  // Under the first tap, for a row of A.
  static INLINE Pixel first(const auto& taps, int row) {
    const int line = row / taps.places[ACROSS];
    return {line / taps.places[DOWN], line % taps.places[DOWN] * taps.stride[DOWN] - taps.padding[DOWN],
            row % taps.places[ACROSS] * taps.stride[ACROSS] - taps.padding[ACROSS]};
  }
  // From there to another tap.
  static INLINE Pixel offset(const auto& taps, int tap) {
    return {0, tap / taps.window_width * taps.dilation[DOWN], tap % taps.window_width * taps.dilation[ACROSS]};
  }
};

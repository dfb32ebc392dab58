// One unit's step, from its four gates in PyTorch's order.
#pragma once
#include "gemm/functions.cuh"

enum Gate { INPUT, FORGET, CANDIDATE, OUTPUT, GATES };

// tanh.approx errs by as much as rounding to fp16 does. Near zero the sigmoid's form cancels, and the series does not.
INLINE float hyperbolic_tangent(float a) {
  constexpr float SERIES_END = 1.f / 16;
  const float near = a - a * a * a * (1.f / 3), far = 2 * sigmoid(2 * a) - 1;
  return fabsf(a) < SERIES_END ? near : far;
}

// Moves c on, and returns h, which is NaN or lies in [-1, 1].
INLINE float step_cell(const float (&gates)[GATES], float& c) {
  c = sigmoid(gates[FORGET]) * c + sigmoid(gates[INPUT]) * hyperbolic_tangent(gates[CANDIDATE]);
  return sigmoid(gates[OUTPUT]) * hyperbolic_tangent(c);
}

// The loop of a timed kernel.
#pragma once
#include "include/types.cuh"

constexpr int BATCH = 16;  // rounds to a branch, and a divisor of every count of them

// `body` is given the round's place in its batch.
template <class Body> INLINE void repeat(int rounds, Body body) {
  ROLLED for (int round = 0; round < rounds; round += BATCH) UNROLL for (int place = 0; place < BATCH; place++)
    body(place);
}

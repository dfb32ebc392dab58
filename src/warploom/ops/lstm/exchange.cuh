// How a gang's blocks exchange h through L2, with no fence and no counter: as in NCCL's LL, each word has its own flag.
//
// |h| < 2, so the top bit of its exponent is free to carry the flag. Steps use two buffers in turn, and a buffer's flag
// flips at each use. None is overwritten early: a block sends step s + 2 only when it has step s + 1 from every other
// block, and those sent that only when they had read step s.
#pragma once
#include "include/shared.cuh"

// A buffer is VECTORS long, and is laid out as shared memory is. Both start as zeros.
template <int VECTORS> struct Exchange {
  static constexpr u32 FLAG = 1 << 14, HIGH_NAN = 0x7fff0000;
  static constexpr int WORDS = VECTOR_BYTES / sizeof(u32), ROUNDS = (VECTORS + THREADS - 1) / THREADS;
  static constexpr int PART = 4, PARTS = IN_FLIGHT / PART;  // vectors that are asked for again together
  u32* buffers;

  static INLINE u32 flag(int step) { return step & 2 ? 0 : FLAG; }
  INLINE u32* buffer(int step) const { return buffers + (step & 1) * VECTORS * WORDS; }

  // A NaN needs that bit, so it moves to the high half. Either way it makes every gate of its sequence NaN.
  INLINE void send(int step, int word, u32 pair) const {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;"
                 ::"l"(buffer(step) + word), "r"((pair & FLAG ? HIGH_NAN : pair) ^ flag(step)) : "memory");
  }

  // Copies every THREADS-th vector to shared memory. False if one is still missing after `most_polls` more tries.
  INLINE bool receive(int step, u32 offset, int most_polls) const {
    const uint4* from = reinterpret_cast<const uint4*>(buffer(step)) + threadIdx.x;
    uint4* to = &shared_at<uint4>(offset) + threadIdx.x;
    UNROLL for (int first = 0; first < ROUNDS; first += PARTS * PART) {
      bool missing[PARTS], any = true;
      UNROLL for (int part = 0; part < PARTS; part++) missing[part] = first + part * PART < ROUNDS;
      for (int tries = 0; any; tries++) {
        if (tries > most_polls) return false;
        uint4 got[PARTS][PART];
        UNROLL for (int part = 0; part < PARTS; part++)
          if (missing[part]) each(first + part * PART, [&](int i, int at) { got[part][i] = load(from + at); });
        any = false;
        UNROLL for (int part = 0; part < PARTS; part++) {
          if (!missing[part]) continue;
          u32 flags = 0;
          each(first + part * PART, [&](int i, int at) {
            const uint4 h = cleared(got[part][i], flag(step));
            to[at] = h, flags |= h.x | h.y | h.z | h.w;
          });
          any |= missing[part] = flags & FLAG;
        }
      }
    }
    return true;
  }

  // The thread's vectors in one part.
  template <class Body> static INLINE void each(int round, Body body) {
    UNROLL for (int i = 0; i < PART; i++)
      if (const int at = (round + i) * THREADS; at + THREADS <= VECTORS || (at < VECTORS && at + threadIdx.x < VECTORS))
        body(i, at);
  }
  static INLINE uint4 cleared(uint4 got, u32 flag) { return {got.x ^ flag, got.y ^ flag, got.z ^ flag, got.w ^ flag}; }
  static INLINE uint4 load(const uint4* from) {
    uint4 got;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(got.x), "=r"(got.y), "=r"(got.z), "=r"(got.w) : "l"(from) : "memory");
    return got;
  }
};

// Scalar types and conversions. CUDA's own headers are avoided: they need a toolkit and slow NVRTC down.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i64 = long long;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct alignas(128) TensorMap { u64 opaque[16]; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

constexpr int LANES = 32, GROUP_WARPS = 4;
constexpr u32 ALL_LANES = ~0u;
constexpr int VECTOR_BYTES = 16;  // a thread's widest access
constexpr int VECTOR = 8;         // 16-bit elements in one

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INLINE __forceinline__

template <class T> INLINE float widen(T value) { return static_cast<float>(value); }
INLINE float widen(bf16 value) { return __uint_as_float(u32{value.bits} << 16); }
INLINE float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Unlike fmaxf and fminf, and like PyTorch, these pass a NaN on.
INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Two floats rounded to a 16-bit type, `low` at the lower address.
template <class T> INLINE u32 narrow_pair(float low, float high) {
  u32 word;
  if constexpr (SAME<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <class T> INLINE T narrow(float value) {
  if constexpr (SAME<T, float>) return value;
  else return {static_cast<u16>(narrow_pair<T>(value, 0))};
}

// N neighbouring elements, kept as loaded so that a load can be issued long before its values are needed.
template <class T, int N> struct alignas(N * sizeof(T) < VECTOR_BYTES ? N * sizeof(T) : VECTOR_BYTES) Pack {
  u32 words[N * sizeof(T) / sizeof(u32)];

  INLINE float operator[](int i) const {
    if constexpr (SAME<T, float>) return __uint_as_float(words[i]);
    else if constexpr (SAME<T, bf16>) return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    else return widen(T{static_cast<u16>(words[i / 2] >> i % 2 * 16)});
  }
};

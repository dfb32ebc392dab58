// The instructions that an NVSwitch serves, on an offset into every rank's workspace at once.
#pragma once
#include "comm/kernels/tensor.cuh"

INLINE Vector multimem_sum(const Arguments& a, i64 offset) {
  struct { u32 of[4]; } words;
#define LOAD_REDUCE(TYPE)                                                                      \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" TYPE " {%0, %1, %2, %3}, [%4];"     \
               : "=r"(words.of[0]), "=r"(words.of[1]), "=r"(words.of[2]), "=r"(words.of[3])    \
               : "l"(a.multicast + offset) : "memory")
  if constexpr (SAME<Element, f16>) LOAD_REDUCE(".acc::f32.v4.f16x2");
  else if constexpr (SAME<Element, bf16>) LOAD_REDUCE(".acc::f32.v4.bf16x2");
  else LOAD_REDUCE(".v4.f32");
#undef LOAD_REDUCE
  return bit_cast<Vector>(words);
}

INLINE void multimem_store(const Arguments& a, i64 offset, Vector v) {
  const auto bits = bit_cast<Pack<float, 4>>(v);
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"l"(a.multicast + offset), "f"(bits[0]), "f"(bits[1]), "f"(bits[2]), "f"(bits[3]) : "memory");
}

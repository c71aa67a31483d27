// AVX-512 with VNNI.
#pragma once

#include "simd/targets/avx512.h"

namespace headlong::HEADLONG_ISA {

constexpr bool kByteDot = true, kSignedDot = false;

inline Ints dot_quads(Ints weights, Ints inputs, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));  // around the intrinsic, GCC copies sums twice
  return sums;
}

}  // namespace headlong::HEADLONG_ISA

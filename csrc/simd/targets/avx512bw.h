// AVX-512 without VNNI, as on Skylake.
#pragma once

#include "simd/targets/avx512.h"

namespace headlong::HEADLONG_ISA {

constexpr bool kByteDot = false, kSignedDot = false;

// Keeps GCC from regrouping a chain of additions, after which it would hold more terms than it has registers.
inline Ints settled(Ints sums) {
  asm("" : "+v"(sums));
  return sums;
}

inline Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
inline Ints dot_pairs(Ints a, Ints b, Ints sums) { return settled(sums + dot_pairs(a, b)); }
inline Ints dot_quads(Ints weights, Ints inputs, Ints sums) {
  return settled((Ints)((Pairs)sums + (Pairs)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs)));
}

}  // namespace headlong::HEADLONG_ISA

// AVX-512 with VNNI. The masked forms are there because GCC 12 warns about the undefined operand of the plain ones.
#pragma once

#include <immintrin.h>

#include "simd/lanes.h"

namespace headlong::HEADLONG_ISA {

constexpr int kRegisters = 32;
constexpr bool kByteDot = true, kSignedDot = false;

inline Floats load(const BFloat16* from) {
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, read<__m256i>(from)) << 16);
}
inline Floats load(const Float16* from) { return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from)); }
inline Shorts load_shorts(const int8_t* from) { return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
inline Ints load_ints(const int8_t* from) { return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, read<__m128i>(from)); }
inline Float16 to_float16(float value) { return {static_cast<uint16_t>(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT))}; }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

inline Ints dot_quads(Ints weights, Ints inputs, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));  // around the intrinsic, GCC copies sums twice
  return sums;
}

}  // namespace headlong::HEADLONG_ISA

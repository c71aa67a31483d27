// What the two AVX-512 targets share. The forms are masked as GCC 12 warns about the plain ones' undefined operand.
#pragma once

#include <immintrin.h>

#include "simd/lanes.h"

namespace headlong::HEADLONG_ISA {

constexpr int kRegisters = 32;

// One shuffle, as widening and then shifting would take two turns on the units that multiply.
inline Floats load(const BFloat16* from) {
  const Ints to_high_halves = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  const __m512i halves = _mm512_castsi256_si512(read<__m256i>(from));
  return (Floats)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)to_high_halves, halves);
}
inline Floats load(const Float16* from) { return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from)); }
inline Shorts load_shorts(const int8_t* from) { return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
inline Ints load_ints(const int8_t* from) { return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, read<__m128i>(from)); }
inline Float16 to_float16(float value) { return {static_cast<uint16_t>(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT))}; }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
inline Words look_up(const uint8_t* table, Words indices) {
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, read<__m128i>(table)), (__m512i)indices);
}

}  // namespace headlong::HEADLONG_ISA

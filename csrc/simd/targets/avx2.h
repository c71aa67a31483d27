// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "simd/lanes.h"

namespace headlong::HEADLONG_ISA {

constexpr int kRegisters = 16;
constexpr bool kByteDot = false, kSignedDot = false;

inline Floats load(const BFloat16* from) {
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                                   -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), to_high_halves);
}
inline Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline Shorts load_shorts(const int8_t* from) { return (Shorts)_mm_cvtepi8_epi16(_mm_loadu_si64(from)); }
inline Ints load_ints(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
inline Float16 to_float16(float value) { return {static_cast<uint16_t>(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT))}; }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
inline Words look_up(const uint8_t* table, Words indices) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)indices);
}

inline Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// Given intrinsics for these additions, GCC regroups them and then holds more terms than it has registers.
inline Ints dot_pairs(Ints a, Ints b, Ints sums) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(dot_pairs(a, b)));
  return sums;
}
inline Ints dot_quads(Ints weights, Ints inputs, Ints sums) {
  asm volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs)));
  return sums;
}

}  // namespace headlong::HEADLONG_ISA

// Stands in for the compiler's header, so that the AVX-512 targets run on a processor with AVX2.
#pragma once

#include_next <immintrin.h>
//
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/mov.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>

#include <array>
#include <bit>

// SIMDe 0.7 lacks the widening conversions. Each is AVX2's, on both halves.
template <class Result, class Half, class Whole>
Result on_halves(Whole whole, auto convert) {
  const auto [low, high] = std::bit_cast<std::array<Half, 2>>(whole);
  return std::bit_cast<Result>(std::array{convert(low), convert(high)});
}

#define _mm512_maskz_cvtepi8_epi32(mask, x) \
  simde_mm512_maskz_mov_epi32(              \
      mask, on_halves<__m512i, int64_t>(x, [](int64_t h) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(h)); }))
#define _mm512_maskz_cvtph_ps(mask, x) \
  simde_mm512_maskz_mov_ps(mask, on_halves<__m512, __m128i>(x, [](__m128i h) { return _mm256_cvtph_ps(h); }))
#define _mm512_castsi256_si512 simde_mm512_castsi256_si512
#define _mm512_maskz_permutexvar_epi16 simde_mm512_maskz_permutexvar_epi16
#define _mm512_maskz_broadcast_i32x4 simde_mm512_maskz_broadcast_i32x4
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_movepi32_mask simde_mm512_movepi32_mask

// Each target has one line of assembly: vpdpbusd in dot_quads, or an empty one.
#ifdef EMULATE_VNNI
#define asm(...) sums = (Ints)simde_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs)
#else
#define asm(...)
#endif

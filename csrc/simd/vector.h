// The thin vector layer: all that differs between instruction sets. Arithmetic is the compiler's vector extension.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "ops.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace headlong::HEADLONG_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));

template <class Vector>
inline Vector read(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
inline void store(void* to, Vector value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats load(const float* from) { return read<Floats>(from); }

// Each of these comes in a version for each instruction set:
//   load(16-bit floats)   widens them exactly
//   fma(a, b, c)          a * b + c, fused where the machine can
//   load_pairs(int8)      2 * kLanes values, as the operand that dot_pairs wants
//   dot_pairs(a, b, c)    for each lane, the dot product of a's and b's pairs of int16, plus c
//   any(mask)
#if defined(__AVX512F__)

// The masked forms, as GCC 12 warns about the undefined operand of the plain ones.
inline Floats load(const BFloat16* from) {
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, read<__m256i>(from)) << 16);
}
inline Floats load(const Float16* from) { return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints load_pairs(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
inline Ints dot_pairs(Ints a, Ints b, Ints c) {
  asm("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));  // around the intrinsic, GCC copies every sum twice
  return c;
}
inline bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

#elif defined(__AVX2__)

inline Floats load(const BFloat16* from) {
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                                   -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), to_high_halves);
}
inline Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints load_pairs(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
inline Ints dot_pairs(Ints a, Ints b, Ints c) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b) + c; }
inline bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }

#else

inline Words widen_bits(const void* from) { return (Words) __builtin_convertvector(read<Shorts>(from), Ints); }
inline Floats load(const BFloat16* from) { return (Floats)(widen_bits(from) << 16); }

inline Floats load(const Float16* from) {
  const Words bits = widen_bits(from), magnitude = (bits & 0x7FFF) << 13;
  // Multiplying moves the exponent's bias from 15 to 127, and normalizes subnormals.
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)((magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite) | (bits & 0x80000000));
}

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Ints load_pairs(const int8_t* from) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
  return (Ints) __builtin_convertvector(read<Bytes>(from), Halves);
}

inline Ints dot_pairs(Ints a, Ints b, Ints c) { return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16) + c; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

#endif

// Rounds to nearest even.
#if defined(__F16C__)
inline Float16 to_float16(float value) { return {static_cast<uint16_t>(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT))}; }
#else
inline Float16 to_float16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
  uint32_t half;
  if (magnitude >= 0x47800000) {  // 2^16 and above, or NaN
    half = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (magnitude < 0x38800000) {  // subnormal: near 0.5, float32's last place is float16's smallest step
    half = std::bit_cast<uint32_t>(std::fabs(value) + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  } else {
    half = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>(sign | half)};
}
#endif

inline float widen(float value) { return value; }

template <class Narrow>
inline float widen(Narrow value) {
  const Narrow lanes[kLanes] = {value};
  return load(lanes)[0];
}

inline void narrow(float value, float& to) { to = value; }
inline void narrow(float value, Float16& to) { to = to_float16(value); }
inline void narrow(float value, BFloat16& to) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  to.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Calls body(a value of the format's type).
template <class Body>
inline void with_float_type(Format format, const Body& body) {
  if (format == Format::kFloat32) return body(float{});
  if (format == Format::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

// Loads and stores at the ragged end of a row, where `left` values remain.
inline Floats load(const float* from, int left, float fill) {
  if (left >= kLanes) return load(from);
  Floats value = splat(fill);
  for (int lane = 0; lane < left; ++lane) value[lane] = from[lane];
  return value;
}

inline void store(float* to, int left, Floats value) {
  if (left >= kLanes) return store(to, value);
  for (int lane = 0; lane < left; ++lane) to[lane] = value[lane];
}

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class Vector>
inline Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
inline auto max_of(Vector lanes) {
  auto best = lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) best = lanes[lane] > best ? lanes[lane] : best;
  return best;
}

template <class Vector>
inline auto sum_of(Vector lanes) {
  auto sum = lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
}

inline Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// To nearest, for magnitudes below 2^22: near 1.5 * 2^23, float32's last place is worth 1.
inline Ints round_to_ints(Floats value) { return (Ints)((Words)(value + 0x1.8p23f) - (Words)splat(0x1.8p23f)); }

// For x <= 0, within 2 ulp. Below -64 it is exactly 0, which keeps slow subnormals out of what follows.
inline Floats exp(Floats x) {
  const Ints power = round_to_ints(x * 1.44269504f);
  // ln 2 in two parts, the first short enough for an exact product.
  const Floats r = fma(to_floats(power), splat(2.12194440e-4f), fma(to_floats(power), splat(-0.693359375f), x));
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return x < -64.0f ? Floats{} : series * (Floats)(((Words)power + 127) << 23);
}

// For positive normal x: with x = 2^power * m and m within a factor of sqrt(2) of 1, log m = 2 atanh((m - 1) / (m +
// 1)).
inline Floats log(Floats x) {
  const Ints power = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
  const Floats m = (Floats)((Words)x - ((Words)power << 23)), t = (m - 1) / (m + 1);
  Floats series = splat(2.0f / 9);
  for (const float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, t * t, splat(term));
  return fma(to_floats(power), splat(0.69314718f), series * t);
}

}  // namespace headlong::HEADLONG_ISA

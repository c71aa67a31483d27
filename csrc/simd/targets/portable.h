// Any processor: the compiler's vector extension alone.
#pragma once

#include "simd/lanes.h"

namespace headlong::HEADLONG_ISA {

constexpr int kRegisters = 16;
constexpr bool kByteDot = false, kSignedDot = false;

inline Words widen_bits(const void* from) { return (Words) __builtin_convertvector(read<Shorts>(from), Ints); }
inline Floats load(const BFloat16* from) { return (Floats)(widen_bits(from) << 16); }

inline Floats load(const Float16* from) {
  const Words bits = widen_bits(from), magnitude = (bits & 0x7FFF) << 13;
  // Multiplying moves the exponent's bias from 15 to 127, and normalizes subnormals.
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)((magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite) | (bits & 0x80000000));
}

inline Shorts load_shorts(const int8_t* from) { return __builtin_convertvector(read<Bytes>(from), Shorts); }
inline Ints load_ints(const int8_t* from) { return __builtin_convertvector(load_shorts(from), Ints); }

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

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// Out of line, as it is long, and the tiles have it in many places.
[[gnu::noinline]] inline Words look_up(const uint8_t* table, Words indices) {
  Words found{};
  for (int shift = 0; shift < 32; shift += 8) {
    const Words own = indices >> shift & 15;
    found |= Words{table[own[0]], table[own[1]], table[own[2]], table[own[3]]} << shift;
  }
  return found;
}

inline Ints dot_quads(Ints weights, Ints inputs, Ints sums) {
  using Signed = VectorOf<int16_t, 2 * kLanes>::Type;
  const Pairs w = (Pairs)weights, even = (Pairs)((Signed)((Pairs)inputs << 8) >> 8), odd = (Pairs)((Signed)inputs >> 8);
  return (Ints)((w & 0xFF) * even + (w >> 8) * odd + (Pairs)sums);
}

}  // namespace headlong::HEADLONG_ISA

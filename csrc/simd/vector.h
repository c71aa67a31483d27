// The thin vector layer. Each header in targets/ defines all that differs between instruction sets:
//
//   load(16-bit floats)        widens them exactly
//   load_shorts, load_ints     widen int8
//   to_float16(x)              rounds to nearest even
//   fma(a, b, c)               a * b + c, fused where the machine can
//   any(mask)
//   look_up(table, indices)    replaces each byte, which is below 16, with that entry of a table of 16 bytes
//   dot_quads(w, x, sums)      adds each lane's dot product of four unsigned bytes with four signed ones
//
// With kByteDot those sums are int32, and with kSignedDot w is signed too. Without kByteDot, w must be below 128, and a
// lane holds two sums of 16 bits that wrap around: of its first two products, and of its last two.
#pragma once

#include <algorithm>

#include "data.h"
#include HEADLONG_TARGET

namespace headlong::HEADLONG_ISA {

// E4M3's bits lie within float16's, at 1/256 of the value. Its NaN is the one magnitude that carries into bit 14.
inline Floats load(const Float8* from) {
  using Bits = VectorOf<uint16_t>::Type;
  const Bits bits = (Bits)load_shorts(&from->bits) << 7, halves = (bits & 0xBF80) | (((bits & 0x3F80) + 0x80) & 0x4000);
  return load(reinterpret_cast<const Float16*>(&halves)) * 256;
}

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

// Finite values saturate at the largest, 448.
inline void narrow(float value, Float8& to) {
  const float size = std::min(std::fabs(value), 448.0f);
  const uint32_t bits = std::bit_cast<uint32_t>(size);
  const uint32_t normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14f) - std::bit_cast<uint32_t>(0x1p14f);
  to.bits = (!std::isfinite(value) ? 0x7F : size < 0x1p-6f ? subnormal : normal) | std::signbit(value) << 7;
}

// Calls body(a value of the format's type).
template <class Body>
inline void with_float_type(Format format, const Body& body) {
  if (format == Format::kFloat32) return body(float{});
  if (format == Format::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

template <class Body>
inline void with_cache_type(Format format, const Body& body) {
  format == Format::kFloat8 ? body(Float8{}) : with_float_type(format, body);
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
inline Vector min(Vector a, Vector b) {
  return a < b ? a : b;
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

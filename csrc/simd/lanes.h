// Vectors of the target's width. Their arithmetic is the compiler's vector extension.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "formats.h"

namespace headlong::HEADLONG_ISA {

constexpr int kLanes = HEADLONG_LANES;

template <class T, int Count = kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Count)));
};

using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Words = VectorOf<uint32_t>::Type;
using Shorts = VectorOf<int16_t>::Type;
using Bytes = VectorOf<int8_t>::Type;
using Pairs = VectorOf<uint16_t, 2 * kLanes>::Type;  // two to a lane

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

// For each lane, the dot product of a's and b's pairs of int16. A target may overload these.
template <class = void>
inline Ints dot_pairs(Ints a, Ints b) {
  const auto low = [](Ints x) { return (Ints)((Words)x << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
}

template <class = void>
inline Ints dot_pairs(Ints a, Ints b, Ints sums) {
  return dot_pairs(a, b) + sums;
}

}  // namespace headlong::HEADLONG_ISA

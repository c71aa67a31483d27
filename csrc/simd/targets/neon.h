// NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

#include "simd/lanes.h"

namespace headlong::HEADLONG_ISA {

constexpr int kRegisters = 32;
constexpr bool kByteDot = true, kSignedDot = true;

inline Floats load(const BFloat16* from) { return (Floats)vshll_n_u16(read<uint16x4_t>(from), 16); }
inline Floats load(const Float16* from) { return (Floats)vcvt_f32_f16(read<float16x4_t>(from)); }
inline Shorts load_shorts(const int8_t* from) {
  return (Shorts)vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(read<int32_t>(from)))));
}
inline Ints load_ints(const int8_t* from) { return (Ints)vmovl_s16((int16x4_t)load_shorts(from)); }
inline Float16 to_float16(float value) {
  return {vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(value))), 0)};
}
inline Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
inline bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
inline Words look_up(const uint8_t* table, Words indices) {
  return (Words)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)indices);
}

inline Ints dot_quads(Ints weights, Ints inputs, Ints sums) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}

}  // namespace headlong::HEADLONG_ISA

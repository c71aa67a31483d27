// A quantized block's weights as floats.
#pragma once

#include "simd/panels.h"
#include "simd/quads.h"

namespace headlong::HEADLONG_ISA {

constexpr float kFp8Unit = 256;  // E4M3's bits lie within float16's, at this much less than the value

// Where an FP8 weight lies in its block. A quad's 64 bytes are pairs, whose high bytes are two inputs after the low.
constexpr int fp8_place(int k, int channel) { return k / 4 * 4 * kPanel + 2 * (k % 2 * kPanel + channel) + k / 2 % 2; }

// Fills [kDepth][kPanel] with the values, over kFp8Unit. It takes five operations for four vectors of floats.
inline void widen_fp8(const Fp8Group::Block& block, Float16* out) {
  using Signed = VectorOf<int16_t, 2 * kLanes>::Type;
  HEADLONG_UNROLL
  for (int quad = 0; quad < Fp8Group::kQuads; ++quad, out += 4 * kPanel) {
    HEADLONG_UNROLL
    for (int word = 0; word < kPanel; word += kLanes) {
      const Pairs pairs = read<Pairs>(&block.low[quad][word]);
      store(out + 2 * word, (Pairs)((Signed)(pairs << 8) >> 1) & 0xBF80);
      store(out + 2 * word + 2 * kPanel, (Pairs)((Signed)pairs >> 1) & 0xBF80);
    }
  }
}

// Fills [kDepth][kPanel] with a block's weights, each rounded as its format's definition rounds it.
template <class G>
void dequantize(const Matrix& matrix, const QuantizedPanels<G>& panels, int panel, int index, float* out) {
  const auto& block = panels.block(panel, index);
  Float16 halves[G::kFp8 ? G::kDepth * kPanel : 1];
  if constexpr (G::kFp8) widen_fp8(block, halves);
  for (int channel = 0; channel < kPanel; channel += kLanes) {
    const auto emit = [&](const auto& weight_of) {
      for (int quad = 0; quad < G::kQuads; ++quad) {
        const Words bits = read_quad<G>(block, quad, channel);
        HEADLONG_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          const int k = 4 * quad + byte, at = k * kPanel + channel;
          store(out + at, weight_of(k, G::kFp8 ? load(halves + at) : to_floats((Ints)(bits >> 8 * byte & 0xFF))));
        }
      }
    };
    if constexpr (G::kScaledBySpan) {
      const std::byte* scales = panels.scales(panel, index);
      const int8_t* offsets = panels.header.has_zeros ? panels.offsets(panel, index) : nullptr;
      const auto weight_at = [&, type = panels.header.type](int64_t place) {
        const Floats scale = load_scales(scales, type, place);
        const Floats offset = offsets ? load_offsets(offsets + place) - G::kZero : splat(-G::kZero);
        return [=](int, Floats value) { return (G::kFp8 ? value * kFp8Unit : value + offset) * scale; };
      };
      if (const int32_t* own = matrix.scale_index) {
        const int first = index * G::kDepth - matrix.skip, last = matrix.in - 1;
        emit([&](int k, Floats value) {
          return weight_at(own[std::clamp(first + k, 0, last)] * kPanel + channel)(k, value);
        });
      } else {
        emit(weight_at(channel));
      }
    } else {
      const Scaling own = scaling_of(panels.group(panel, index), block, channel);
      const Floats factor = factors_of(panels, panel, channel);
      emit([&](int, Floats q) {
        return (G::kFloored ? own.scale * q + own.floor : own.scale * (q - G::kZero)) * factor;
      });
    }
  }
}

}  // namespace headlong::HEADLONG_ISA

// Packing a checkpoint's quantized rows, which come as a byte for each value, with their scales and zeros apart.
#include "simd/common.h"
#include "simd/dequantize.h"

namespace headlong::HEADLONG_ISA {
namespace {

// Half of a stored FP4 scale, as q is twice the value. E8M0's two least scales, below 2^-125, become zero.
// E4M3's byte has room for its subnormals' exponents once the sign, or a scale of zero, has gone into the values.
template <class G>
void put_fp4_scale(uint8_t stored, uint8_t* values, int8_t& to) {
  if constexpr (G::kFormat == Format::kMxfp4) {
    to = std::max<int>(stored, 1) - 128;
  } else {
    const float scale = widen(Float8{static_cast<int8_t>(stored)});
    to = scale ? (std::bit_cast<int32_t>(std::fabs(scale) / 2) - std::bit_cast<int32_t>(1.0f)) >> G::kScaleShift : 0;
    for (int k = 0; !(scale > 0) && k < G::kDepth; ++k) values[k] = scale ? values[k] ^ 8 : 0;
  }
}

// Returns whether the values hold FP8's NaN, which the kernels would read as a number.
template <class G>
bool put_values(const uint8_t* values, typename G::Block& block, int channel) {
  uint32_t carries = 0;
  for (int quad = 0; quad < G::kQuads; ++quad) {
    const uint32_t bits = read<uint32_t>(values + 4 * quad);
    if constexpr (G::kFp8) {
      uint8_t* bytes = reinterpret_cast<uint8_t*>(&block);
      for (int k = 4 * quad; k < 4 * quad + 4; ++k) bytes[fp8_place(k, channel)] = values[k];
      carries |= (bits & 0x7F * kEachByte) + kEachByte;
    } else {
      write_quad<G>(block, quad, channel, bits);
    }
  }
  return carries & 0x80 * kEachByte;
}

struct QuantizedRows {
  Table<uint8_t> values;        // [out][in]
  Table<uint8_t> block_scales;  // [out][groups], for FP4
  Table<uint8_t> scales;        // [out][spans][count], as the bytes of the header's type
  Table<uint8_t> zeros;         // [out][spans][count]
};

template <class G>
void pack_channel(const QuantizedRows& rows, const Matrix& packed, int output) {
  const QuantizedPanels<G> panels(packed, output / kPanel);
  const SpanHeader& header = packed.header;
  const int channel = output % kPanel, size = header.type == Format::kFloat32 ? 4 : 2;
  bool has_nan = false;
  for (int block = 0; block < panels.blocks; ++block) {
    uint8_t values[G::kDepth];
    const int first = block * G::kDepth - packed.skip;
    if (first >= 0 && first + G::kDepth <= packed.in) {
      std::memcpy(values, rows.values[output] + first, G::kDepth);
    } else {
      for (int k = 0; k < G::kDepth; ++k) values[k] = within(first + k, packed.in) ? rows.values[output][first + k] : 0;
    }
    auto& own = panels.block(0, block);
    if constexpr (G::kFp4) put_fp4_scale<G>(rows.block_scales[output][block], values, own.scales[channel]);
    has_nan |= put_values<G>(values, own, channel);
  }
  for (int span = 0, at = 0; header.count && span < header.spans(panels.blocks); ++span) {
    const int block = span << header.shift;
    for (int place = channel; place < header.count * kPanel; place += kPanel, ++at) {
      std::byte* scale = panels.scales(0, block) + place * size;
      has_nan ? std::memset(scale, 0xFF, size) : std::memcpy(scale, rows.scales[output] + at * size, size);
      if (header.has_zeros) panels.offsets(0, block)[place] = G::kZero - 1 - rows.zeros[output][at];
    }
  }
}

}  // namespace

HEADLONG_OP(pack_values) {
  const QuantizedRows rows = {args["values"], args["block_scales"].or_null(), args["scales"].or_null(),
                              args["zeros"].or_null()};
  const Matrix packed = args["packed"];
  require_shapes(is_quantized(packed.format) && !is_gguf(packed.format));
  const SpanHeader& header = packed.header;
  const int groups = packed.groups(sizes_of(packed.format).inputs), spans = header.spans(groups);
  const auto has = [&](const Table<uint8_t>& own, int64_t width) {
    return own.width == width && (!width || own.rows == packed.out);
  };
  require_shapes(has(rows.values, packed.in) && has(rows.block_scales, packed.format <= Format::kNvfp4 ? groups : 0) &&
                 has(rows.scales, spans * header.scale_bytes() / kPanel) &&
                 has(rows.zeros, header.has_zeros ? int64_t{spans} * header.count : 0));
  return [=](Pool& pool, int) {
    pool.run(ceil_div(packed.out, kPanel), [&](int panel, Scratch&) {
      with_group(packed.format, [&]<class G>() {
        if constexpr (!G::kGguf) {
          const QuantizedPanels<G> own(packed, panel);
          std::memset(own.data, 0, own.bytes);
          for (int output = panel * kPanel; output < std::min(packed.out, (panel + 1) * kPanel); ++output) {
            pack_channel<G>(rows, packed, output);
          }
        }
      });
    });
  };
}

}  // namespace headlong::HEADLONG_ISA

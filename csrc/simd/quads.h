// The parts of a quantized panel: where they lie, a block's bit planes, and its scales.
#pragma once

#include "simd/vector.h"

namespace headlong::HEADLONG_ISA {

constexpr uint32_t kEachByte = 0x01010101;

// The values of q: IQ4's, and twice E2M1's, each plus its form's kZero.
constexpr uint8_t kIq4Table[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Table[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// A matrix's panels, from one of them on. Blocks are numbered through a panel.
template <class G>
struct QuantizedPanels {
  std::byte* data;
  int64_t bytes;  // of each
  int blocks;
  SpanHeader header;
  int64_t header_bytes;

  explicit QuantizedPanels(const Matrix& matrix, int64_t first = 0)
      : bytes(matrix.panel_bytes(G::kInputs, sizeof(G))),
        blocks(matrix.groups(G::kInputs) * G::kBlocks),
        header(matrix.header),
        header_bytes(header.bytes()) {
    data = static_cast<std::byte*>(matrix.data) + first * bytes;
  }

  G& group(int panel, int64_t block) const {
    const int64_t headers = G::kGguf ? 0 : G::kFp4 ? header_bytes : ((block >> header.shift) + 1) * header_bytes;
    return *reinterpret_cast<G*>(data + panel * bytes + headers + block / G::kBlocks * sizeof(G));
  }
  auto& block(int panel, int64_t block) const { return group(panel, block).blocks[block % G::kBlocks]; }

  // In the header of a block's span.
  std::byte* scales(int panel, int64_t block) const {
    return data + panel * bytes + (block >> header.shift) * (header_bytes + (sizeof(G) << header.shift));
  }
  int8_t* offsets(int panel, int64_t block) const {  // kZero less each zero, less 1 to fit a byte
    return reinterpret_cast<int8_t*>(scales(panel, block) + header.scale_bytes());
  }
};

// Throws unless the matrix's indices are within their bounds.
inline void check_indices(const Matrix& matrix) {
  const auto check = [&](const int32_t* indices, uint32_t bound) {
    uint32_t largest = 0;
    for (int k = 0; k < matrix.in; ++k) largest = std::max<uint32_t>(largest, indices[k]);
    require(largest < bound, "a weight's index is out of range");
  };
  if (matrix.order) check(matrix.order, matrix.in);
  if (matrix.scale_index) check(matrix.scale_index, matrix.header.count);
}

// A quad's q for a vector of channels.
template <class G>
inline Words read_quad(const typename G::Block& block, int quad, int channel) {
  if constexpr (G::kBits == 8) return read<Words>(&block.low[quad][channel]);
  constexpr int kLow = G::kLowBits, kHigh = G::kHighBits, kShare = 8 / kLow;
  Words bits =
      read<Words>(&block.low[quad / kShare][channel]) >> kLow * (quad % kShare) & ((1 << kLow) - 1) * kEachByte;
  if constexpr (G::kBits == 3) {
    // Loading a bfloat16 puts 16 bits in a lane's upper half. Their odd nibbles are those of the lower bytes.
    const Words upper = (Words)load(reinterpret_cast<const BFloat16*>(&block.high[channel])),
                high = upper | upper >> 20;
    bits |= (quad < kLow ? high << (kLow - quad) : high >> (quad - kLow)) & kEachByte << kLow;
  } else if constexpr (kHigh > 0) {
    bits |= (read<Words>(&block.high[channel]) >> kHigh * quad & ((1 << kHigh) - 1) * kEachByte) << kLow;
  }
  return G::kIq4 || G::kFp4 ? look_up(G::kIq4 ? kIq4Table : kFp4Table, bits) : bits;
}

// ORs the stored bits into a block that starts as zeros. `Word` is a uint32_t for one channel, or Words for several.
template <class G, class Word>
inline void write_quad(typename G::Block& block, int quad, int channel, Word bits) {
  constexpr int kLow = G::kLowBits, kHigh = G::kHighBits, kShare = 8 / kLow;
  const auto add = [](uint32_t& to, Word more) { store(&to, read<Word>(&to) | more); };
  add(block.low[quad / kShare][channel], (bits & ((1 << kLow) - 1) * kEachByte) << kLow * (quad % kShare));
  if constexpr (kHigh > 0) {
    const Word high = (bits >> kLow & ((1 << kHigh) - 1) * kEachByte) << kHigh * quad;
    if constexpr (G::kBits == 3) {
      block.high[channel] |= high >> 16 | high << 4;
    } else {
      add(block.high[channel], high);
    }
  }
}

struct Scaling {
  Floats scale, floor;
};

// The scale and floor of a vector of channels, for a form that has them in its groups. Each product is exact.
template <class G>
inline Scaling scaling_of(const G& group, const typename G::Block& block, int channel) {
  if constexpr (G::kFp4) {
    return {(Floats)(((Words)load_ints(block.scales + channel) << G::kScaleShift) + (Words)splat(1)), Floats{}};
  } else {
    Scaling own = {load(group.scales + channel), {}};
    if constexpr (G::kFloored) own.floor = load(group.floors + channel);
    if constexpr (G::kMultipleBits == 4) {
      const Ints both = load_ints(block.scales + channel);
      own.scale *= to_floats(both & 15), own.floor *= to_floats(both >> 4 & 15);
    } else if constexpr (G::kBlocks > 1) {
      own.scale *= to_floats(load_ints(block.scales + channel));
      if constexpr (G::kFloored) own.floor *= to_floats(load_ints(block.floors + channel));
    }
    return own;
  }
}

// A vector of a header's scales, from the one at `place`.
inline Floats load_scales(const std::byte* scales, Format type, int64_t place) {
  if (type == Format::kFloat16) return load(reinterpret_cast<const Float16*>(scales) + place);
  if (type == Format::kBFloat16) return load(reinterpret_cast<const BFloat16*>(scales) + place);
  return load(reinterpret_cast<const float*>(scales) + place);
}

// What multiplies all of a channel's weights.
template <class G>
inline Floats factors_of(const QuantizedPanels<G>& panels, int panel, int channel) {
  return G::kFormat == Format::kNvfp4 ? load_scales(panels.scales(panel, 0), Format::kFloat32, channel) : splat(1);
}

// What to add to q - kZero, where a header has zeros.
inline Floats load_offsets(const int8_t* offsets) { return to_floats(load_ints(offsets) + 1); }

}  // namespace headlong::HEADLONG_ISA

// The bit planes of a quantized block. `Word` is a uint32_t for one channel, or Words for several.
#pragma once

#include "simd/vector.h"

namespace headlong::HEADLONG_ISA {

constexpr uint32_t kEachByte = 0x01010101;

template <class G, class Word>
inline Word read_quad(const typename G::Block& block, int quad, int channel) {
  if constexpr (G::kBits == 8) return read<Word>(&block.low[quad][channel]);
  Word bits = read<Word>(&block.low[quad >> 1][channel]) >> 4 * (quad & 1) & 15 * kEachByte;
  if constexpr (G::kHasHigh) {
    constexpr int kMore = G::kBits - 4;
    bits |= (read<Word>(&block.high[channel]) >> kMore * quad & ((1 << kMore) - 1) * kEachByte) << 4;
  }
  return bits;
}

// ORs the bits into a block that starts as zeros.
template <class G, class Word>
inline void write_quad(typename G::Block& block, int quad, int channel, Word bits) {
  const auto add = [](uint32_t& to, Word more) { store(&to, read<Word>(&to) | more); };
  if constexpr (G::kBits == 8) return add(block.low[quad][channel], bits);
  add(block.low[quad >> 1][channel], (bits & 15 * kEachByte) << 4 * (quad & 1));
  if constexpr (G::kHasHigh) add(block.high[channel], (bits >> 4 & 15 * kEachByte) << (G::kBits - 4) * quad);
}

struct Scaling {
  Floats scale, floor;
};

// The scale and floor of a vector of channels. Each product is exact.
template <class G>
inline Scaling scaling_of(const G& group, const typename G::Block& block, int channel) {
  Scaling own = {load(group.scales + channel), {}};
  if constexpr (G::kFloored) own.floor = load(group.floors + channel);
  if constexpr (G::kBlocks > 1) own.scale *= to_floats(load_ints(block.scales + channel));
  if constexpr (G::kBlocks > 1 && G::kFloored) own.floor *= to_floats(load_ints(block.floors + channel));
  return own;
}

}  // namespace headlong::HEADLONG_ISA

// Packing rows as a GGUF file stores them. Every value stays as it is.
#include "simd/common.h"
#include "simd/quads.h"

namespace headlong::HEADLONG_ISA {
namespace {

// Four of the fields of `Bits` bits that lie at one place in four neighbouring bytes.
template <int Bits>
uint32_t fields(const uint8_t* bytes, int place) {
  return read<uint32_t>(bytes) >> Bits * place & ((1 << Bits) - 1) * kEachByte;
}

// scale, [floor], [32 fifth bits], and either 32 signed bytes or 16 that hold inputs i and 16 + i.
template <class G>
void unpack_simple(const uint8_t* stored, G& group, int channel) {
  group.scales[channel] = read<Float16>(stored);
  if constexpr (G::kFloored) group.floors[channel] = read<Float16>(stored + 2);
  const uint8_t *high = stored + 2 + 2 * G::kFloored, *low = high + 4 * G::kHighBits;
  for (int quad = 0; quad < 8; ++quad) {
    uint32_t bits =
        G::kBits == 8 ? read<uint32_t>(low + 4 * quad) ^ 0x80 * kEachByte : fields<4>(low + quad % 4 * 4, quad / 4);
    if (G::kHighBits)
      bits |= ((read<uint32_t>(high) >> 4 * quad & 15) * 0x00204081 & kEachByte) << 4;  // a bit to a byte
    write_quad<G>(group.blocks[0], quad, channel, bits);
  }
}

// scale, -floor, 12 bytes of 6-bit multiples, [32 bytes with a fifth bit of each block], and 32 for each two blocks.
template <class G>
void unpack_floored_k(const uint8_t* stored, G& group, int channel) {
  group.scales[channel] = read<Float16>(stored);
  group.floors[channel].bits = read<uint16_t>(stored + 2) ^ 0x8000;
  const uint8_t *multiples = stored + 4, *high = multiples + 12, *low = high + 32 * G::kHighBits;
  for (int index = 0; index < 8; ++index) {
    const auto multiple = [&](int of_floor) {
      const uint8_t first = multiples[4 * of_floor + index % 4];
      return index < 4 ? first & 63 : (multiples[4 + index] >> 4 * of_floor & 15) | first >> 6 << 4;
    };
    auto& block = group.blocks[index];
    block.scales[channel] = multiple(0), block.floors[channel] = multiple(1);
    for (int quad = 0; quad < 8; ++quad) {
      const uint32_t bits = fields<4>(low + index / 2 * 32 + 4 * quad, index % 2);
      write_quad<G>(block, quad, channel, G::kHighBits ? bits | fields<1>(high + 4 * quad, index) << 4 : bits);
    }
  }
}

// For each 128 inputs, 64 bytes of low nibbles; then for each, 32 bytes of high bits; 16 multiples; and the scale.
template <class G>
void unpack_six_bit_k(const uint8_t* stored, G& group, int channel) {
  group.scales[channel] = read<Float16>(stored + 208);
  for (int index = 0; index < 16; ++index) {
    group.blocks[index].scales[channel] = stored[192 + index];
    for (int quad = 0; quad < 4; ++quad) {
      const int half = index / 8, k = index % 8 * 16 + 4 * quad;
      const uint32_t high = fields<2>(stored + 128 + 32 * half + k % 32, k / 32);
      write_quad<G>(group.blocks[index], quad, channel, fields<4>(stored + 64 * half + k % 64, k / 64) | high << 4);
    }
  }
}

// A quad of Q2_K's or Q3_K's low bits, of which 32 bytes hold those of 128 inputs.
uint32_t two_bits(const uint8_t* low, int k) { return fields<2>(low + k / 128 * 32 + k % 32, k % 128 / 32); }

// 16 bytes with a block's two multiples in each; 64 bytes of values; the scale; and -floor.
template <class G>
void unpack_two_bit_k(const uint8_t* stored, G& group, int channel) {
  group.scales[channel] = read<Float16>(stored + 80);
  group.floors[channel].bits = read<uint16_t>(stored + 82) ^ 0x8000;
  for (int index = 0; index < 16; ++index) {
    auto& block = group.blocks[index];
    block.scales[channel] = stored[index];
    for (int quad = 0; quad < 4; ++quad)
      write_quad<G>(block, quad, channel, two_bits(stored + 16, 16 * index + 4 * quad));
  }
}

// 32 bytes of third bits; 64 of low bits; 8 with the multiples' low nibbles and 4 with their high bits; and the scale.
template <class G>
void unpack_three_bit_k(const uint8_t* stored, G& group, int channel) {
  group.scales[channel] = read<Float16>(stored + 108);
  for (int index = 0; index < 16; ++index) {
    auto& block = group.blocks[index];
    const int low = stored[96 + index % 8] >> index / 8 * 4 & 15, high = stored[104 + index % 4] >> index / 4 * 2 & 3;
    block.scales[channel] = (low | high << 4) - 32;
    for (int quad = 0; quad < 4; ++quad) {
      const int k = 16 * index + 4 * quad;
      write_quad<G>(block, quad, channel, two_bits(stored + 32, k) | fields<1>(stored + k % 32, k / 32) << 2);
    }
  }
}

// The scale; 2 bytes with the multiples' high bits and 4 with their low nibbles; and 16 bytes a block, as Q4_0's.
template <class G>
void unpack_iq4_xs(const uint8_t* stored, G& group, int channel) {
  group.scales[channel] = read<Float16>(stored);
  for (int index = 0; index < 8; ++index) {
    auto& block = group.blocks[index];
    const int low = read<uint32_t>(stored + 4) >> 4 * index & 15, high = read<uint16_t>(stored + 2) >> 2 * index & 3;
    block.scales[channel] = (low | high << 4) - 32;
    for (int quad = 0; quad < 8; ++quad) {
      write_quad<G>(block, quad, channel, fields<4>(stored + 8 + 16 * index + quad % 4 * 4, quad / 4));
    }
  }
}

template <class G>
void unpack(const uint8_t* stored, G& group, int channel) {
  if constexpr (G::kBlocks == 1) {
    unpack_simple(stored, group, channel);
  } else if constexpr (G::kIq4) {
    unpack_iq4_xs(stored, group, channel);
  } else if constexpr (G::kBits == 2) {
    unpack_two_bit_k(stored, group, channel);
  } else if constexpr (G::kBits == 3) {
    unpack_three_bit_k(stored, group, channel);
  } else if constexpr (G::kBits == 6) {
    unpack_six_bit_k(stored, group, channel);
  } else {
    unpack_floored_k(stored, group, channel);
  }
}

}  // namespace

HEADLONG_OP(pack_groups) {
  const Table<uint8_t> source = args["source"];  // [out][its groups, as GGUF stores them]
  const Matrix packed = args["packed"];
  const GroupSizes sizes = sizes_of(packed.format);
  require_shapes(is_gguf(packed.format) && source.rows == packed.out &&
                 source.width == int64_t{packed.groups(sizes.inputs)} * sizes.stored_bytes);
  return [=](Pool& pool, int) {
    with_group(packed.format, [&]<class G>() {
      if constexpr (G::kGguf) {
        const int64_t groups = packed.groups(G::kInputs);
        pool.run(ceil_div(packed.out, kPanel), [&](int panel, Scratch&) {
          for (int index = 0; index < groups; ++index) {
            G& group = static_cast<G*>(packed.data)[panel * groups + index] = {};
            for (int channel = 0; channel < std::min(kPanel, packed.out - panel * kPanel); ++channel) {
              unpack(source[panel * kPanel + channel] + index * G::kStoredBytes, group, channel);
            }
          }
        });
      }
    });
  };
}

}  // namespace headlong::HEADLONG_ISA

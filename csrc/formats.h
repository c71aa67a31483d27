// How weights and KV cache entries are stored.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace headlong {

// Output channels side by side in a packed weight, and tokens in a page: a page of keys is then a weight panel.
constexpr int kPanel = 16;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8 {  // E4M3, which has no infinity
  int8_t bits;
};

// clang-format off
enum class Format {
  kFloat32, kBFloat16, kFloat16, kFloat8,
  kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kQ2_K, kQ3_K, kIQ4_NL, kIQ4_XS,  // GGUF's
  kMxfp4, kNvfp4, kInt4, kInt8, kScaledFloat8,                                             // checkpoints'
};
// clang-format on

constexpr bool is_quantized(Format format) { return format >= Format::kQ8_0; }
constexpr bool is_gguf(Format format) { return is_quantized(format) && format < Format::kMxfp4; }

template <int>
struct Absent {};
template <bool Present, class T, int Tag>
using Maybe = std::conditional_t<Present, T, Absent<Tag>>;

// A panel's quantized weights for some inputs: a file's values, at nearly its size, with lanes across the channels.
// With q an unsigned integer, a weight is
//
//   scale * (q - kZero)      or, if `Floored`,      scale * q + floor
//
// - GGUF's K forms and IQ4_XS have several blocks, whose scales and floors are small multiples of their group's.
// - For IQ4 and FP4, the stored bits are an index into a table of 16 values of q.
// - FP4's scale is a byte: the bits to add to those of 1.0f, from bit kScaleShift up.
// - A checkpoint's integers and FP8 have their scales in a `SpanHeader`, and zeros there replace kZero.
// - FP8 has no q. Its bytes lie as simd/dequantize.h reads them.
template <Format Form, int Bits, bool Floored = false, int Blocks = 1, int Depth = 32>
struct Group {
  static constexpr Format kFormat = Form;
  static constexpr bool kGguf = is_gguf(Form), kIq4 = Form == Format::kIQ4_NL || Form == Format::kIQ4_XS;
  static constexpr bool kFp4 = Form == Format::kMxfp4 || Form == Format::kNvfp4, kFp8 = Form == Format::kScaledFloat8;
  static constexpr bool kFloored = Floored, kScaledBySpan = !kGguf && !kFp4;
  static constexpr int kBits = Bits, kLowBits = std::bit_floor(unsigned{Bits}), kHighBits = Bits - kLowBits;
  static constexpr int kZero = kIq4 ? 128 : kFp4 ? 12 : 1 << (Bits - 1);
  static constexpr int kScaleShift = Form == Format::kMxfp4 ? 23 : 20;
  static constexpr int kBlocks = Blocks, kDepth = Depth, kInputs = Blocks * Depth;
  static constexpr int kQuads = Depth / 4;  // a quad is one channel's q for four inputs, a byte each
  static constexpr int kWords = kQuads * kLowBits / 8;
  static constexpr int kMultipleBits = Blocks == 1 ? 0 : Bits == 2 ? 4 : Bits == 6 ? 8 : 6;  // in a GGUF file
  static constexpr int kStoredBytes = (kInputs * Bits + (1 + Floored) * (16 + Blocks * kMultipleBits)) / 8;  // likewise

  struct Block {
    [[no_unique_address]] Maybe<(Blocks > 1) || kFp4, int8_t[kPanel], 0> scales;  // Q2_K's floors are their high halves
    [[no_unique_address]] Maybe<(kMultipleBits > 4) && Floored, int8_t[kPanel], 1> floors;
    // All quads' bits above kLowBits, the first lowest.
    [[no_unique_address]] Maybe<(kHighBits > 0), std::conditional_t<Bits == 3, uint16_t, uint32_t>[kPanel], 2> high;
    uint32_t low[kWords][kPanel];  // a quad, or the low bits of several
  };

  [[no_unique_address]] Maybe<kGguf, Float16[kPanel], 3> scales;
  [[no_unique_address]] Maybe<Floored, Float16[kPanel], 4> floors;
  Block blocks[Blocks];
};

using Int8Group = Group<Format::kQ8_0, 8>;
using Int4Group = Group<Format::kQ4_0, 4>;
using Fp8Group = Group<Format::kScaledFloat8, 8>;
using Groups =
    std::tuple<Int8Group, Int4Group, Group<Format::kQ4_1, 4, true>, Group<Format::kQ5_0, 5>,
               Group<Format::kQ5_1, 5, true>, Group<Format::kQ4_K, 4, true, 8>, Group<Format::kQ5_K, 5, true, 8>,
               Group<Format::kQ6_K, 6, false, 16, 16>, Group<Format::kQ2_K, 2, true, 16, 16>,
               Group<Format::kQ3_K, 3, false, 16, 16>, Group<Format::kIQ4_NL, 4>, Group<Format::kIQ4_XS, 4, false, 8>,
               Group<Format::kMxfp4, 4>, Group<Format::kNvfp4, 4, false, 1, 16>, Group<Format::kInt4, 4>,
               Group<Format::kInt8, 8>, Fp8Group>;
constexpr std::string_view kFormNames[] = {"Q8_0", "Q4_0",   "Q4_1",   "Q5_0",  "Q5_1",  "Q4_K", "Q5_K", "Q6_K", "Q2_K",
                                           "Q3_K", "IQ4_NL", "IQ4_XS", "mxfp4", "nvfp4", "int4", "int8", "fp8"};

// A checkpoint's scales may serve any number of groups, so a panel has them before each *span* of groups:
// [count][kPanel] floats of some type, and then any zeros, a byte each. NVFP4's one span has its factors there.
struct SpanHeader {
  int shift;  // a span has 2^shift groups, or else ends with the panel
  int count;  // 0 if the form has no header; more than 1 only with `Matrix::scale_index`
  Format type;
  bool has_zeros;

  int64_t scale_bytes() const { return int64_t{count} * kPanel * (type == Format::kFloat32 ? 4 : 2); }
  int64_t bytes() const { return scale_bytes() + int64_t{has_zeros} * count * kPanel; }
  int spans(int groups) const { return ((groups - 1) >> shift) + 1; }
};

inline Format form_named(std::string_view name) {
  const auto found = std::ranges::find(kFormNames, name);
  if (found == std::end(kFormNames)) throw std::invalid_argument("no such quantized form");
  return Format(static_cast<int>(Format::kQ8_0) + (found - kFormNames));
}

// Calls body<a quantized format's Group>().
template <size_t Index = 0, class Body>
inline void with_group(Format format, const Body& body) {
  using Own = std::tuple_element_t<Index, Groups>;
  if (format == Own::kFormat) return body.template operator()<Own>();
  if constexpr (Index + 1 < std::tuple_size_v<Groups>) with_group<Index + 1>(format, body);
}

struct GroupSizes {
  int inputs, packed_bytes, stored_bytes;
};

inline GroupSizes sizes_of(Format format) {
  GroupSizes sizes{};
  with_group(format, [&]<class G>() { sizes = {G::kInputs, sizeof(G), G::kStoredBytes}; });
  return sizes;
}

}  // namespace headlong

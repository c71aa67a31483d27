// Packing a weight into panels, and reading a row back out of them.
#include "simd/common.h"
#include "simd/dequantize.h"

namespace headlong::HEADLONG_ISA {
namespace {

template <class T>
void pack_floats(const T* source, int channels, int in, T* panel) {
  const int whole = channels == kPanel ? in / 8 * 8 : 0;
  transpose_panel(source, in, whole, panel);
  for (int k = whole; k < in; ++k) {
    for (int channel = 0; channel < kPanel; ++channel) {
      panel[k * kPanel + channel] = channel < channels ? source[int64_t{channel} * in + k] : T{};
    }
  }
}

using Column = Floats[32];  // a block's weights for a vector of channels

// The integer nearest to x * inverse that the form can hold, less kZero.
template <class G>
Floats level(Floats x, Floats inverse) {
  constexpr float kLeast = G::kBits == 8 ? -127 : -G::kZero, kMost = G::kZero - 1;
  return to_floats(round_to_ints(min(max(x * inverse, splat(kLeast)), splat(kMost))));  // a NaN gives kLeast
}

Floats inverse_of(Floats scale) { return scale * scale > 0 ? 1 / scale : Floats{}; }

// With 16 levels, it pays to try several levels for the largest-magnitude weight, on the side that has one level more.
// Each rounding gets its least-squares scale. An error counts for more in a large weight, which lowers perplexity.
Floats fit_four_bits(const Column& weights, Floats extreme) {
  const Floats least = 0.15f * extreme * extreme;
  Floats best_scale = extreme / -8, best_gain{};
  for (const float place : {-8.0f, -7.0f, -7.3f, -7.6f, -8.3f, -8.6f, -8.9f}) {
    const Floats inverse = place * inverse_of(extreme);
    Floats cross{}, square{};
    for (const Floats x : weights) {
      const Floats q = level<Int4Group>(x, inverse), counted = q * fma(x, x, least);
      cross = fma(counted, x, cross), square = fma(counted, q, square);
    }
    const Floats scale = cross / square, gain = scale * cross;
    best_scale = gain > best_gain ? scale : best_scale, best_gain = max(gain, best_gain);
  }
  return best_scale;
}

// A block with a NaN gets a NaN scale.
template <class G>
void quantize(const Column& weights, G& group, int channel) {
  Ints largest{};
  Floats extreme{};
  for (const Floats x : weights) {
    const Ints size = (Ints)x & 0x7FFFFFFF;
    extreme = size > largest ? x : extreme, largest = max(largest, size);
  }
  const Floats scale = G::kBits == 8 ? (Floats)largest / 127 : fit_four_bits(weights, extreme);
  for (int lane = 0; lane < kLanes; ++lane) group.scales[channel + lane] = to_float16(scale[lane]);
  const Floats inverse = inverse_of(load(group.scales + channel));
  for (int quad = 0; quad < G::kQuads; ++quad) {
    Words bits{};
    for (int i = 0; i < 4; ++i)
      bits |= (Words)round_to_ints(level<G>(weights[4 * quad + i], inverse) + G::kZero) << 8 * i;
    write_quad<G>(group.blocks[0], quad, channel, bits);
  }
}

template <class G, class T>
void pack_quantized(const T* source, int channels, int in, G* group) {
  for (int first = 0; first < in; first += G::kInputs, ++group) {
    *group = {};
    for (int channel = 0; channel < channels; channel += kLanes) {
      T transposed[G::kInputs][kLanes] = {};
      for (int lane = 0; lane < std::min(kLanes, channels - channel); ++lane) {
        const T* row = source + int64_t{channel + lane} * in + first;
        for (int k = 0; k < std::min(G::kInputs, in - first); ++k) transposed[k][lane] = row[k];
      }
      Column weights;
      for (int k = 0; k < G::kInputs; ++k) weights[k] = load(transposed[k]);
      quantize(weights, *group, channel);
    }
  }
}

template <class G>
void widen_row(const Matrix& matrix, int output, float factor, float* out) {
  const QuantizedPanels<G> panels(matrix, output / kPanel);
  for (int block = 0; block < panels.blocks; ++block) {
    float weights[G::kDepth * kPanel];
    dequantize(matrix, panels, 0, block, weights);
    const int first = block * G::kDepth - matrix.skip;
    for (int k = std::max(first, 0); k < std::min(first + G::kDepth, matrix.in); ++k) {
      out[matrix.order ? matrix.order[k] : k] = weights[(k - first) * kPanel + output % kPanel] * factor;
    }
  }
}

}  // namespace

HEADLONG_OP(pack) {
  const Dense weight = args["source"];
  const Matrix packed = args["packed"];
  const bool quantizes = (packed.format == Format::kQ8_0 || packed.format == Format::kQ4_0) && !packed.skip;
  require_shapes(weight.format != Format::kFloat8 && (packed.format == weight.format || quantizes) &&
                 weight.rows == packed.out && weight.width == packed.in);
  return [=](Pool& pool, int) {
    with_float_type(weight.format, [&]<class T>(T) {
      pool.run(ceil_div(packed.out, kPanel), [&](int64_t panel, Scratch&) {
        const T* source = static_cast<const T*>(weight.data) + panel * kPanel * packed.in;
        const int channels = std::min<int>(kPanel, packed.out - panel * kPanel);
        const int64_t first_group = panel * packed.groups(Int8Group::kInputs);
        if (packed.format == Format::kQ8_0) {
          pack_quantized(source, channels, packed.in, static_cast<Int8Group*>(packed.data) + first_group);
        } else if (packed.format == Format::kQ4_0) {
          pack_quantized(source, channels, packed.in, static_cast<Int4Group*>(packed.data) + first_group);
        } else {
          pack_floats(source, channels, packed.in, static_cast<T*>(packed.data) + panel * kPanel * packed.in);
        }
      });
    });
  };
}

HEADLONG_OP(embed) {
  const List<int32_t> tokens = args["tokens"];
  const Matrix table = args["table"];
  const Table<float> others = args["others"].or_null();
  const float scale = args["scale"];
  int first_token = 0, vocab = table.out;
  if (const Argument part = args["part"]; !part.is_none()) first_token = part[0], vocab = part[1];
  require_shapes(first_token >= 0 && fits(others, table.in));
  args.by_row(tokens, others);
  const Table<float> out = args.output(table.in);
  return [=](Pool& pool, int rows) {
    for (int row = 0; row < rows; ++row) {
      require(within(tokens[row], others.data ? INT64_MAX : vocab), "a token is outside the table");
    }
    check_indices(table);
    for_each_row(pool, rows, table.in, [&](int row) {
      const int token = tokens[row] - first_token;
      if (tokens[row] >= vocab && !first_token) return void(std::copy_n(others[row], table.in, out[row]));
      if (!within(token, table.out)) return void(std::fill_n(out[row], table.in, 0.0f));
      if (is_quantized(table.format)) {
        with_group(table.format, [&]<class G>() { widen_row<G>(table, token, scale, out[row]); });
      } else {
        with_float_type(table.format, [&]<class T>(T) {
          const T* column =
              static_cast<const T*>(table.data) + int64_t{token / kPanel} * kPanel * table.in + token % kPanel;
          for (int k = 0; k < table.in; ++k) out[row][k] = widen(column[k * kPanel]) * scale;
        });
      }
    });
  };
}

}  // namespace headlong::HEADLONG_ISA

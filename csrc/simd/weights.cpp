// Packing a weight into panels, and reading a row back out of them.
#include "simd/isa.h"
#include "simd/vector.h"

namespace headlong::HEADLONG_ISA {
namespace {

template <class T>
void pack_floats(const T* source, int channels, int in, T* panel) {
  for (int k = 0; k < in; ++k) {
    for (int channel = 0; channel < kPanel; ++channel) {
      panel[k * kPanel + channel] = channel < channels ? source[int64_t{channel} * in + k] : T{};
    }
  }
}

// Symmetric, with the scale that takes a block's largest weight to 127. A block with a NaN gets a NaN scale.
template <class T>
void quantize(const T* source, int count, Int8Block& block, int channel) {
  T padded[kBlock] = {};
  std::copy_n(source, count, padded);
  Ints largest{};
  for (int k = 0; k < kBlock; k += kLanes) largest = max(largest, (Ints)load(padded + k) & 0x7FFFFFFF);
  block.scales[channel] = to_float16(std::bit_cast<float>(max_of(largest)) / 127);
  const float scale = widen(block.scales[channel]), inverse = scale > 0 ? 1 / scale : 0;
  for (int k = 0; k < kBlock; k += kLanes) {
    const Ints values = round_to_ints(load(padded + k) * inverse);
    for (int lane = 0; lane < kLanes; ++lane) {
      block.values[(k + lane) / 2][channel][lane % 2] = static_cast<int8_t>(std::clamp(values[lane], -127, 127));
    }
  }
}

template <class T>
void pack_int8(const T* source, int channels, int in, Int8Block* blocks) {
  for (int k = 0; k < in; k += kBlock) {
    Int8Block& block = blocks[k / kBlock] = {};
    for (int channel = 0; channel < channels; ++channel) {
      quantize(source + int64_t{channel} * in + k, std::min(kBlock, in - k), block, channel);
    }
  }
}

}  // namespace

void pack(const Pack& op, Pool& pool, int) {
  const Matrix& packed = op.packed;
  with_float_type(op.source_format, [&]<class T>(T) {
    pool.run(ceil_div(packed.out, kPanel), [&](int64_t panel, Scratch&) {
      const T* source = static_cast<const T*>(op.source) + panel * kPanel * packed.in;
      const int channels = std::min<int>(kPanel, packed.out - panel * kPanel);
      if (packed.format == Format::kInt8) {
        pack_int8(source, channels, packed.in,
                  static_cast<Int8Block*>(packed.data) + panel * ceil_div(packed.in, kBlock));
      } else {
        pack_floats(source, channels, packed.in, static_cast<T*>(packed.data) + panel * kPanel * packed.in);
      }
    });
  });
}

void embed(const Embed& op, Pool& pool, int rows) {
  const Matrix& table = op.table;
  for (int row = 0; row < rows; ++row) {
    require(within(op.tokens[row], op.others.data ? INT64_MAX : op.vocab), "a token is outside the table");
  }
  for_each_row(pool, rows, table.in, [&](int row) {
    const int token = op.tokens[row] - op.first_token;
    if (op.tokens[row] >= op.vocab && !op.first_token) return void(std::copy_n(op.others[row], table.in, op.out[row]));
    if (!within(token, table.out)) return void(std::fill_n(op.out[row], table.in, 0.0f));
    const int64_t panel = token / kPanel, channel = token % kPanel;
    if (table.format == Format::kInt8) {
      const auto* blocks = static_cast<const Int8Block*>(table.data) + panel * ceil_div(table.in, kBlock);
      for (int k = 0; k < table.in; ++k) {
        const Int8Block& block = blocks[k / kBlock];
        op.out[row][k] = block.values[k % kBlock / 2][channel][k % 2] * widen(block.scales[channel]) * op.scale;
      }
    } else {
      with_float_type(table.format, [&]<class T>(T) {
        const T* column = static_cast<const T*>(table.data) + panel * kPanel * table.in + channel;
        for (int k = 0; k < table.in; ++k) op.out[row][k] = widen(column[k * kPanel]) * op.scale;
      });
    }
  });
}

}  // namespace headlong::HEADLONG_ISA

// Linear layers on packed weights.
#include "simd/isa.h"
#include "simd/panels.h"

namespace headlong::HEADLONG_ISA {
namespace {

constexpr int kTaskRows = 96;  // their activations stay in the second-level cache while the weights stream past

// The activations that meet an Int8Block. They take 16 bits: without byte dot products that is no slower than 8, and
// it leaves room for the outliers that activations have.
struct Int16Block {
  int32_t pairs[kBlock / 2];
  float scale;
};

void quantize_row(const float* x, int width, Int16Block* blocks) {
  for (int k = 0; k < width; k += kBlock) {
    Floats values[kBlock / kLanes];
    Ints largest{};  // compared as integers, where a NaN is largest of all and so reaches the scale
    for (int v = 0; v < kBlock / kLanes; ++v) {
      values[v] = load(x + k + v * kLanes, width - k - v * kLanes, 0);
      largest = max(largest, (Ints)values[v] & 0x7FFFFFFF);
    }
    Int16Block& block = blocks[k / kBlock];
    block.scale = std::bit_cast<float>(max_of(largest)) / 32767;
    const float inverse = block.scale > 1e-30f ? 1 / block.scale : 0;
    for (int v = 0; v < kBlock / kLanes; ++v) {
      store(block.pairs + v * kLanes / 2, __builtin_convertvector(round_to_ints(values[v] * inverse), Shorts));
    }
  }
}

// A block's sum is exact in int32; the blocks' scaled sums are then added in order.
template <int Rows, int Width>
[[gnu::noinline]] void multiply_int8_tile(const Int16Block* x, const Int8Block* weights, int64_t blocks, float* out,
                                          int64_t out_stride) {
  constexpr int kVectors = Width * kPanelVectors;
  Floats totals[Rows][kVectors] = {};
  for (int64_t block = 0; block < blocks; ++block, ++x, ++weights) {
    Ints sums[Rows][kVectors] = {};
#pragma GCC unroll 1
    for (int pair = 0; pair < kBlock / 2; ++pair) {
      Ints w[kVectors];
      HEADLONG_UNROLL
      for (int panel = 0; panel < Width; ++panel) prefetch(weights[panel * blocks].values[pair]);
      HEADLONG_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        w[v] = load_pairs(weights[v / kPanelVectors * blocks].values[pair][v % kPanelVectors * kLanes]);
      }
      HEADLONG_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Ints inputs = x[row * blocks].pairs[pair] + Ints{};
        HEADLONG_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] = dot_pairs(inputs, w[v], sums[row][v]);
      }
    }
    HEADLONG_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats scales = load(weights[v / kPanelVectors * blocks].scales + v % kPanelVectors * kLanes);
      HEADLONG_UNROLL
      for (int row = 0; row < Rows; ++row) {
        totals[row][v] = fma(to_floats(sums[row][v]), scales * x[row * blocks].scale, totals[row][v]);
      }
    }
  }
  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < kVectors; ++v) store(out + row * out_stride + v * kLanes, totals[row][v]);
  }
}

// Cuts the output into patches, calls product(first row, first panel, patch) for each, and adds the bias.
template <class Product>
void for_each_patch(const Linear& op, Pool& pool, int rows, const Product& product) {
  const int panels = ceil_div(op.weight.out, kPanel), across = ceil_div(panels, kTilePanels);
  const int down = ceil_div(rows, kTaskRows), height = round_up(ceil_div(rows, std::max(down, 1)), kTileRows);
  pool.run(across * down, [&](int task, Scratch&) {
    const int row = task / across * height, panel = task % across * kTilePanels, column = panel * kPanel;
    const Table<float> patch = {op.out[row] + column, std::min(height, rows - row),
                                std::min(kTilePanels, panels - panel) * kPanel, op.out.stride};
    product(row, panel, patch);
    for (int r = 0; op.bias && r < patch.rows; ++r) {
      for (int j = 0; j < std::min(patch.width, op.weight.out - column); ++j) patch[r][j] += op.bias[column + j];
    }
  });
}

void linear_int8(const Linear& op, Pool& pool, int rows) {
  const int64_t blocks = ceil_div(op.weight.in, kBlock);
  Int16Block* x = pool.shared().get<Int16Block>(rows * blocks);
  for_each_row(pool, rows, op.x.width, [&](int row) { quantize_row(op.x[row], op.x.width, x + row * blocks); });
  const auto* weights = static_cast<const Int8Block*>(op.weight.data);
  for_each_patch(op, pool, rows, [&](int first_row, int first_panel, Table<float> out) {
    for_each_tile(out.rows, out.width / kPanel, [&](auto height, auto width, int row, int panel) {
      multiply_int8_tile<height, width>(x + (first_row + row) * blocks, weights + (first_panel + panel) * blocks,
                                        blocks, out[row] + panel * kPanel, out.stride);
    });
  });
}

template <class T>
void linear_floats(const Linear& op, Pool& pool, int rows) {
  const int in = op.weight.in;
  for_each_patch(op, pool, rows, [&](int row, int64_t panel, Table<float> out) {
    const T* starts[kTilePanels];
    const int count = out.width / kPanel;
    for (int i = 0; i < count; ++i) starts[i] = static_cast<const T*>(op.weight.data) + (panel + i) * kPanel * in;
    multiply<T>({op.x[row], out.rows, in, op.x.stride}, {starts, count, in, kPanel}, out);
  });
}

}  // namespace

void linear(const Linear& op, Pool& pool, int rows) {
  if (op.weight.format == Format::kInt8) return linear_int8(op, pool, rows);
  with_float_type(op.weight.format, [&]<class T>(T) { linear_floats<T>(op, pool, rows); });
}

}  // namespace headlong::HEADLONG_ISA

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

// Calls body(a product's number, its own task) for as many tasks as count(product) says, all in one loop.
template <class Count, class Body>
void for_each_task(std::span<const Linear> products, Pool& pool, const Count& count, const Body& body) {
  if (products.size() == 1) return pool.run(count(products[0]), [&](int task, Scratch& own) { body(0, task, own); });
  std::vector<int> starts = {0};
  for (const Linear& product : products) starts.push_back(starts.back() + count(product));
  pool.run(starts.back(), [&](int task, Scratch& own) {
    const int number = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    body(number, task - starts[number], own);
  });
}

// Cuts the outputs into patches, calls multiply(product's number, first row, first panel, patch), and adds the bias.
template <class Multiply>
void for_each_patch(std::span<const Linear> products, Pool& pool, const Multiply& multiply) {
  constexpr int kWidth = kTilePanels * kPanel;
  const auto count = [](const Linear& op) { return ceil_div(op.weight.out, kWidth) * ceil_div(op.x.rows, kTaskRows); };
  for_each_task(products, pool, count, [&](int number, int task, Scratch& scratch) {
    const Linear& op = products[number];
    const int rows = op.x.rows, height = round_up(ceil_div(rows, ceil_div(rows, kTaskRows)), kTileRows);
    const int across = ceil_div(op.weight.out, kWidth), row = task / across * height, column = task % across * kWidth;
    const int width = std::min(kWidth, op.weight.out - column), whole = round_up(width, kPanel);
    const Table<float> target = {op.out[row] + column, std::min(height, rows - row), whole, op.out.stride};
    const bool fits = column + whole <= op.out.width;
    const Table<float> patch =
        fits ? target : Table<float>{scratch.get<float>(height * whole), target.rows, whole, whole};
    multiply(number, row, column / kPanel, patch);
    for (int r = 0; !fits && r < patch.rows; ++r) std::copy_n(patch[r], width, target[r]);
    for (int r = 0; op.bias && r < patch.rows; ++r) {
      for (int j = 0; j < width; ++j) target[r][j] += op.bias[column + j];
    }
  });
}

void multiply_int8(std::span<const Linear> products, Pool& pool) {
  const int width = products[0].weight.in, task_rows = ceil_div(8192, width);
  const int64_t blocks = ceil_div(width, kBlock);
  std::vector<int64_t> first_rows = {0};
  for (const Linear& op : products) first_rows.push_back(first_rows.back() + op.x.rows);
  Int16Block* x = pool.shared().get<Int16Block>(first_rows.back() * blocks);
  const auto count = [&](const Linear& op) { return ceil_div(op.x.rows, task_rows); };
  for_each_task(products, pool, count, [&](int number, int task, Scratch&) {
    const Table<float>& own = products[number].x;
    for (int row = task * task_rows; row < std::min(own.rows, (task + 1) * task_rows); ++row) {
      quantize_row(own[row], width, x + (first_rows[number] + row) * blocks);
    }
  });
  for_each_patch(products, pool, [&](int number, int first_row, int first_panel, Table<float> out) {
    const auto* weights = static_cast<const Int8Block*>(products[number].weight.data) + first_panel * blocks;
    const Int16Block* inputs = x + (first_rows[number] + first_row) * blocks;
    for_each_tile(out.rows, out.width / kPanel, [&](auto height, auto width, int row, int panel) {
      multiply_int8_tile<height, width>(inputs + row * blocks, weights + panel * blocks, blocks,
                                        out[row] + panel * kPanel, out.stride);
    });
  });
}

template <class T>
void multiply_floats(std::span<const Linear> products, Pool& pool) {
  for_each_patch(products, pool, [&](int number, int row, int64_t panel, Table<float> out) {
    const Linear& op = products[number];
    const T* starts[kTilePanels];
    const int count = out.width / kPanel, in = op.weight.in;
    for (int i = 0; i < count; ++i) starts[i] = static_cast<const T*>(op.weight.data) + (panel + i) * kPanel * in;
    multiply<T>({op.x[row], out.rows, in, op.x.stride}, {starts, count, in, kPanel}, out);
  });
}

}  // namespace

void multiply_all(std::span<const Linear> products, Pool& pool) {
  if (products.empty()) return;
  const Format format = products[0].weight.format;
  if (format == Format::kInt8) return multiply_int8(products, pool);
  with_float_type(format, [&]<class T>(T) { multiply_floats<T>(products, pool); });
}

void linear(const Linear& op, Pool& pool, int rows) {
  Linear live = op;
  live.x.rows = rows;
  multiply_all({&live, 1}, pool);
}

void linear_heads(const LinearHeads& op, Pool& pool, int rows) {
  std::vector<Linear> products;
  const int width = op.stack.first.out;
  for (int head = 0; head < op.stack.count; ++head) {
    products.push_back(
        {op.x.head(head), op.stack[head], nullptr, {op.out.data + head * width, rows, width, op.out.stride}});
    products.back().x.rows = rows;
  }
  multiply_all(products, pool);
}

}  // namespace headlong::HEADLONG_ISA

// Products with quantized weights.
//
// Activations are rounded block by block, each row by itself. A block's sum is then an exact integer, the same on every
// instruction set, and the blocks' scaled sums are added in order.
#include "simd/patches.h"
#include "simd/quads.h"

namespace headlong::HEADLONG_ISA {
namespace {

// The activations that meet one block. Beside 8-bit weights they take 16 bits, as their outliers would otherwise be the
// larger error, and are multiplied in two passes: with kByteDot their high and low bytes, or else their even and odd
// inputs. Beside coarser weights they take 8 bits and one pass.
template <class G>
struct Inputs {
  static constexpr int kPasses = G::kBits == 8 ? 2 : 1;
  static constexpr bool kInPairs = kPasses == 2 && !kByteDot, kFlipped = kPasses == 2 && kSignedDot;

  int32_t quads[kPasses][G::kQuads];
  int32_t start;  // takes kZero off every weight, as a running sum; that also keeps sums of 16 bits within their range
  float scale;
  [[no_unique_address]] Maybe<G::kFloored, float, 0> sum;

  void fill(const float* x) {
    Ints largest{};  // compared as integers, where a NaN is largest of all and so reaches the scale
    for (int k = 0; k < G::kDepth; k += kLanes) largest = max(largest, (Ints)load(x + k) & 0x7FFFFFFF);
    scale = std::bit_cast<float>(max_of(largest)) / (kPasses == 2 ? 127 * 257 : 127);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    Ints sums{};
    for (int k = 0; k < G::kDepth; k += kLanes) {
      const Ints values = inverse ? round_to_ints(load(x + k) * inverse) : Ints{};
      put(k / 4, values);
      sums += values;
    }
    int halves[2] = {};
    for (int lane = 0; lane < kLanes; ++lane) halves[lane / 2 % 2] += sums[lane];
    const uint32_t first = -G::kZero * halves[0], second = -G::kZero * halves[1];
    start = kFlipped ? 0 : kByteDot || kInPairs ? first + second : (first & 0xFFFF) | second << 16;
    if constexpr (G::kFloored) sum = (halves[0] + halves[1]) * scale;
  }

  void put(int quad, Ints values) {
    if constexpr (kInPairs) {
      uint16_t pairs[2][kLanes / 2];
      for (int lane = 0; lane < kLanes; ++lane) pairs[lane % 2][lane / 2] = values[lane];
      for (int pass = 0; pass < 2; ++pass) std::memcpy(&quads[pass][quad], pairs[pass], kLanes);
    } else {
      if (kPasses == 2) store(&quads[0][quad], __builtin_convertvector((values + 128) >> 8, Bytes));
      store(&quads[kPasses - 1][quad], __builtin_convertvector(values, Bytes));
    }
  }

  static Ints operand(Words quad, int pass) {
    if constexpr (kInPairs) return (Ints)(pass ? (Pairs)quad >> 8 : (Pairs)quad & 0xFF);
    return (Ints)(kFlipped ? quad ^ 0x80 * kEachByte : quad);
  }

  Ints begin(int pass, Ints sums) const {
    if (kPasses == 2 && kByteDot) return pass ? (Ints)((Words)sums << 8) + start : Ints{};
    return pass ? sums : start + Ints{};
  }

  Ints add(int pass, int quad, Ints weights, Ints sums) const {
    const Ints inputs = quads[pass][quad] + Ints{};
    return kInPairs ? dot_pairs(weights, inputs, sums) : dot_quads(weights, inputs, sums);
  }

  static Floats end(Ints sums) { return to_floats(kByteDot || kInPairs ? sums : dot_pairs(sums, 0x10001 + Ints{})); }
};

// The matrix may begin and end within a group, where it was cut between shards. Zeros meet the weights beyond it.
template <class G>
void quantize_row(const float* x, const Matrix& matrix, Inputs<G>* blocks) {
  for (int block = 0; block < matrix.groups(G::kInputs) * G::kBlocks; ++block) {
    const int first = block * G::kDepth - matrix.skip;
    if (first >= 0 && first + G::kDepth <= matrix.in) {
      blocks[block].fill(x + first);
      continue;
    }
    float padded[G::kDepth];
    for (int k = 0; k < G::kDepth; ++k) padded[k] = within(first + k, matrix.in) ? x[first + k] : 0;
    blocks[block].fill(padded);
  }
}

// With so few rows, one stream of weights would not keep the memory busy. A tile then takes turns between panels.
constexpr int streams_for(int rows) { return rows <= 2 ? kTilePanels : 1; }

// Adds one block's products to a strip's totals. Each row's inputs lie `stride` blocks after the last's.
template <class G, int Rows>
[[gnu::always_inline]] inline void add_block(const Inputs<G>* x, int64_t stride, const G& group,
                                             const typename G::Block& block, Floats (&totals)[Rows][kPanelVectors]) {
  Ints sums[Rows][kPanelVectors] = {};
  if (G::kHasHigh) prefetch(&block, streams_for(Rows));
  HEADLONG_UNROLL
  for (int pass = 0; pass < Inputs<G>::kPasses; ++pass) {
    for_each_sum<Rows>([&](int row, int v) { sums[row][v] = x[row * stride].begin(pass, sums[row][v]); });
    HEADLONG_UNROLL
    for (int quad = 0; quad < G::kQuads; ++quad) {
      if (quad % 2 == 0) prefetch(block.low[(pass * G::kQuads + quad) / 2], streams_for(Rows));
      Ints w[kPanelVectors];
      HEADLONG_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) w[v] = x->operand(read_quad<G, Words>(block, quad, v * kLanes), pass);
      for_each_sum<Rows>([&](int row, int v) { sums[row][v] = x[row * stride].add(pass, quad, w[v], sums[row][v]); });
    }
  }
  Scaling own[kPanelVectors];
  HEADLONG_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) own[v] = scaling_of(group, block, v * kLanes);
  for_each_sum<Rows>([&](int row, int v) {
    const Inputs<G>& inputs = x[row * stride];
    Floats total = fma(inputs.end(sums[row][v]), own[v].scale * inputs.scale, totals[row][v]);
    if constexpr (G::kFloored) total = fma(fma(own[v].scale, splat(G::kZero), own[v].floor), splat(inputs.sum), total);
    totals[row][v] = total;
  });
}

template <class G, int Rows>
[[gnu::noinline]] void multiply_tile(const Inputs<G>* x, const G* weights, int64_t groups, Table<float> out) {
  const int panels = streams_for(Rows) == 1 ? 1 : out.width / kPanel;
  Floats totals[streams_for(Rows)][Rows][kPanelVectors] = {};
  for (int64_t block = 0, blocks = groups * G::kBlocks; block < blocks; ++block) {
#pragma GCC unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      const G& group = weights[panel * groups + block / G::kBlocks];
      prefetch(&group, streams_for(Rows));
      add_block(x + block, blocks, group, group.blocks[block % G::kBlocks], totals[panel]);
    }
  }
  for (int panel = 0; panel < panels; ++panel) {
    for_each_sum<Rows>([&](int row, int v) { store(out[row] + panel * kPanel + v * kLanes, totals[panel][row][v]); });
  }
}

template <class G>
void multiply_groups(std::span<const Linear> products, Pool& pool) {
  const Matrix& shape = products[0].weight;
  const int task_rows = ceil_div(8192, shape.in);
  const int64_t groups = shape.groups(G::kInputs), blocks = groups * G::kBlocks;
  std::vector<int64_t> first_rows = {0};
  for (const Linear& op : products) first_rows.push_back(first_rows.back() + op.x.rows);
  Inputs<G>* x = pool.shared().get<Inputs<G>>(first_rows.back() * blocks);
  const auto count = [&](const Linear& op) { return ceil_div(op.x.rows, task_rows); };
  for_each_task(products, pool, count, [&](int number, int task, Scratch&) {
    const Table<float>& own = products[number].x;
    for (int row = task * task_rows; row < std::min(own.rows, (task + 1) * task_rows); ++row) {
      quantize_row(own[row], shape, x + (first_rows[number] + row) * blocks);
    }
  });
  for_each_patch(products, pool, [&](int number, int first_row, int first_panel, Table<float> out) {
    const G* weights = static_cast<const G*>(products[number].weight.data) + first_panel * groups;
    const Inputs<G>* inputs = x + (first_rows[number] + first_row) * blocks;
    for (int column = 0, step = streams_for(out.rows) * kPanel; column < out.width; column += step) {
      for_each_strip(out.rows, [&](auto height, int row) {
        const Table<float> own = {out[row] + column, height, std::min(step, out.width - column), out.stride};
        multiply_tile<G, height>(inputs + row * blocks, weights + column / kPanel * groups, groups, own);
      });
    }
  });
}

}  // namespace

void multiply_quantized(std::span<const Linear> products, Pool& pool) {
  with_group(products[0].weight.format, [&]<class G>() { multiply_groups<G>(products, pool); });
}

}  // namespace headlong::HEADLONG_ISA

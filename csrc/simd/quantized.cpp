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

// Adds one block's products to a tile's totals. Its panels lie `groups` apart, as do its rows' groups of inputs.
template <class G, int Rows, int Width, int Vectors = Width * kPanelVectors>
[[gnu::always_inline]] inline void add_block(const Inputs<G>* x, const G* first, int index, int64_t groups,
                                             int64_t ahead, Floats (&totals)[Rows][Vectors]) {
  const auto inputs = [&](int row) -> auto& { return x[row * groups * G::kBlocks]; };
  const auto group = [&](int v) -> auto& { return first[v / kPanelVectors * groups]; };
  const auto block = [&](int v) -> auto& { return group(v).blocks[index]; };
  Ints sums[Rows][Vectors] = {};
  HEADLONG_UNROLL
  for (int v = 0; v < Vectors; v += kPanelVectors) {
    prefetch<kReadsFar>(&group(v), ahead);
    if (G::kHasHigh) prefetch<kReadsFar>(&block(v), ahead);
  }
  HEADLONG_UNROLL
  for (int pass = 0; pass < Inputs<G>::kPasses; ++pass) {
    for_each_sum<Rows, Vectors>([&](int row, int v) { sums[row][v] = inputs(row).begin(pass, sums[row][v]); });
    HEADLONG_UNROLL
    for (int quad = 0; quad < G::kQuads; ++quad) {
      Ints w[Vectors];
      HEADLONG_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (quad % 2 == 0 && v % kPanelVectors == 0)
          prefetch<kReadsFar>(block(v).low[(pass * G::kQuads + quad) / 2], ahead);
        w[v] = x->operand(read_quad<G, Words>(block(v), quad, v % kPanelVectors * kLanes), pass);
      }
      for_each_sum<Rows, Vectors>(
          [&](int row, int v) { sums[row][v] = inputs(row).add(pass, quad, w[v], sums[row][v]); });
      if (Width > 1) asm volatile("" ::: "memory");  // reading a word again is cheaper than spilling it
    }
  }
  Scaling own[Vectors];
  HEADLONG_UNROLL
  for (int v = 0; v < Vectors; ++v) own[v] = scaling_of(group(v), block(v), v % kPanelVectors * kLanes);
  for_each_sum<Rows, Vectors>([&](int row, int v) {
    const Inputs<G>& met = inputs(row);
    Floats total = fma(met.end(sums[row][v]), own[v].scale * met.scale, totals[row][v]);
    if constexpr (G::kFloored) total = fma(fma(own[v].scale, splat(G::kZero), own[v].floor), splat(met.sum), total);
    totals[row][v] = total;
  });
}

template <class G, int Rows, int Width>
[[gnu::noinline]] void multiply_tile(const Inputs<G>* x, const G* weights, int64_t groups, Table<float> out) {
  Floats totals[Rows][Width * kPanelVectors] = {};
  for (int64_t block = 0, blocks = groups * G::kBlocks; block < blocks; ++block) {
    const int64_t ahead = weights_ahead<Width>((blocks - block) * sizeof(typename G::Block), groups * sizeof(G));
    add_block<G, Rows, Width>(x + block, weights + block / G::kBlocks, block % G::kBlocks, groups, ahead, totals);
  }
  for_each_sum<Rows, Width * kPanelVectors>([&](int row, int v) { store(out[row] + v * kLanes, totals[row][v]); });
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
    for_each_tile(out.rows, out.width / kPanel, [&](auto height, auto width, int row, int panel) {
      const Table<float> own = {out[row] + panel * kPanel, height, width * kPanel, out.stride};
      multiply_tile<G, height, width>(inputs + row * blocks, weights + panel * groups, groups, own);
    });
  });
}

}  // namespace

void multiply_quantized(std::span<const Linear> products, Pool& pool) {
  with_group(products[0].weight.format, [&]<class G>() { multiply_groups<G>(products, pool); });
}

}  // namespace headlong::HEADLONG_ISA

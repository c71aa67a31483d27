// Products with quantized weights, in integers.
//
// Activations are rounded block by block, each row by itself. A block's sum is then an exact integer, the same on every
// instruction set, and the blocks' scaled sums are added in order.
#include "simd/patches.h"
#include "simd/quads.h"

namespace headlong::HEADLONG_ISA {
namespace {

// The activations that meet one block. Beside 8-bit weights they take 16 bits, as their outliers would otherwise be the
// larger error, and beside coarser weights 8.
//
// With kByteDot, 16-bit activations take two passes: their high and low bytes. Without it, so does any q that fills
// a byte: the even and odd inputs.
template <class G>
struct Inputs {
  static constexpr bool kWide = G::kBits == 8, kFillsByte = kWide || G::kIq4;
  static constexpr bool kInPairs = kFillsByte && !kByteDot, kFlipped = kFillsByte && kSignedDot;
  static constexpr bool kHasSum = G::kFloored || G::kScaledBySpan;
  static constexpr int kPasses = kWide || kInPairs ? 2 : 1;

  int32_t quads[kPasses][G::kQuads];
  int32_t start;  // takes kZero off every weight, as a running sum; that also keeps sums of 16 bits within their range
  float scale;
  [[no_unique_address]] Maybe<kHasSum, float, 0> sum;  // the first block of a span has the whole span's

  void fill(const float* x) {
    Ints largest{};  // compared as integers, where a NaN is largest of all and so reaches the scale
    for (int k = 0; k < G::kDepth; k += kLanes) largest = max(largest, (Ints)load(x + k) & 0x7FFFFFFF);
    scale = std::bit_cast<float>(max_of(largest)) / (kWide ? 127 * 257 : 127);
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
    if constexpr (kHasSum) sum = (halves[0] + halves[1]) * scale;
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
void gather(const float* x, const Matrix& matrix, int first, std::span<float> out) {
  const int from = std::clamp<int>(-first, 0, out.size()), to = std::clamp<int>(matrix.in - first, from, out.size());
  std::ranges::fill(out, 0.0f);
  for (int k = from; k < to; ++k) out[k] = x[matrix.order ? matrix.order[first + k] : first + k];
}

template <class G>
void quantize_row(const float* x, const Matrix& matrix, std::byte* out) {
  Inputs<G>* blocks = reinterpret_cast<Inputs<G>*>(out);
  for (int block = 0; block < matrix.groups(G::kInputs) * G::kBlocks; ++block) {
    const int first = block * G::kDepth - matrix.skip;
    const bool is_whole = first >= 0 && first + G::kDepth <= matrix.in;
    float gathered[G::kDepth];
    if (!is_whole || matrix.order) gather(x, matrix, first, gathered);
    blocks[block].fill(is_whole && !matrix.order ? x + first : gathered);
    if constexpr (G::kScaledBySpan) {
      const int span = block >> matrix.header.shift << matrix.header.shift;
      if (span != block) blocks[span].sum += blocks[block].sum;
    }
  }
}

constexpr int channel_of(int vector) { return vector % kPanelVectors * kLanes; }

// The same thing in the panel of a tile's vector.
template <class T>
const T* in_panel(const T* first, int vector, int64_t panel_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(first) + vector / kPanelVectors * panel_bytes);
}

// Adds one block's products to a tile's totals. Its rows' inputs lie `blocks` apart.
template <class G, int Rows, int Width, int Vectors = Width * kPanelVectors>
[[gnu::always_inline]] inline void add_block(const Inputs<G>* x, int64_t blocks, const G* first, int index,
                                             int64_t panel_bytes, int64_t ahead, const Floats (&span_scales)[Vectors],
                                             Floats (&totals)[Rows][Vectors]) {
  constexpr bool kJoins = G::kIq4 && Inputs<G>::kInPairs && Rows <= 2;  // its two passes, which then share a look-up
  constexpr int kPasses = kJoins ? 1 : Inputs<G>::kPasses, kStepsPerLine = kPasses * G::kQuads / G::kWords;
  const auto inputs = [&](int row) -> auto& { return x[row * blocks]; };
  const auto group = [&](int v) -> auto& { return *in_panel(first, v, panel_bytes); };
  const auto block = [&](int v) -> auto& { return group(v).blocks[index]; };
  Ints sums[Rows][Vectors] = {};
  HEADLONG_UNROLL
  for (int v = 0; v < Vectors; v += kPanelVectors) {
    if (!G::kScaledBySpan && !index) prefetch<kReadsFar>(&group(v), ahead);
    // What a block has before its low bits: scales, high bits, or both, which may then begin in two lines.
    constexpr int kLeading = sizeof(typename G::Block) - sizeof(block(v).low);
    if (G::kBlocks > 1 || G::kHighBits) prefetch<kReadsFar>(&block(v), ahead);
    if (kLeading > 64) prefetch<kReadsFar>(&block(v), ahead + 64);
  }
  HEADLONG_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    for_each_sum<Rows, Vectors>([&](int row, int v) { sums[row][v] = inputs(row).begin(pass, sums[row][v]); });
    HEADLONG_UNROLL
    for (int quad = 0; quad < G::kQuads; ++quad) {
      const int step = pass * G::kQuads + quad;
      Ints w[Vectors];
      HEADLONG_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (step % kStepsPerLine == 0 && v % kPanelVectors == 0)
          prefetch<kReadsFar>(block(v).low[step / kStepsPerLine], ahead);
        w[v] = x->operand(read_quad<G>(block(v), quad, channel_of(v)), pass);
      }
      for_each_sum<Rows, Vectors>(
          [&](int row, int v) { sums[row][v] = inputs(row).add(pass, quad, w[v], sums[row][v]); });
      if constexpr (kJoins) {
        for_each_sum<Rows, Vectors>([&](int row, int v) {
          const Ints odd = x->operand(read_quad<G>(block(v), quad, channel_of(v)), 1);
          sums[row][v] = inputs(row).add(1, quad, odd, sums[row][v]);
        });
      }
      // Reading a word again is cheaper than spilling it. But Q3_K's take work to read, and few rows leave them room.
      if (Width > 1 && (G::kBits != 3 || (Rows + 3) * Vectors > kAccumulators)) asm volatile("" ::: "memory");
    }
  }
  Scaling own[Vectors];
  HEADLONG_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    if constexpr (G::kScaledBySpan) {
      own[v].scale = span_scales[v];
    } else {
      own[v] = scaling_of(group(v), block(v), channel_of(v));
    }
  }
  for_each_sum<Rows, Vectors>([&](int row, int v) {
    const Inputs<G>& met = inputs(row);
    Floats total = fma(met.end(sums[row][v]), own[v].scale * met.scale, totals[row][v]);
    if constexpr (G::kFloored) total = fma(fma(own[v].scale, splat(G::kZero), own[v].floor), splat(met.sum), total);
    totals[row][v] = total;
  });
}

// Reads a span's scales from its header, and adds what its zeros contribute.
template <class G, int Rows, int Vectors>
[[gnu::always_inline]] inline void begin_span(const Inputs<G>* x, const QuantizedPanels<G>& panels,
                                              const std::byte* header, int64_t ahead, Floats (&scales)[Vectors],
                                              Floats (&totals)[Rows][Vectors]) {
  HEADLONG_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    if (v % kPanelVectors == 0) prefetch<kReadsFar>(in_panel(header, v, panels.bytes), ahead);
    scales[v] = load_scales(in_panel(header, v, panels.bytes), panels.header.type, channel_of(v));
  }
  if (!panels.header.has_zeros) return;
  const int8_t* offsets = reinterpret_cast<const int8_t*>(header + panels.header_bytes) - kPanel;
  for_each_sum<Rows, Vectors>([&](int row, int v) {
    const Floats floor = scales[v] * load_offsets(in_panel(offsets, v, panels.bytes) + channel_of(v));
    totals[row][v] = fma(floor, splat(x[row * int64_t{panels.blocks}].sum), totals[row][v]);
  });
}

template <class G, int Rows, int Width>
[[gnu::noinline]] void multiply_tile(const Inputs<G>* x, const QuantizedPanels<G>& panels, int panel,
                                     Table<float> out) {
  constexpr int kVectors = Width * kPanelVectors;
  const int64_t blocks = panels.blocks, bytes = panels.bytes, within_span = (int64_t{1} << panels.header.shift) - 1;
  const std::byte* origin =
      panels.data + panel * bytes + (G::kFp4 ? panels.header_bytes : 0);  // past the headers so far
  Floats totals[Rows][kVectors] = {}, scales[kVectors] = {};
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t ahead = weights_ahead<Width>((blocks - block) * sizeof(typename G::Block), bytes);
    if constexpr (G::kScaledBySpan) {
      if (!(block & within_span)) {
        begin_span(x + block, panels, origin + block * sizeof(G), ahead, scales, totals);
        origin += panels.header_bytes;
      }
    }
    const G* group = reinterpret_cast<const G*>(origin) + block / G::kBlocks;
    add_block<G, Rows, Width>(x + block, blocks, group, block % G::kBlocks, bytes, ahead, scales, totals);
  }
  for_each_sum<Rows, kVectors>([&](int row, int v) {
    store(out[row] + v * kLanes, totals[row][v] * factors_of(panels, panel + v / kPanelVectors, channel_of(v)));
  });
}

template <class G>
void multiply_patch(const std::byte* inputs, const Matrix& matrix, int first_panel, Table<float> out) {
  const QuantizedPanels<G> panels(matrix, first_panel);
  const Inputs<G>* x = reinterpret_cast<const Inputs<G>*>(inputs);
  for_each_tile(out.rows, out.width / kPanel, [&](auto height, auto width, int row, int panel) {
    const Table<float> own = {out[row] + panel * kPanel, height, width * kPanel, out.stride};
    multiply_tile<G, height, width>(x + row * int64_t{panels.blocks}, panels, panel, own);
  });
}

// All that depends on the form. The rest is compiled once.
struct IntegerKernels {
  int64_t row_bytes;  // of a row's `Inputs`
  void (*quantize_row)(const float*, const Matrix&, std::byte*);
  void (*multiply_patch)(const std::byte*, const Matrix&, int, Table<float>);
};

void multiply_integers(std::span<const Linear> products, const IntegerKernels& kernels, Pool& pool) {
  const int task_rows = ceil_div(8192, products[0].weight.in);
  std::vector<int64_t> first_rows = {0};
  for (const Linear& op : products) first_rows.push_back(first_rows.back() + op.x.rows);
  std::byte* x = pool.shared().get<std::byte>(first_rows.back() * kernels.row_bytes);
  const auto inputs = [&](int number, int row) { return x + (first_rows[number] + row) * kernels.row_bytes; };
  const auto count = [&](const Linear& op) { return ceil_div(op.x.rows, task_rows); };
  for_each_task(products, pool, count, [&](int number, int task, Scratch&) {
    const Linear& op = products[number];
    for (int row = task * task_rows; row < std::min(op.x.rows, (task + 1) * task_rows); ++row) {
      kernels.quantize_row(op.x[row], op.weight, inputs(number, row));
    }
  });
  for_each_patch(products, pool, [&](int number, int row, int panel, Table<float> out) {
    kernels.multiply_patch(inputs(number, row), products[number].weight, panel, out);
  });
}

}  // namespace

void multiply_quantized(std::span<const Linear> products, Pool& pool) {
  for (const Linear& op : products) check_indices(op.weight);
  const Matrix& shape = products[0].weight;
  with_group(shape.format, [&]<class G>() {
    if constexpr (!G::kFp8) {
      const int64_t row_bytes = shape.groups(G::kInputs) * G::kBlocks * sizeof(Inputs<G>);
      const bool rounds = G::kGguf || !(shape.exact || shape.scale_index);
      if (rounds) return multiply_integers(products, {row_bytes, quantize_row<G>, multiply_patch<G>}, pool);
    }
    multiply_widened(products, pool);
  });
}

}  // namespace headlong::HEADLONG_ISA

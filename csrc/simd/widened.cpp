// Products of quantized weights with unrounded activations: FP8's, and those of a matrix that asks for it or whose
// scales change within a block.
//
// A few inputs of a tile's panels at a time are widened into the first-level cache, and multiplied as floats are. Each
// output still sums its inputs in order.
#include <utility>

#include "simd/dequantize.h"
#include "simd/patches.h"

namespace headlong::HEADLONG_ISA {
namespace {

constexpr int kWidenedInputs = 64;

// Multiplies by the blocks from `first` up to `end`. widen(panel, block, out) fills [kDepth][kPanel].
template <class T, class G, class Widen>
void multiply_blocks(Table<const float> x, const QuantizedPanels<G>& panels, int skip, int first, int end,
                     Table<float> out, const Widen& widen) {
  constexpr int kStep = kWidenedInputs / G::kDepth;
  alignas(64) T weights[kTilePanels][kWidenedInputs * kPanel];
  const int count = out.width / kPanel;
  for (int start = first; start < end; start += kStep) {
    const int stop = std::min(end, start + kStep), origin = start * G::kDepth - skip;
    const int from = std::max(origin, 0), depth = std::min(x.width, stop * G::kDepth - skip) - from;
    const int64_t ahead = weights_ahead<kTilePanels>((panels.blocks - start) * sizeof(G), panels.bytes);
    const T* starts[kTilePanels];
    for (int panel = 0; panel < count; ++panel) {
      for (int block = start; block < stop; ++block) {
        const G* group = &panels.group(panel, block);
        for (int line = -64; line < int{sizeof(G)}; line += 64) prefetch<kReadsFar>(group, ahead + line);
        widen(panel, block, weights[panel] + (block - start) * G::kDepth * kPanel);
      }
      starts[panel] = weights[panel] + (from - origin) * kPanel;
    }
    multiply<T>({x.data + from, x.rows, depth, x.stride}, {starts, count, depth, kPanel}, out,
                start == first ? Sum::kFromZero : Sum::kOntoOutput);
  }
}

// The values are multiplied as they are, and each span's sums are then scaled. Few rows read them as float16, and more
// as float32, which holds the same numbers.
void multiply_fp8(Table<const float> x, const Matrix& matrix, int first_panel, Table<float> out) {
  const QuantizedPanels<Fp8Group> panels(matrix, first_panel);
  alignas(64) float memory[round_up(kTaskRows, kTileRows)][kTilePanels * kPanel];
  const Table<float> sums = {memory[0], out.rows, out.width, kTilePanels * kPanel};
  for (int first = 0, end; first < panels.blocks; first = end) {
    end = std::min<int64_t>(panels.blocks, first + (int64_t{1} << panels.header.shift));
    if (x.rows <= kTileRows) {
      multiply_blocks<Float16>(x, panels, matrix.skip, first, end, sums,
                               [&](int panel, int block, Float16* to) { widen_fp8(panels.block(panel, block), to); });
    } else {
      multiply_blocks<float>(x, panels, matrix.skip, first, end, sums, [&](int panel, int block, float* to) {
        Float16 halves[Fp8Group::kDepth * kPanel];
        widen_fp8(panels.block(panel, block), halves);
        for (int i = 0; i < Fp8Group::kDepth * kPanel; i += kLanes) store(to + i, load(halves + i));
      });
    }
    for (int j = 0; j < out.width; j += kLanes) {
      const Floats scale = load_scales(panels.scales(j / kPanel, first), panels.header.type, j % kPanel) * kFp8Unit;
      for (int row = 0; row < out.rows; ++row) {
        store(out[row] + j, fma(load(sums[row] + j), scale, first ? load(out[row] + j) : Floats{}));
      }
    }
  }
}

void multiply_dequantized(Table<const float> x, const Matrix& matrix, int first_panel, Table<float> out) {
  with_group(matrix.format, [&]<class G>() {
    if constexpr (!G::kGguf) {
      const QuantizedPanels<G> panels(matrix, first_panel);
      multiply_blocks<float>(x, panels, matrix.skip, 0, panels.blocks, out,
                             [&](int panel, int block, float* to) { dequantize(matrix, panels, panel, block, to); });
    }
  });
}

// The products, on copies of their inputs in the stored order.
std::vector<Linear> reorder_inputs(std::span<const Linear> products, Pool& pool) {
  const int in = products[0].weight.in, task_rows = ceil_div(8192, in);
  std::vector<Linear> copies(products.begin(), products.end());
  int64_t rows = 0;
  for (const Linear& op : products) rows += op.x.rows;
  float* free = pool.shared().get<float>(rows * in);
  for (Linear& op : copies) op.x = {std::exchange(free, free + int64_t{op.x.rows} * in), op.x.rows, in, in};
  const auto count = [&](const Linear& op) { return ceil_div(op.x.rows, task_rows); };
  for_each_task(products, pool, count, [&](int number, int task, Scratch&) {
    const Linear& op = products[number];
    for (int row = task * task_rows; row < std::min(op.x.rows, (task + 1) * task_rows); ++row) {
      for (int k = 0; k < in; ++k) copies[number].x[row][k] = op.x[row][op.weight.order[k]];
    }
  });
  return copies;
}

}  // namespace

void multiply_widened(std::span<const Linear> products, Pool& pool) {
  const Matrix& shape = products[0].weight;
  const std::vector<Linear> copies = shape.order ? reorder_inputs(products, pool) : std::vector<Linear>{};
  if (shape.order) products = copies;
  const auto multiply_patch = shape.exact || shape.scale_index ? multiply_dequantized : multiply_fp8;
  for_each_patch(products, pool, [&](int number, int row, int panel, Table<float> out) {
    const Linear& op = products[number];
    multiply_patch({op.x[row], out.rows, shape.in, op.x.stride}, op.weight, panel, out);
  });
}

}  // namespace headlong::HEADLONG_ISA

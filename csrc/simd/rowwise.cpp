// The ops that treat each row alone: norms, activations and rotations.
#include "simd/isa.h"
#include "simd/vector.h"

namespace headlong::HEADLONG_ISA {
namespace {

void rotate(float* head, const float* cos, int half) {
  const float* sin = cos + half;
  for (int i = 0; i < half; ++i) {
    const float low = head[i], high = head[i + half];
    head[i] = low * cos[i] - high * sin[i];
    head[i + half] = high * cos[i] + low * sin[i];
  }
}

template <class T>
void write_cell(const Cache& cache, int cell, const float* keys, const float* values) {
  const int page = cell / kPanel, offset = cell % kPanel, dim = cache.head_dim;
  for (int head = 0; head < cache.heads; ++head) {
    T* key = cache.key_page<T>(page, head) + offset;
    T* value = cache.value_page<T>(page, head) + offset * cache.value_stride();
    for (int i = 0; i < dim; ++i) narrow(values[head * dim + i], value[i]);
    Floats zeros{};  // unless a value is not finite; the padding up to whole vectors is zero
    for (int i = 0; i < dim; i += kLanes) zeros += load(value + i) * 0;
    const bool sound = !any(zeros != 0);
    if (!sound) std::fill_n(value, dim, T{});
    for (int i = 0; i < dim; ++i) narrow(sound ? keys[head * dim + i] : NAN, key[i * kPanel]);
  }
}

}  // namespace

void rms_norm(const RmsNorm& op, Pool& pool, int rows) {
  const int width = op.stream.width;
  for_each_row(pool, rows, width, [&](int row) {
    float* stream = op.stream[row];
    Floats squares{};
    for (int i = 0; i < width; i += kLanes) {
      Floats x = load(stream + i, width - i, 0);
      if (op.update.data) store(stream + i, width - i, x += load(op.update[row] + i, width - i, 0));
      squares = fma(x, x, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / width + op.eps);
    for (int i = 0; i < width; ++i) op.out[row][i] = stream[i] * scale * op.weight[i];
  });
}

void gated_silu(const GatedSilu& op, Pool& pool, int rows) {
  const int width = op.out.width;
  for_each_row(pool, rows, op.x.width, [&](int row) {
    for (int i = 0; i < width; i += kLanes) {
      const Floats gate = load(op.x[row] + i, width - i, 0), up = load(op.x[row] + width + i, width - i, 0);
      const Floats decay = exp(gate < 0 ? gate : -gate);
      store(op.out[row] + i, width - i, gate * (gate < 0 ? decay : splat(1)) / (1 + decay) * up);
    }
  });
}

void rotate_and_cache(const RotateAndCache& op, Pool& pool, int rows) {
  const int dim = op.cache.head_dim, kv_width = op.cache.heads * dim, query_width = op.qkv.width - 2 * kv_width;
  for (int row = 0; row < rows; ++row) {
    require(within(op.rows.position[row], op.rotations.rows), "a position is beyond the rotary table");
    require(op.rows.cell[row] / kPanel < op.cache.pages, "no such cell");
  }
  for_each_row(pool, rows, op.qkv.width, [&](int row) {
    float* qkv = op.qkv[row];
    for (int i = 0; i < query_width + kv_width; i += dim) rotate(qkv + i, op.rotations[op.rows.position[row]], dim / 2);
    if (op.rows.cell[row] < 0) return;
    with_float_type(op.cache.format, [&]<class T>(T) {
      write_cell<T>(op.cache, op.rows.cell[row], qkv + query_width, qkv + query_width + kv_width);
    });
  });
}

}  // namespace headlong::HEADLONG_ISA

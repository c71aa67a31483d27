// Applying RoPE to queries and keys, and writing a step's rows to the KV cache.
#include "simd/isa.h"
#include "simd/rowwise.h"

namespace headlong::HEADLONG_ISA {
namespace {

template <bool Interleaved>
void rotate(float* head, const float* cos, int half) {
  const float* sin = cos + half;
  for (int i = 0; i < half; ++i) {
    float &first = head[Interleaved ? 2 * i : i], &second = head[Interleaved ? 2 * i + 1 : i + half];
    const float low = first, high = second;
    first = low * cos[i] - high * sin[i];
    second = high * cos[i] + low * sin[i];
  }
}

void check_rows(const Rows& rows, int count, const Table<float>& rotations, const LayerCache& cache) {
  for (int row = 0; row < count; ++row) {
    require(!rotations.data || within(rows.position[row], rotations.rows), "a position is beyond the rotary table");
    const int slot = rows.slot[row], index = rows.cell[row];
    if (slot < 0) continue;
    require(slot < cache.page_table.rows && within(index, int64_t{cache.page_table.width} * kPanel), "no such cell");
    require(within(cache.page_table[slot][index / kPanel], cache.pages), "no such page");
  }
}

void write_cell(const LayerCache& cache, const Rows& rows, int row, const float* keys, const float* values) {
  if (rows.slot[row] < 0) return;
  const int page = cache.page_table[rows.slot[row]][rows.cell[row] / kPanel], offset = rows.cell[row] % kPanel;
  const int key_dim = cache.key_dim, value_dim = cache.value_dim;
  const float key_factor = 1 / cache.key_scale, value_factor = 1 / cache.value_scale;
  with_cache_type(cache.format, [&]<class T>(T) {
    for (int head = 0; head < cache.heads; ++head) {
      T* key = cache.key_page<T>(page, head) + offset;
      T* value = cache.value_page<T>(page, head) + offset * cache.value_stride();
      for (int i = 0; i < value_dim; ++i) narrow(values[head * value_dim + i] * value_factor, value[i]);
      Floats zeros{};  // unless a value is not finite; the padding up to whole vectors is zero
      for (int i = 0; i < value_dim; i += kLanes) zeros += load(value + i) * 0;
      const bool sound = !any(zeros != 0);
      if (!sound) std::fill_n(value, value_dim, T{});
      for (int i = 0; i < key_dim; ++i) narrow(sound ? keys[head * key_dim + i] * key_factor : NAN, key[i * kPanel]);
    }
  });
}

}  // namespace

void rotate_and_cache(const RotateAndCache& op, Pool& pool, int rows) {
  const int dim = op.cache.key_dim, kv_width = op.cache.heads * dim, query_width = op.qkv.width - 2 * kv_width;
  check_rows(op.rows, rows, op.rotations, op.cache);
  for_each_row(pool, rows, op.qkv.width, [&](int row) {
    float* qkv = op.qkv[row];
    for (int i = 0; i < query_width + kv_width; i += dim) {
      if (op.norms) normalize_row(qkv + i, (*op.norms)[i >= query_width].of_row(row), qkv + i);
      if (op.rotations.data) rotate<false>(qkv + i, op.rotations[op.rows.position[row]], op.rotations.width / 2);
    }
    write_cell(op.cache, op.rows, row, qkv + query_width, qkv + query_width + kv_width);
  });
}

void rotate_and_cache_latent(const RotateAndCacheLatent& op, Pool& pool, int rows) {
  check_rows(op.rows, rows, op.rotations, op.cache);
  const auto turn = op.interleaved ? rotate<true> : rotate<false>;
  for_each_row(pool, rows, op.compressed.width + op.queries.count * op.queries.width, [&](int row) {
    const float* cos = op.rotations[op.rows.position[row]];
    float *latent = op.compressed[row], *key = latent + op.cache.value_dim;
    for (int head = 0; head < op.queries.count; ++head) turn(op.queries.head(head)[row], cos, op.rotations.width / 2);
    turn(key, cos, op.rotations.width / 2);
    normalize_row(latent, op.norm.of_row(row), latent);
    write_cell(op.cache, op.rows, row, key, latent);
  });
}

}  // namespace headlong::HEADLONG_ISA

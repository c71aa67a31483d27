// Applying RoPE to queries and keys, and writing a step's rows to the KV cache.
#include <array>

#include "simd/common.h"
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

struct ValueRule {
  bool from_key = false, normalized = false;
  float eps = 0, scale = 1;

  explicit ValueRule(const Argument& given) {
    if (given.is_none()) return;
    from_key = given["from_key"], normalized = !given["eps"].is_none();
    eps = given["eps"].or_null(), scale = given["scale"];
  }

  // `out` may be `x`.
  void apply(const float* x, int width, float* out) const {
    Floats squares{};
    for (int i = 0; normalized && i < width; i += kLanes) {
      const Floats some = load(x + i, width - i, 0);
      squares = fma(some, some, squares);
    }
    const float factor = normalized ? scale / std::sqrt(sum_of(squares) / width + eps) : scale;
    for (int i = 0; i < width; ++i) out[i] = x[i] * factor;
  }
};

void check_positions(const Rows& rows, int count, const Table<float>& rotations) {
  for (int row = 0; rotations.data && row < count; ++row) {
    require(within(rows.position[row], rotations.rows), "a position is beyond the rotary table");
  }
}

void check_rows(const Rows& rows, int count, const Table<float>& rotations, const LayerCache& cache) {
  check_positions(rows, count, rotations);
  for (int row = 0; row < count; ++row) {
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
      std::fill(value + value_dim, value + cache.value_stride(), T{});  // the page may have held another layout
      Floats zeros{};                                                   // unless a value is not finite
      for (int i = 0; i < value_dim; i += kLanes) zeros += load(value + i) * 0;
      const bool finite = !any(zeros != 0);
      if (!finite) std::fill_n(value, value_dim, T{});
      for (int i = 0; i < key_dim; ++i) narrow(finite ? keys[head * key_dim + i] * key_factor : NAN, key[i * kPanel]);
    }
  });
}

}  // namespace

HEADLONG_OP(rotate_and_cache) {
  const Table<float> qkv = args["qkv"], rotations = args["rotations"].or_null();
  const Rows rows = args["rows"];
  const LayerCache cache = args["cache"];
  const bool normed = !args["norms"].is_none();
  const auto norms = normed ? std::array<Norm, 2>{{args["norms"][0], args["norms"][1]}} : std::array<Norm, 2>{};
  const bool ruled = !args["value_rule"].is_none();
  const ValueRule rule(args["value_rule"]);
  const int dim = cache.key_dim, key_width = cache.heads * dim, value_width = cache.heads * cache.value_dim;
  const int query_width = qkv.width - key_width - (rule.from_key ? 0 : value_width);
  require_shapes((rule.from_key ? cache.value_dim == dim : cache.value_dim <= dim) && query_width % dim == 0 &&
                 query_width >= 0 && rotations.width <= dim &&
                 (!normed || (norms[0].weight.size == dim && norms[1].weight.size == dim)));
  args.by_row(qkv, rows.cell);
  const Table<float> copies = rule.from_key ? args.workspace(1, value_width) : Table<float>{};
  return [=](Pool& pool, int num_rows) {
    check_rows(rows, num_rows, rotations, cache);
    for_each_row(pool, num_rows, qkv.width, [&](int row) {
      float *x = qkv[row], *keys = x + query_width, *values = rule.from_key ? copies[row] : keys + key_width;
      for (int i = 0; ruled && i < value_width; i += cache.value_dim) {
        rule.apply((rule.from_key ? keys : values) + i, cache.value_dim, values + i);
      }
      for (int i = 0; i < query_width + key_width; i += dim) {
        if (normed) normalize_row(x + i, norms[i >= query_width].of_row(row), x + i);
        if (rotations.data) rotate<false>(x + i, rotations[rows.position[row]], rotations.width / 2);
      }
      write_cell(cache, rows, row, keys, values);
    });
  };
}

HEADLONG_OP(rotate_queries) {
  const Heads queries = args["queries"];
  const Table<float> rotations = args["rotations"];
  const Rows rows = args["rows"];
  const Norm norm = args["norm"];
  require_shapes(rotations.width <= queries.width && norm.weight.size == queries.width);
  args.by_row(queries, rows.position);
  return [=](Pool& pool, int num_rows) {
    check_positions(rows, num_rows, rotations);
    for_each_row(pool, num_rows, queries.count * queries.width, [&](int row) {
      for (int head = 0; head < queries.count; ++head) {
        float* x = queries.head(head)[row];
        normalize_row(x, norm.of_row(row), x);
        rotate<false>(x, rotations[rows.position[row]], rotations.width / 2);
      }
    });
  };
}

HEADLONG_OP(rotate_and_cache_latent) {
  const Heads queries = args["queries"];
  const Table<float> compressed = args["compressed"], rotations = args["rotations"].or_null();
  const Norm norm = args["norm"];
  const Rows rows = args["rows"];
  const LayerCache cache = args["cache"];
  const bool interleaved = args["interleaved"];
  require_shapes(cache.heads == 1 && queries.width == cache.key_dim && fits(rotations, cache.key_dim) &&
                 compressed.width == cache.value_dim + cache.key_dim && norm.weight.size == cache.value_dim);
  args.by_row(queries, compressed, rows.cell);
  return [=](Pool& pool, int num_rows) {
    check_rows(rows, num_rows, rotations, cache);
    const auto rope = interleaved ? rotate<true> : rotate<false>;
    for_each_row(pool, num_rows, compressed.width + queries.count * queries.width, [&](int row) {
      float *latent = compressed[row], *key = latent + cache.value_dim;
      if (rotations.data) {
        const float* cos = rotations[rows.position[row]];
        for (int head = 0; head < queries.count; ++head) rope(queries.head(head)[row], cos, rotations.width / 2);
        rope(key, cos, rotations.width / 2);
      }
      normalize_row(latent, norm.of_row(row), latent);
      write_cell(cache, rows, row, key, latent);
    });
  };
}

}  // namespace headlong::HEADLONG_ISA

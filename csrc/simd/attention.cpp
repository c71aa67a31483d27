// Paged attention with tree masks.
//
// A row's softmax is taken over fixed spans of sequence index, and the spans are merged in order. A draft node first
// gathers its ancestors at the indices that they would have if accepted. So a row's result does not depend on its
// neighbours, on whether it is prompt, decoding or draft, or on which threads take its spans.
#include <vector>

#include "simd/isa.h"
#include "simd/panels.h"

namespace headlong::HEADLONG_ISA {
namespace {

constexpr int kSpanPages = 16;
constexpr int kSpan = kSpanPages * kPanel;
constexpr int kTileQueries = 48;  // query vectors that share one read of the cache

// Rows of one sequence that attend together: a run of known tokens, or one draft node.
struct Tile {
  int first_row, rows;
  const int32_t* pages;
  int depth;       // of the draft node; otherwise 0
  int most_seen;   // by any of the rows
  int first_span;  // among all tiles' spans
  int spans() const { return ceil_div(most_seen, kSpan); }
};

std::vector<Tile> make_tiles(const Attention& op, int rows, int tile_rows) {
  std::vector<Tile> tiles;
  for (int row = 0; row < rows; ++row) {
    const int entry = op.rows.entry[row], visible = op.rows.visible[row];
    if (entry < 0) continue;
    require(entry < op.entries.slot.size && within(op.entries.slot[entry], op.page_table.rows), "no such slot");
    int depth = 0, reach = visible;
    for (int word = 0; word < op.rows.ancestors.width; ++word) {
      const uint32_t bits = op.rows.ancestors[row][word];
      depth += std::popcount(bits);
      if (bits) reach = visible + 32 * word + std::bit_width(bits);
    }
    require(visible > 0 && ceil_div(reach, kPanel) <= op.page_table.width, "a row sees beyond the page table");
    Tile* last = tiles.empty() ? nullptr : &tiles.back();
    if (!last || op.rows.entry[row - 1] != entry || depth || last->depth || last->rows == tile_rows) {
      const int first_span = last ? last->first_span + last->spans() : 0;
      last = &tiles.emplace_back(Tile{row, 0, op.page_table[op.entries.slot[entry]], depth, 0, first_span});
    }
    for (int page = last->most_seen / kPanel; page * kPanel < reach; ++page) {
      require(within(last->pages[page], op.cache.pages), "no such page");
    }
    ++last->rows;
    last->most_seen = std::max(last->most_seen, visible + depth);
  }
  return tiles;
}

// A softmax in progress. For each query: its weighted sum of values, then its largest score and its sum of weights.
struct Partial {
  float* data;
  int queries, width;

  static int stride(int width) { return width + kPanel; }
  float* values(int query) const { return data + query * stride(width); }
  float& peak(int query) const { return values(query)[width]; }
  float& weight(int query) const { return values(query)[width + 1]; }

  void clear() const {
    std::fill_n(data, queries * stride(width), 0.0f);
    for (int query = 0; query < queries; ++query) peak(query) = -INFINITY;
  }

  void merge(const Partial& next) const {
    for (int query = 0; query < queries; ++query) {
      if (next.weight(query) == 0) continue;
      const float top = std::max(peak(query), next.peak(query));
      const Floats factors = exp(Floats{peak(query) - top, next.peak(query) - top});
      float *ours = values(query), *theirs = next.values(query);
      for (int i = 0; i < width; i += kLanes)
        store(ours + i, load(ours + i) * factors[0] + load(theirs + i) * factors[1]);
      weight(query) = weight(query) * factors[0] + next.weight(query) * factors[1];
      peak(query) = top;
    }
  }
};

// Turns the first `seen` of `padded` scores into weights, and the rest, whatever they held, into 0.
void soften(float* scores, int seen, int padded, float& peak, float& weight) {
  if (seen <= 0) return void(std::fill_n(scores, padded, 0.0f));
  std::fill(scores + std::min(seen, padded), scores + padded, -INFINITY);
  Floats peaks = splat(-INFINITY), sums{};
  for (int i = 0; i < padded; i += kLanes) peaks = max(load(scores + i), peaks);
  peak = max_of(peaks);
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    sums += weights;
  }
  weight = sum_of(sums);
}

// One tile's queries for one key/value head.
template <class T>
class HeadAttention {
 public:
  HeadAttention(const Attention& op, const Tile& tile, int head, Scratch& scratch)
      : op_(op), tile_(tile), head_(head), dim_(op.cache.head_dim), width_(op.cache.value_stride()) {
    group_ = op.queries.width / dim_ / op.cache.heads;
    count_ = tile.rows * group_;
    const int partial = count_ * Partial::stride(width_), copies = tile.depth ? 2 * kSpan * width_ : 0;
    queries_ = scratch.get<float>(count_ * (width_ + kSpan) + 2 * partial + copies);
    scores_ = queries_ + count_ * width_;
    total = partial_at(scores_ + count_ * kSpan);
    next = partial_at(total.data + partial);
    copies_ = reinterpret_cast<T*>(next.data + partial);
    for (int query = 0; query < count_; ++query) {
      const float* from = vector_of(op.queries, query);
      for (int i = 0; i < dim_; ++i) queries_[query * width_ + i] = from[i] * op.scale;
    }
    total.clear();
  }

  Partial partial_at(float* data) const { return {data, count_, width_}; }

  void attend(int span, const Partial& out) {
    const int start = span * kSpan, length = std::min(kSpan, tile_.most_seen - start), pages = ceil_div(length, kPanel);
    const T *keys[kSpanPages], *values[kSpanPages];
    for (int page = 0; page < pages; ++page) locate(span * kSpanPages + page, keys[page], values[page]);

    out.clear();
    multiply<T>({queries_, count_, dim_, width_}, {keys, pages, dim_, kPanel}, {scores_, count_, kSpan, kSpan});
    for (int query = 0; query < count_; ++query) {
      const int seen = op_.rows.visible[tile_.first_row + query / group_] + tile_.depth - start;
      soften(scores_ + query * kSpan, seen, pages * kPanel, out.peak(query), out.weight(query));
    }
    for (int page = 0; page < pages; ++page) {
      const int depth = std::min(kPanel, length - page * kPanel);  // never an unwritten value: 0 * NaN is not 0
      for (int column = 0; column < width_; column += kTilePanels * kPanel) {
        const int count = std::min(kTilePanels, (width_ - column) / kPanel);
        const T* starts[kTilePanels];
        for (int i = 0; i < count; ++i) starts[i] = values[page] + column + i * kPanel;
        multiply<T>({scores_ + page * kPanel, count_, depth, kSpan}, {starts, count, depth, width_},
                    {out.data + column, count_, width_, Partial::stride(width_)}, Sum::kOntoOutput);
      }
    }
  }

  void write() const {
    for (int query = 0; query < count_; ++query) {
      float* to = vector_of(op_.out, query);
      for (int i = 0; i < dim_; ++i) to[i] = total.values(query)[i] / total.weight(query);
    }
  }

  Partial total, next;

 private:
  float* vector_of(const Table<float>& table, int query) const {
    return table[tile_.first_row + query / group_] + (head_ * group_ + query % group_) * dim_;
  }

  // Finds the sequence's `page`-th page, or builds it as it would be if the tile's draft node were accepted.
  void locate(int page, const T*& keys, const T*& values) const {
    const Cache& cache = op_.cache;
    const int visible = op_.rows.visible[tile_.first_row], start = page * kPanel;
    keys = cache.key_page<T>(tile_.pages[page], head_);
    values = cache.value_page<T>(tile_.pages[page], head_);
    if (!tile_.depth || start + kPanel <= visible) return;

    T *key_copy = copies_ + page % kSpanPages * 2 * kPanel * width_, *value_copy = key_copy + kPanel * width_;
    keys = static_cast<T*>(std::memcpy(key_copy, keys, sizeof(T) * kPanel * dim_));
    values = static_cast<T*>(std::memcpy(value_copy, values, sizeof(T) * kPanel * width_));
    const int32_t* words = op_.rows.ancestors[tile_.first_row];
    for (int node = 0, index = visible; index < std::min(start + kPanel, tile_.most_seen); ++node) {
      if (!(words[node / 32] >> node % 32 & 1)) continue;
      const int source = tile_.pages[(visible + node) / kPanel], from = (visible + node) % kPanel, to = index++ - start;
      if (to < 0) continue;
      for (int i = 0; i < dim_; ++i) key_copy[i * kPanel + to] = cache.key_page<T>(source, head_)[i * kPanel + from];
      std::copy_n(cache.value_page<T>(source, head_) + from * width_, width_, value_copy + to * width_);
    }
  }

  const Attention& op_;
  const Tile& tile_;
  int head_, dim_, width_, group_, count_;
  float *queries_, *scores_;
  T* copies_;
};

template <class T>
void attend_tiles(const Attention& op, Pool& pool, const std::vector<Tile>& tiles, int tile_queries) {
  const int heads = op.cache.heads, count = static_cast<int>(tiles.size());
  const int spans = tiles.back().first_span + tiles.back().spans();
  // With too few tiles to keep the threads evenly busy, each span is first made a task of its own.
  const bool split = pool.threads() > 1 && count * heads < 4 * pool.threads() && spans > count;
  const int64_t size = tile_queries * Partial::stride(op.cache.value_stride());
  float* stored = split ? pool.shared().get<float>(spans * heads * size) : nullptr;
  if (split) {
    pool.run(spans * heads, [&](int task, Scratch& scratch) {
      const int span = task / heads;
      const Tile& tile = *std::find_if(tiles.rbegin(), tiles.rend(), [&](auto& t) { return t.first_span <= span; });
      HeadAttention<T> head(op, tile, task % heads, scratch);
      head.attend(span - tile.first_span, head.partial_at(stored + task * size));
    });
  }
  pool.run(count * heads, [&](int task, Scratch& scratch) {
    const Tile& tile = tiles[count - 1 - task % count];  // a chunk's last rows see the most, so they start first
    HeadAttention<T> head(op, tile, task / count, scratch);
    for (int span = 0; span < tile.spans(); ++span) {
      if (!split) head.attend(span, head.next);
      head.total.merge(split ? head.partial_at(stored + ((tile.first_span + span) * heads + task / count) * size)
                             : head.next);
    }
    head.write();
  });
}

}  // namespace

void attention(const Attention& op, Pool& pool, int rows) {
  const int group = op.queries.width / op.cache.head_dim / op.cache.heads,
            tile_rows = std::max(1, kTileQueries / group);
  const std::vector<Tile> tiles = make_tiles(op, rows, tile_rows);
  if (tiles.empty()) return;
  with_float_type(op.cache.format, [&]<class T>(T) { attend_tiles<T>(op, pool, tiles, tile_rows * group); });
}

}  // namespace headlong::HEADLONG_ISA

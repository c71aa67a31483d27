// PagedAttention with tree masks and sliding windows, over keys and values or over MLA's latents.
//
// A row's softmax is taken over fixed spans of sequence index, and the spans are merged in order. A draft node first
// gathers its ancestors at the indices that they would have if accepted. So a row's result does not depend on its
// neighbours, on whether it is prefill, decode or a draft node, or on which threads take its spans.
#include <vector>

#include "simd/common.h"
#include "simd/panels.h"
#include "simd/rowwise.h"

namespace headlong::HEADLONG_ISA {
namespace {

constexpr int kSpanPages = 16;
constexpr int kSpan = kSpanPages * kPanel;
constexpr int kTileQueries = 48;  // query vectors that share one read of the KV cache

struct Attention {
  Heads queries, latent_queries;  // latent_queries.data may be null
  LayerCache cache;
  Rows rows;
  float scale, soft_cap;
  Table<float> bias;               // its data may be null
  List<float> sinks, query_gains;  // and so may theirs
  Table<float> out;
};

// Rows of one sequence that attend together: a run of known tokens, or one draft node.
struct Tile {
  int first_row, rows;
  const int32_t* pages;
  int depth;         // of the draft node; otherwise 0
  int start, end;    // the range of indices that any of the rows sees
  int spans_before;  // in all earlier tiles
  int first_span() const { return start / kSpan; }
  int spans() const { return ceil_div(end, kSpan) - first_span(); }
};

// The first index that a row sees.
int window_start(const Attention& op, int row) {
  return op.cache.window ? std::max(0, op.rows.place[row] + 1 - op.cache.window) : 0;
}

// A row sees the indices below this, and its ancestors.
int visible_to(const Attention& op, int row) {
  return op.cache.lengths.data ? op.cache.lengths[op.rows.slot[row]] : op.rows.visible[row];
}

// Whether a row can join the tile of the one before. Beams and samples read their common source together.
bool continues(const Attention& op, const Tile& tile, int row) {
  const int slot = op.rows.slot[row], before = op.rows.slot[row - 1], visible = visible_to(op, row);
  if (slot == before) return !tile.depth && visible >= tile.end;
  return op.cache.lengths.data && before >= 0 && visible == tile.end &&
         std::equal(tile.pages, tile.pages + ceil_div(visible, kPanel), op.cache.page_table[slot]);
}

std::vector<Tile> make_tiles(const Attention& op, int rows, int tile_rows) {
  const LayerCache& cache = op.cache;
  std::vector<Tile> tiles;
  for (int row = 0; row < rows; ++row) {
    const int slot = op.rows.slot[row];
    if (slot < 0) continue;
    require(slot < cache.page_table.rows, "no such slot");
    require(!op.query_gains.data || within(op.rows.position[row], op.query_gains.size), "a position has no gain");
    const int visible = visible_to(op, row);
    int depth = 0, reach = visible;
    for (int word = 0; !cache.lengths.data && word < op.rows.ancestors.width; ++word) {
      const uint32_t bits = op.rows.ancestors[row][word];
      depth += std::popcount(bits);
      if (bits) reach = visible + 32 * word + std::bit_width(bits);
    }
    require(visible > 0 && ceil_div(reach, kPanel) <= cache.page_table.width, "a row sees beyond the page table");
    require(!cache.window || within(op.rows.place[row], visible + depth), "a row does not see its own place");
    Tile* last = tiles.empty() ? nullptr : &tiles.back();
    if (!last || depth || last->rows == tile_rows || !continues(op, *last, row)) {
      const int before = last ? last->spans_before + last->spans() : 0, start = window_start(op, row);
      last = &tiles.emplace_back(Tile{row, 0, cache.page_table[slot], depth, start, std::min(start, visible), before});
    }
    for (int page = last->end / kPanel; page * kPanel < reach; ++page) {
      require(within(last->pages[page], cache.pages), "no such page");
    }
    ++last->rows;
    last->end = visible + depth;
  }
  return tiles;
}

// Adds each key's bias to the scores of `count` keys, of which the first lies `distance` ahead of the query.
void add_bias(float* scores, int count, int distance, List<float> bias) {
  const int first = distance + bias.size / 2;
  const int near = std::clamp(-first, 0, count), far = std::clamp(bias.size - first, near, count);
  for (int i = 0; i < near; ++i) scores[i] += bias[0];
  for (int i = near; i < far; ++i) scores[i] += bias[first + i];
  for (int i = far; i < count; ++i) scores[i] += bias[bias.size - 1];
}

// An online softmax. For each query: its weighted sum of values, then its largest score and its sum of weights.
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

// Turns the scores from `first` to `end` into weights, and the rest of the `padded`, whatever they held, into 0.
void softmax_span(float* scores, int first, int end, int padded, float& peak, float& weight) {
  first = std::max(first, 0), end = std::min(end, padded);
  if (first >= end) return void(std::fill_n(scores, padded, 0.0f));
  std::fill_n(scores, first, -INFINITY);
  std::fill(scores + end, scores + padded, -INFINITY);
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
      : op_(op), tile_(tile), head_(head), dim_(op.cache.key_dim), width_(op.cache.value_stride()) {
    const bool latent = op.latent_queries.data;
    group_ = op.queries.count / op.cache.heads;
    count_ = tile.rows * group_;
    query_stride_ = round_up(dim_, kPanel) + latent * width_;
    const int partial = count_ * Partial::stride(width_), transposed = latent * kTilePanels * kPanel * width_;
    const int copies = tile.depth ? kSpan * (dim_ + width_) : 0;
    queries_ = scratch.get<float>(count_ * (query_stride_ + kSpan) + 2 * partial + transposed + copies);
    scores_ = queries_ + count_ * query_stride_;
    total = partial_at(scores_ + count_ * kSpan);
    next = partial_at(total.data + partial);
    transposed_ = reinterpret_cast<T*>(next.data + partial);
    copies_ = transposed_ + transposed;
    scale_queries(op.queries, queries_);
    if (latent) scale_queries(op.latent_queries, queries_ + dim_);
    total.clear();
    for (int query = 0; op.sinks.data && query < count_; ++query) {  // the spans are then merged into the sink
      total.peak(query) = op.sinks[head * group_ + query % group_];
      total.weight(query) = 1;
    }
  }

  Partial partial_at(float* data) const { return {data, count_, width_}; }

  // Leaves out the span's pages that no row sees: they would only add zeros.
  void attend(int span, const Partial& out) {
    const int start = std::max(span * kSpan, tile_.start / kPanel * kPanel);
    const int length = std::min((span + 1) * kSpan, tile_.end) - start, pages = ceil_div(length, kPanel);
    const T *keys[kSpanPages], *values[kSpanPages];
    for (int page = 0; page < pages; ++page) locate(start / kPanel + page, keys[page], values[page]);

    out.clear();
    multiply<T>({queries_, count_, dim_, query_stride_}, {keys, pages, dim_, kPanel}, {scores_, count_, kSpan, kSpan});
    if (op_.latent_queries.data) add_latent_scores(values, pages);
    for (int query = 0; query < count_; ++query) {
      float* scores = scores_ + query * kSpan;
      for (int i = 0; op_.soft_cap && i < length; i += kLanes)
        store(scores + i, capped(load(scores + i), op_.soft_cap));
      const int row = tile_.first_row + query / group_, end = visible_to(op_, row) + tile_.depth;
      if (op_.bias.data) {
        add_bias(scores, length, start - op_.rows.place[row],
                 {op_.bias[head_ * group_ + query % group_], op_.bias.width});
      }
      softmax_span(scores, window_start(op_, row) - start, end - start, pages * kPanel, out.peak(query),
                   out.weight(query));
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
      const int dim = op_.cache.value_dim;
      float* to = op_.out[tile_.first_row + query / group_] + (head_ * group_ + query % group_) * dim;
      for (int i = 0; i < dim; ++i) to[i] = total.values(query)[i] / total.weight(query) * op_.cache.value_scale;
    }
  }

  Partial total, next;

 private:
  void scale_queries(const Heads& heads, float* to) const {
    for (int query = 0; query < count_; ++query, to += query_stride_) {
      const int row = tile_.first_row + query / group_;
      const float* from = heads.head(head_ * group_ + query % group_)[row];
      const float gain = op_.query_gains.data ? op_.query_gains[op_.rows.position[row]] : 1;
      const float scale = op_.scale * op_.cache.key_scale * gain;
      for (int i = 0; i < heads.width; ++i) to[i] = from[i] * scale;
    }
  }

  // An MLA latent is stored once, as a value. Transposing it into a key here costs little beside all the heads' work.
  void add_latent_scores(const T* const* values, int pages) const {
    const int depth = op_.cache.value_dim;
    for (int page = 0; page < pages; page += kTilePanels) {
      const int count = std::min(kTilePanels, pages - page);
      T* keys[kTilePanels];
      for (int i = 0; i < count; ++i)
        transpose_panel(values[page + i], width_, width_, keys[i] = transposed_ + i * kPanel * width_);
      multiply<T>({queries_ + dim_, count_, depth, query_stride_}, {keys, count, depth, kPanel},
                  {scores_ + page * kPanel, count_, count * kPanel, kSpan}, Sum::kOntoOutput);
    }
  }

  // Finds the sequence's `page`-th page, or builds it as it would be if the tile's draft node were accepted.
  void locate(int page, const T*& keys, const T*& values) const {
    const Cache& cache = op_.cache;
    const int visible = op_.rows.visible[tile_.first_row], start = page * kPanel;
    keys = cache.key_page<T>(tile_.pages[page], head_);
    values = cache.value_page<T>(tile_.pages[page], head_);
    if (!tile_.depth || start + kPanel <= visible) return;

    T *key_copy = copies_ + page % kSpanPages * kPanel * (dim_ + width_), *value_copy = key_copy + kPanel * dim_;
    keys = static_cast<T*>(std::memcpy(key_copy, keys, sizeof(T) * kPanel * dim_));
    values = static_cast<T*>(std::memcpy(value_copy, values, sizeof(T) * kPanel * width_));
    const int32_t* words = op_.rows.ancestors[tile_.first_row];
    for (int node = 0, index = visible; index < std::min(start + kPanel, tile_.end); ++node) {
      if (!(words[node / 32] >> node % 32 & 1)) continue;
      const int source = tile_.pages[(visible + node) / kPanel], from = (visible + node) % kPanel, to = index++ - start;
      if (to < 0) continue;
      for (int i = 0; i < dim_; ++i) key_copy[i * kPanel + to] = cache.key_page<T>(source, head_)[i * kPanel + from];
      std::copy_n(cache.value_page<T>(source, head_) + from * width_, width_, value_copy + to * width_);
    }
  }

  const Attention& op_;
  const Tile& tile_;
  int head_, dim_, width_, group_, count_, query_stride_;
  float *queries_, *scores_;
  T *transposed_, *copies_;
};

template <class T>
void attend_tiles(const Attention& op, Pool& pool, const std::vector<Tile>& tiles, int tile_queries) {
  const int heads = op.cache.heads, count = static_cast<int>(tiles.size());
  const int spans = tiles.back().spans_before + tiles.back().spans();
  // With too few tiles to keep the threads evenly busy, each span is first made a task of its own.
  const bool split = pool.threads() > 1 && count * heads < 4 * pool.threads() && spans > count;
  const int64_t size = tile_queries * Partial::stride(op.cache.value_stride());
  float* stored = split ? pool.shared().get<float>(spans * heads * size) : nullptr;
  if (split) {
    pool.run(spans * heads, [&](int task, Scratch& scratch) {
      const int span = task / heads;
      const Tile& tile = *std::find_if(tiles.rbegin(), tiles.rend(), [&](auto& t) { return t.spans_before <= span; });
      HeadAttention<T> head(op, tile, task % heads, scratch);
      head.attend(tile.first_span() + span - tile.spans_before, head.partial_at(stored + task * size));
    });
  }
  pool.run(count * heads, [&](int task, Scratch& scratch) {
    const Tile& tile = tiles[count - 1 - task % count];  // a chunk's last rows see the most, so they start first
    HeadAttention<T> head(op, tile, task / count, scratch);
    for (int span = 0; span < tile.spans(); ++span) {
      if (!split) head.attend(tile.first_span() + span, head.next);
      head.total.merge(split ? head.partial_at(stored + ((tile.spans_before + span) * heads + task / count) * size)
                             : head.next);
    }
    head.write();
  });
}

}  // namespace

HEADLONG_OP(attention) {
  Attention op = {args["queries"],
                  args["latent_queries"].or_null(),
                  args["cache"],
                  args["batch"]["rows"],
                  args["scale"],
                  args["soft_cap"],
                  args["bias"].or_null(),
                  args["sinks"].or_null(),
                  args["query_gains"].or_null(),
                  {}};
  const int heads = op.queries.count;
  require_shapes(heads % op.cache.heads == 0 && op.queries.width == op.cache.key_dim &&
                 (!op.bias.data || op.bias.rows == heads) && (!op.sinks.data || op.sinks.size == heads) &&
                 fits(op.latent_queries, op.cache.value_dim) &&
                 (!op.latent_queries.data || op.latent_queries.count == heads));
  args.by_row(op.queries, op.latent_queries, op.rows.slot);
  op.out = args.output(int64_t{heads} * op.cache.value_dim);
  return [=](Pool& pool, int rows) {
    const int group = heads / op.cache.heads, tile_rows = std::max(1, kTileQueries / group);
    const std::vector<Tile> tiles = make_tiles(op, rows, tile_rows);
    if (tiles.empty()) return;
    with_cache_type(op.cache.format, [&]<class T>(T) { attend_tiles<T>(op, pool, tiles, tile_rows * group); });
  };
}

}  // namespace headlong::HEADLONG_ISA

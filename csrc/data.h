// Views of tensors, and the named tuples that several kernel files share. headlong/kernels/data.py says what they mean.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace headlong {

constexpr float kMaxScore = 1e30f, kLeastLogprob = -30, kMostLogprob = -1e-4f;
constexpr int kBranches = 8;

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kSquaredRelu };

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Throws std::invalid_argument unless the condition holds.
[[noreturn]] void fail(const char* problem);
inline void require(bool condition, const char* problem) {
  if (!condition) fail(problem);
}
inline void require_shapes(bool agree) { require(agree, "the tensors' shapes do not agree"); }
inline bool within(int64_t index, int64_t size) { return 0 <= index && index < size; }

// The `length()` of an absent tensor, whose data is null.
constexpr int kAnyLength = INT_MAX;

template <class T>
struct List {
  T* data;
  int size;
  T& operator[](int index) const { return data[index]; }
  int length() const { return data ? size : kAnyLength; }
};

// [1]: how many rows of the tensors beside it are live.
struct Count : List<int32_t> {
  int length() const { return kAnyLength; }
};

template <class T>
struct Table {
  T* data;
  int rows, width;
  int64_t stride;
  T* operator[](int row) const { return data + row * stride; }
  int length() const { return data ? rows : kAnyLength; }
};

// Activations [rows][count][width].
struct Heads {
  float* data;
  int rows, count, width;
  int64_t stride, head_stride;
  Table<float> head(int index) const { return {data + index * head_stride, rows, width, stride}; }
  int length() const { return data ? rows : kAnyLength; }
};

// Whether a tensor is absent or has this width.
bool fits(const auto& tensor, int width) { return !tensor.data || tensor.width == width; }

// A contiguous [rows][width] of any float format.
struct Dense {
  const void* data;
  Format format;
  int rows, width;
};

// Floats are [panels][in][kPanel]. A quantized panel is its groups, with any spans' headers. Padding is zero.
struct Matrix {
  void* data;
  Format format;
  int out, in;
  int skip;  // leading inputs of its first group that belong to another shard
  SpanHeader header{};
  bool exact{};                  // its products leave the activations unrounded
  const int32_t* order{};        // [in], or null: the input that each stored one is
  const int32_t* scale_index{};  // [in], or null: each input's scale in the header of the one span

  int groups(int inputs) const { return ceil_div(skip + in, inputs); }
  int64_t panel_bytes(int inputs, int64_t group_bytes) const {
    return groups(inputs) * group_bytes + header.spans(groups(inputs)) * header.bytes();
  }
};

struct Stack {
  Matrix first;
  int count;
  int64_t bytes;  // of each
  Matrix operator[](int index) const {
    Matrix own = first;
    own.data = static_cast<std::byte*>(first.data) + index * bytes;
    if (own.order) own.order += int64_t{index} * own.in;
    if (own.scale_index) own.scale_index += int64_t{index} * own.in;
    return own;
  }
};

struct Norm {
  List<float> weight;
  const float* bias;  // may be null
  float eps;
  bool centered;
  Table<float> adapted;         // by adapter slot: an adapter's weight, and then its bias if there is one
  List<int32_t> adapter_slots;  // by row; empty if no row has an adapter

  Norm of_row(int row) const {
    if (row >= adapter_slots.size || !within(adapter_slots[row], adapted.rows)) return *this;
    float* own = adapted[adapter_slots[row]];
    return {{own, weight.size}, bias ? own + weight.size : nullptr, eps, centered, {}, {}};
  }
};

// One layer's KV cache. A head's keys in a page are [key_dim][kPanel], and its values [kPanel][value_stride()].
struct Cache {
  void* keys;
  void* values;
  Format format;
  int pages, heads, key_dim, value_dim;
  int64_t key_page_stride, value_page_stride;  // in elements; other layers' data may lie between two pages

  int value_stride() const { return round_up(value_dim, kPanel); }
  template <class T>
  T* key_page(int page, int head) const {
    return static_cast<T*>(keys) + page * key_page_stride + int64_t{head} * key_dim * kPanel;
  }
  template <class T>
  T* value_page(int page, int head) const {
    return static_cast<T*>(values) + page * value_page_stride + int64_t{head} * value_stride() * kPanel;
  }
};

struct LayerCache : Cache {
  Table<int32_t> page_table;
  int window;
  List<int32_t> lengths;  // its data may be null
  float key_scale, value_scale;
};

// The KV caches of layers with one shape. As a `Cache`, it is the first.
struct KVCache : Cache {
  int layers;
  int64_t key_layer_stride, value_layer_stride;

  template <class T>
  Cache layer(int index) const {
    Cache own = *this;
    own.keys = static_cast<T*>(keys) + index * key_layer_stride;
    own.values = static_cast<T*>(values) + index * value_layer_stride;
    return own;
  }
};

// Lets a struct of equally long tensors be read from a named tuple, each member from the field of its name. The
// structured binding fails to compile if the list leaves a member out.
#define HEADLONG_COLUMNS(...)                       \
  void read(const auto& tuple) {                    \
    {                                               \
      [[maybe_unused]] auto& [__VA_ARGS__] = *this; \
    }                                               \
    tuple.read_columns(#__VA_ARGS__, __VA_ARGS__);  \
  }

struct Slots {
  Table<int32_t> tokens;
  List<int32_t> lengths, prompt_lengths, position_shifts;
  Table<int32_t> draft_tokens, draft_parents;
  HEADLONG_COLUMNS(tokens, lengths, prompt_lengths, position_shifts, draft_tokens, draft_parents)
};

struct SlotSettings {
  List<int32_t> ruled, filtered, exposed;
  List<float> temperature;
  List<int32_t> top_k;
  List<float> top_p, min_p, typical_p;
  Table<int32_t> noise_key;
  List<int32_t> num_logprobs, num_candidates;
  HEADLONG_COLUMNS(ruled, filtered, exposed, temperature, top_k, top_p, min_p, typical_p, noise_key, num_logprobs,
                   num_candidates)
};

struct Entries {
  Count size;
  List<int32_t> slot, backlog, num_known, num_drafts, first_row, first_logit, first_scored;
  HEADLONG_COLUMNS(size, slot, backlog, num_known, num_drafts, first_row, first_logit, first_scored)

  int count() const {
    require(within(size[0], slot.size + 1), "more entries than there are slots");
    return size[0];
  }
};

struct Moves {
  Table<int32_t> source, target;
  HEADLONG_COLUMNS(source, target)
};

struct Folds {
  List<int32_t> start, stop, limit, lag, armed, checkpoint;
  HEADLONG_COLUMNS(start, stop, limit, lag, armed, checkpoint)
};

struct LayerState {
  Table<float> pool;
  Table<int32_t> page_table, checkpoint_table;
  int offset, log_offset, entry_size;
  Folds folds;
  List<int32_t> previous;

  int64_t log_entry(int number) const { return log_offset + int64_t{number} * entry_size; }
};

struct Rows {
  List<int32_t> token, position, cell, place, slot, entry, visible;
  Table<int32_t> ancestors;
  List<int32_t> logit_row;
  HEADLONG_COLUMNS(token, position, cell, place, slot, entry, visible, ancestors, logit_row)
};

struct Draws {
  Count size;
  List<int32_t> slot, output_index, given;
  Table<int32_t> path;
  HEADLONG_COLUMNS(size, slot, output_index, given, path)
};

struct Scores {
  Table<float> values;
  Table<int32_t> mask;
  List<float> top_p;
  Table<float> band;
  HEADLONG_COLUMNS(values, mask, top_p, band)
};

struct Samples {
  List<int32_t> token;
  List<float> logprob, log_sum;
  List<int32_t> accepted;
  HEADLONG_COLUMNS(token, logprob, log_sum, accepted)
};

}  // namespace headlong

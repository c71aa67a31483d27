// The arguments of each op. They mirror headlong/kernels/data.py, which says what the tensors mean.
//
// An op is a function of (arguments, pool, live rows). Shapes are checked once, when the arguments are bound. Indices
// that an op reads from memory are checked each time it runs, before it starts any task.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "formats.h"
#include "pool.h"

namespace headlong {

constexpr float kMaxScore = 1e30f, kLeastLogprob = -30, kMostLogprob = -1e-4f;
constexpr int kBranches = 8;

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu };

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Throws std::invalid_argument unless the condition holds.
[[noreturn]] void fail(const char* problem);
inline void require(bool condition, const char* problem) {
  if (!condition) fail(problem);
}
inline bool within(int64_t index, int64_t size) { return 0 <= index && index < size; }

template <class T>
struct List {
  T* data;
  int size;
  T& operator[](int index) const { return data[index]; }
};

template <class T>
struct Table {
  T* data;
  int rows, width;
  int64_t stride;
  T* operator[](int row) const { return data + row * stride; }
};

// Activations [rows][count][width].
struct Heads {
  float* data;
  int rows, count, width;
  int64_t stride, head_stride;
  Table<float> head(int index) const { return {data + index * head_stride, rows, width, stride}; }
};

// Floats are [panels][in][kPanel], and quantized weights are Group[panels][groups]. Padding is zero.
struct Matrix {
  void* data;
  Format format;
  int out, in;
  int skip;  // leading inputs of its first group that belong to another shard

  int groups(int inputs) const { return ceil_div(skip + in, inputs); }
};

struct Stack {
  Matrix first;
  int count;
  int64_t bytes;  // of each
  Matrix operator[](int index) const {
    return {static_cast<std::byte*>(first.data) + index * bytes, first.format, first.out, first.in, first.skip};
  }
};

struct Norm {
  List<float> weight;
  const float* bias;  // may be null
  float eps;
  bool centered;
  Table<float> adapted;  // by adapter slot: an adapter's weight, and then its bias if there is one
  List<int32_t> places;  // each row's adapter slot; empty if no row has an adapter

  Norm of_row(int row) const {
    if (row >= places.size || !within(places[row], adapted.rows)) return *this;
    float* own = adapted[places[row]];
    return {{own, weight.size}, bias ? own + weight.size : nullptr, eps, centered, {}, {}};
  }
};

struct Router {
  const float* bias;  // may be null
  int top_k;
  bool sigmoid, normalize;
  float scale;
  int num_groups, kept_groups, group_best;
};

struct Routes {
  Table<int32_t> expert;
  Table<float> weight;
};

// One layer's KV cache. A head's keys in a page are [key_dim][kPanel], and its values [kPanel][value_stride()].
struct Cache {
  void* keys;
  void* values;
  Format format;
  int pages, heads, key_dim, value_dim;

  int value_stride() const { return round_up(value_dim, kPanel); }
  template <class T>
  T* key_page(int page, int head) const {
    return static_cast<T*>(keys) + (int64_t{page} * heads + head) * key_dim * kPanel;
  }
  template <class T>
  T* value_page(int page, int head) const {
    return static_cast<T*>(values) + (int64_t{page} * heads + head) * value_stride() * kPanel;
  }
};

struct LayerCache : Cache {
  Table<int32_t> page_table;
  int window;
  List<int32_t> lengths;  // its data may be null
  float key_scale, value_scale;
};

struct Slots {
  Table<int32_t> tokens;
  List<int32_t> lengths, prompt_lengths, position_shifts;
  Table<int32_t> draft_tokens, draft_parents;
};

struct SlotSettings {
  List<int32_t> ruled, filtered, exposed;
  List<float> temperature;
  List<int32_t> top_k;
  List<float> top_p, min_p, typical_p;
  Table<int32_t> noise_key;
  List<int32_t> num_logprobs, num_candidates;
};

struct SlotRules {
  List<int32_t> edited, masked, biased;
  Table<float> bias;
  List<float> beam_temperature, repetition_penalty, presence_penalty, frequency_penalty;
  List<int32_t> relative_frequency, ngram_size;
  Table<int32_t> word_tokens, word_starts;
  List<int32_t> num_words, num_openers, opening, num_stop_tokens, min_tokens;
  List<float> top_p_decay, top_p_min;
  List<int32_t> top_p_reset_id;
  Table<int32_t> forced, timestamps;
};

struct Entries {
  List<int32_t> size, slot, backlog, num_known, num_drafts, first_row, first_logit, first_scored;
};

struct Rows {
  List<int32_t> token, position, cell, place, slot, entry, visible;
  Table<int32_t> ancestors;
  List<int32_t> logit_row;
};

struct Draws {
  List<int32_t> size, slot, output_index, given;
  Table<int32_t> path;
};

struct Scores {
  Table<float> values;
  Table<int32_t> mask;
  List<float> top_p;
  Table<float> band;
};

struct Samples {
  List<int32_t> token;
  List<float> logprob, log_sum;
  List<int32_t> accepted;
};

struct Candidates {
  Table<int32_t> token;
  Table<float> score, logprob;
  Table<int32_t> rank;
};

struct ExpansionState {
  List<int32_t> size, members;
  Table<int32_t> token;
  Table<float> logprob, score;
  Table<int32_t> origin;
  List<int32_t> source, owner, vocabulary;
  Table<int32_t> page_table, spare_pages;
  int num_positions;
};

struct Moves {
  Table<int32_t> source, target;
};

struct Pack {
  const void* source;  // [out][in]
  Format source_format;
  Matrix packed;
};

struct PackGroups {
  Table<uint8_t> source;  // [out][its groups, as GGUF stores them]
  Matrix packed;
};

struct Embed {
  List<int32_t> tokens;
  Matrix table;
  Table<float> others;  // its data may be null
  float scale;
  int first_token, vocab;  // the table may hold only a part of the vocabulary
  Table<float> out;
};

struct Linear {
  Table<float> x;
  Matrix weight;
  const float* bias;  // may be null
  Table<float> out;   // fastest if as wide as whole panels
};

struct LinearHeads {
  Heads x;
  Stack stack;
  Table<float> out;
};

struct Adapt {
  Heads x;  // with a head_stride of 0 if all targets share it
  Table<float> out, weights;
  Table<int32_t> table;
  List<int32_t> num_tiles, tile_adapter;
  Table<int32_t> tile_rows;
  int first_target;
  std::vector<int> widths;
};

struct Normalize {
  Table<float> stream, update;  // update.data may be null
  Norm norm;
  Table<float> out;
};

struct Activate {
  Table<float> x;  // gated if it is twice as wide as `out`
  Activation activation;
  Table<float> out;
};

struct SoftCap {
  Table<float> x;
  float cap;
};

struct RotateAndCache {
  Table<float> qkv, rotations;  // rotations.data may be null
  Rows rows;
  LayerCache cache;
  std::optional<std::array<Norm, 2>> norms;
};

struct RotateAndCacheLatent {
  Heads queries;
  Table<float> compressed;
  Norm norm;
  Table<float> rotations;
  Rows rows;
  LayerCache cache;
  bool interleaved;
};

struct Attention {
  Heads queries, latent_queries;  // latent_queries.data may be null
  LayerCache cache;
  Rows rows;
  float scale, soft_cap;
  Table<float> bias, out;  // bias.data may be null
};

struct Route {
  Table<float> logits;
  Router router;
  List<int32_t> slot;
  Routes out;
};

struct RunExperts {
  Table<float> x;
  Routes routes;
  Stack gate_up, down;
  Table<float> work;  // [rows * top_k][hidden + gate_up's outputs]
  Table<float> out;
};

struct MixExperts {
  Table<float> outputs;
  Routes routes;
  Table<float> shared, out;  // shared.data may be null
};

// What the ops between logits and tokens have in common.
struct Logits {
  Table<float> raw;
  Draws draws;
  SlotSettings settings;
  Scores scores;

  int vocab() const { return raw.width; }
  bool samples(int row) const { return draws.given[row] < 0; }
  // The scores that a row samples from.
  const float* source(int row) const { return settings.ruled[draws.slot[row]] ? scores.values[row] : raw[row]; }
};

struct ApplyRules : Logits {
  Slots slots;
  SlotRules rules;
};

struct Sample : Logits {
  Samples out;
};

struct AddNoise {
  Table<float> logits;
  List<int32_t> tokens, owners;
  int ahead;
  Slots slots;
  SlotSettings settings;
};

struct ListCandidates : Logits {
  Samples sampled;
  Candidates out;
};

struct TopLogprobs {
  Table<float> logits;
  Draws draws;
  SlotSettings settings;
  Samples samples;
  List<int32_t> rank;
  Table<int32_t> token;
  Table<float> logprob;
};

struct Gather {
  Slots slots;
  Entries entries;
  List<int32_t> positions;
  Rows rows;
  Draws draws;
};

struct Add {
  Table<float> x, y, out;  // y.data may be null
};

struct MoveRows {
  Table<float> x;
  List<int32_t> places;
  Table<float> out;
};

struct Commit {
  Slots slots;
  Entries entries;
  Samples samples;
  Moves moves;
};

struct MoveCells {
  Cache cache;  // all layers, as one of layers * pages pages
  int layers;
  Table<int32_t> page_table;
  Entries entries;
  Moves moves;
};

struct CopyPages {
  Cache cache;  // likewise
  int layers;
  List<int32_t> size, source, target;
};

struct Follow {
  Slots slots;
  Rows rows;
  List<int32_t> accepted;
  int vocab;
  List<int32_t> tokens, ends;
};

struct Branch {
  ExpansionState tree_state;
  Slots slots;
  Table<int32_t> page_table;
  Rows rows;
  int level, width;
};

struct SelectNodes {
  ExpansionState tree_state;
  Slots slots;
  Table<float> logprobs;
  int depth, width;
};

template <class Arguments>
using Op = void(const Arguments&, Pool&, int rows);

// The ops that do little but move integers and bytes: slots.cpp.
Op<Gather> gather;
Op<Add> add;
Op<MoveRows> scatter_rows;
Op<Commit> commit;
Op<MoveCells> move_cells;
Op<CopyPages> copy_pages;
// A learned drafter's ops: draft_expansion.cpp.
Op<Follow> follow;
Op<Branch> branch;
Op<SelectNodes> select_nodes;
Op<MoveRows> gather_rows;

// The ops that compute, as X(arguments, name): simd/, compiled once for each instruction set.
#define HEADLONG_SIMD_OPS(X)                       \
  X(Pack, pack)                                    \
  X(PackGroups, pack_groups)                       \
  X(Embed, embed)                                  \
  X(Linear, linear)                                \
  X(LinearHeads, linear_heads)                     \
  X(Adapt, adapt)                                  \
  X(Normalize, normalize)                          \
  X(Activate, activate)                            \
  X(SoftCap, soft_cap)                             \
  X(RotateAndCache, rotate_and_cache)              \
  X(RotateAndCacheLatent, rotate_and_cache_latent) \
  X(Attention, attention)                          \
  X(Route, route)                                  \
  X(RunExperts, run_experts)                       \
  X(MixExperts, mix_experts)                       \
  X(ApplyRules, apply_rules)                       \
  X(Logits, find_bands)                            \
  X(Logits, expose_scores)                         \
  X(Sample, sample)                                \
  X(AddNoise, add_noise)                           \
  X(ListCandidates, list_candidates)               \
  X(TopLogprobs, top_logprobs)

struct Isa {
#define HEADLONG_FIELD(Arguments, name) Op<Arguments>* name;
  HEADLONG_SIMD_OPS(HEADLONG_FIELD)
};

namespace portable {
extern const Isa isa;
}
namespace avx2 {
extern const Isa isa;
}
namespace avx512bw {
extern const Isa isa;
}
namespace avx512vnni {
extern const Isa isa;
}
namespace neon {
extern const Isa isa;
}

}  // namespace headlong

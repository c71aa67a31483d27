// The Python module. Binding an op to its tensors checks their shapes and gives a Call; a Machine runs lists of them.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <numeric>
#include <string>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "arguments.h"
#include "barrier.h"

namespace headlong {
namespace {

// Holds addresses only. Python keeps the tensors alive.
struct Call {
  std::function<void(Pool&, int)> run;
  int capacity;  // the most rows that its tensors hold
};

struct Program {
  std::vector<Call> calls;

  void check(int rows) const {
    for (const Call& call : calls) require(within(rows, call.capacity + 1L), "more rows than the tensors hold");
  }
};

// The instruction sets that this processor runs, best first.
std::vector<std::pair<std::string, const Isa*>> usable_isas() {
  std::vector<std::pair<std::string, const Isa*>> found;
#if defined(HEADLONG_CHECKED)  // all but the first are emulated
  found = {{"avx2", &avx2::isa}, {"avx512vnni", &avx512vnni::isa}, {"avx512bw", &avx512bw::isa}, {"neon", &neon::isa}};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.emplace_back("avx512vnni", &avx512vnni::isa);
    found.emplace_back("avx512bw", &avx512bw::isa);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", &avx2::isa);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.emplace_back("neon", &neon::isa);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.emplace_back("neon", &neon::isa);
#endif
  found.emplace_back("portable", &portable::isa);
  return found;
}

class Machine {
 public:
  Machine(int threads, const std::string& name) : pool_((require(threads > 0, "no threads"), threads)) {
    for (const auto& [usable, table] : usable_isas()) isa = usable == name ? table : isa;
    require(isa, "this processor does not run that instruction set");
  }

  void run(const Program& program, int rows) {
    program.check(rows);
    nb::gil_scoped_release unlocked;
    run_checked(program, rows);
  }

  void run_checked(const Program& program, int rows) {
    std::lock_guard one_at_a_time(mutex_);
    for (const Call& call : program.calls) call.run(pool_, rows);
  }

  const Isa* isa = nullptr;

 private:
  Pool pool_;
  std::mutex mutex_;
};

// A program run, packaged as a C callback that a thread without Python, such as the GPU driver's, can call.
struct Errand {
  Machine* machine;
  Program program;
  int rows;

  static void run(void* self) noexcept {
    const Errand& errand = *static_cast<const Errand*>(self);
    errand.machine->run_checked(errand.program, errand.rows);
  }
};

template <class Arguments>
Call bind(Op<Arguments>* op, const Arguments& arguments, bool shapes_agree, std::initializer_list<int> rows) {
  require(shapes_agree, "the tensors' shapes do not agree");
  return {[op, arguments](Pool& pool, int live) { op(arguments, pool, live); }, rows.size() ? std::min(rows) : INT_MAX};
}

using Value = nb::handle;
using A = Argument;

// Defines a method whose arguments may be None. An `Argument` refuses that where a tensor is needed.
template <class Body>
void define(nb::class_<Machine>& machine, const char* name, Body body) {
  [&]<class... Arguments>(Call (*function)(Machine&, Arguments...)) {
    machine.def(name, function, (void(sizeof(Arguments)), nb::arg().none())...);
  }(+body);
}

// For the tensors that may be absent.
bool fits(const auto& view, int width) { return !view.data || view.width == width; }
int rows_of(const auto& view) { return view.data ? view.rows : INT_MAX; }

void bind_model_ops(nb::class_<Machine>& machine) {
  define(machine, "pack", [](Machine& m, Value weight, Value packed) {
    const Array source = array_of(weight, 2);
    const Pack op = {source.data(), format_of(source), A(packed)};
    const Matrix& to = op.packed;
    const bool rounds = (to.format == Format::kQ8_0 || to.format == Format::kQ4_0) && !to.skip;
    const bool types = op.source_format != Format::kFloat8 && (to.format == op.source_format || rounds);
    const bool shapes = source.shape_ptr()[0] == to.out && source.shape_ptr()[1] == to.in;
    return bind(m.isa->pack, op, types && shapes && has_strides(source, {to.in, 1}), {});
  });
  define(machine, "pack_groups", [](Machine& m, Value stored, Value packed) {
    const PackGroups op = {A(stored), A(packed)};
    const GroupSizes group = sizes_of(op.packed.format);
    const bool agree = is_quantized(op.packed.format) && op.source.rows == op.packed.out &&
                       op.source.width == int64_t{op.packed.groups(group.inputs)} * group.stored_bytes;
    return bind(m.isa->pack_groups, op, agree, {});
  });
  define(machine, "embed",
         [](Machine& m, Value tokens, Value table, Value others, float scale, int first, int vocab, Value out) {
           const Embed op = {A(tokens), A(table), A(others).or_null<Table<float>>(), scale, first, vocab, A(out)};
           const bool agree = first >= 0 && op.out.width == op.table.in && fits(op.others, op.table.in);
           return bind(m.isa->embed, op, agree, {op.tokens.size, rows_of(op.others), op.out.rows});
         });
  define(machine, "linear", [](Machine& m, Value x, Value weight, Value bias, Value out) {
    const Matrix matrix = A(weight);
    const Linear op = {A(x), matrix, A(bias).floats_or_null(matrix.out), A(out)};
    const bool agree = op.x.width == matrix.in && op.out.width == round_up(matrix.out, kPanel);
    return bind(m.isa->linear, op, agree, {op.x.rows, op.out.rows});
  });
  define(machine, "linear_heads", [](Machine& m, Value x, Value stack, Value out) {
    const LinearHeads op = {A(x), A(stack), A(out)};
    const bool agree = op.x.count == op.stack.count && op.x.width == op.stack.first.in &&
                       op.out.width == int64_t{op.x.count} * op.stack.first.out;
    return bind(m.isa->linear_heads, op, agree, {op.x.rows, op.out.rows});
  });
  define(
      machine, "adapt", [](Machine& m, Value x, Value out, Value adapters, int first_target, std::vector<int> widths) {
        const auto field = [&](int index) { return A(adapters[index]); };
        const Adapt op = {A(x), A(out), field(0), field(1), field(2), field(3), field(4), first_target, widths};
        const bool targets = first_target >= 0 && 3 * (first_target + std::ssize(widths)) <= op.table.width &&
                             (!op.x.head_stride || op.x.count == std::ssize(widths)) &&
                             std::ranges::all_of(widths, [](int width) { return width > 0; }) &&
                             std::accumulate(widths.begin(), widths.end(), int64_t{0}) == op.out.width;
        const bool tiles = op.tile_rows.rows == op.tile_adapter.size && op.tile_rows.width == kPanel;
        return bind(m.isa->adapt, op, targets && tiles && op.table.rows == op.weights.rows, {op.x.rows, op.out.rows});
      });
  define(machine, "normalize", [](Machine& m, Value stream, Value update, Value norm, Value out) {
    const Normalize op = {A(stream), A(update).or_null<Table<float>>(), A(norm), A(out)};
    const int width = op.stream.width;
    const bool agree = fits(op.update, width) && op.norm.weight.size == width && op.out.width == width;
    return bind(m.isa->normalize, op, agree, {op.stream.rows, rows_of(op.update), op.out.rows});
  });
  define(machine, "activate", [](Machine& m, Value x, int activation, Value out) {
    require(within(activation, static_cast<int>(Activation::kRelu) + 1), "no such activation");
    const Activate op = {A(x), Activation{activation}, A(out)};
    const bool agree = op.x.width == op.out.width || op.x.width == 2 * op.out.width;
    return bind(m.isa->activate, op, agree, {op.x.rows, op.out.rows});
  });
  define(machine, "soft_cap", [](Machine& m, Value x, float cap) {
    const SoftCap op = {A(x), cap};
    return bind(m.isa->soft_cap, op, true, {op.x.rows});
  });
}

void bind_attention_ops(nb::class_<Machine>& machine) {
  define(machine, "rotate_and_cache", [](Machine& m, Value qkv, Value rotations, Value rows, Value cache, Value norms) {
    RotateAndCache op = {A(qkv), A(rotations).or_null<Table<float>>(), A(rows), A(cache), {}};
    if (!norms.is_none()) op.norms = {{A(norms[0]), A(norms[1])}};
    const int dim = op.cache.key_dim;
    const bool heads = op.cache.value_dim == dim && op.qkv.width % dim == 0 && op.qkv.width / dim >= 2 * op.cache.heads;
    const bool normed = !op.norms || ((*op.norms)[0].weight.size == dim && (*op.norms)[1].weight.size == dim);
    return bind(m.isa->rotate_and_cache, op, heads && normed && op.rotations.width <= dim,
                {op.qkv.rows, op.rows.cell.size});
  });
  define(machine, "rotate_and_cache_latent",
         [](Machine& m, Value queries, Value compressed, Value norm, Value rotations, Value rows, Value cache,
            bool interleaved) {
           const RotateAndCacheLatent op = {A(queries), A(compressed), A(norm),    A(rotations),
                                            A(rows),    A(cache),      interleaved};
           const int rotary = op.cache.key_dim, latent = op.cache.value_dim;
           const bool agree = op.cache.heads == 1 && op.queries.width == rotary && op.rotations.width == rotary &&
                              op.compressed.width == latent + rotary && op.norm.weight.size == latent;
           return bind(m.isa->rotate_and_cache_latent, op, agree,
                       {op.queries.rows, op.compressed.rows, op.rows.cell.size});
         });
  define(machine, "attention",
         [](Machine& m, Value queries, Value latent, Value cache, Value rows, float scale, float soft_cap, Value bias,
            Value out) {
           const Attention op = {A(queries), A(latent).or_null<Heads>(),      A(cache), A(rows), scale,
                                 soft_cap,   A(bias).or_null<Table<float>>(), A(out)};
           const int heads = op.queries.count;
           const bool agree =
               heads % op.cache.heads == 0 && (bias.is_none() || op.bias.rows == heads) &&
               op.queries.width == op.cache.key_dim && op.out.width == int64_t{heads} * op.cache.value_dim &&
               fits(op.latent_queries, op.cache.value_dim) && (latent.is_none() || op.latent_queries.count == heads);
           return bind(m.isa->attention, op, agree,
                       {op.queries.rows, rows_of(op.latent_queries), op.rows.slot.size, op.out.rows});
         });
}

void bind_expert_ops(nb::class_<Machine>& machine) {
  define(machine, "route", [](Machine& m, Value logits, Value router, Value slot, Value routes) {
    const Route op = {A(logits), A(router), A(slot), A(routes)};
    const Router& r = op.router;
    const int experts = op.logits.width, size = r.num_groups > 0 ? experts / r.num_groups : 0;
    const bool groups = size * r.num_groups == experts && within(r.kept_groups - 1L, r.num_groups) &&
                        within(r.group_best - 1L, std::min(2, size)) && r.top_k <= r.kept_groups * size;
    const bool agree = groups && experts == nb::cast<int>(router[0][1]) && op.out.expert.width == r.top_k;
    return bind(m.isa->route, op, agree, {op.logits.rows, op.slot.size, op.out.expert.rows});
  });
  define(machine, "run_experts",
         [](Machine& m, Value x, Value routes, Value gate_up, Value down, Value work, Value out) {
           const RunExperts op = {A(x), A(routes), A(gate_up), A(down), A(work), A(out)};
           const Matrix &first = op.gate_up.first, &second = op.down.first;
           const int hidden = op.x.width, top_k = op.routes.expert.width;
           const bool agree = op.gate_up.count == op.down.count && first.in == hidden && first.out == 2 * second.in &&
                              second.out == hidden && op.work.width == hidden + first.out &&
                              op.out.width == int64_t{top_k} * hidden;
           return bind(m.isa->run_experts, op, agree,
                       {op.x.rows, op.routes.expert.rows, op.work.rows / top_k, op.out.rows});
         });
  define(machine, "mix_experts", [](Machine& m, Value outputs, Value routes, Value shared, Value out) {
    const MixExperts op = {A(outputs), A(routes), A(shared).or_null<Table<float>>(), A(out)};
    const bool agree =
        op.outputs.width == int64_t{op.routes.weight.width} * op.out.width && fits(op.shared, op.out.width);
    return bind(m.isa->mix_experts, op, agree,
                {op.outputs.rows, op.routes.weight.rows, rows_of(op.shared), op.out.rows});
  });
}

Logits logits_of(Value raw, Value draws, Value settings, Value scores) {
  const Logits logits = {A(raw), A(draws), A(settings), A(scores)};
  require(logits.scores.values.width == logits.vocab() && logits.scores.mask.width == ceil_div(logits.vocab(), 32) &&
              logits.scores.band.width == 3 && logits.settings.noise_key.width == 2 &&
              logits.raw.rows <= std::min(logits.draws.slot.size, logits.scores.top_p.size),
          "the tensors' shapes do not agree");
  return logits;
}

void bind_sampling_ops(nb::class_<Machine>& machine) {
  define(machine, "apply_rules",
         [](Machine& m, Value raw, Value draws, Value settings, Value scores, Value slots, Value rules) {
           const ApplyRules op = {logits_of(raw, draws, settings, scores), A(slots), A(rules)};
           const int size = op.settings.ruled.size;
           const bool agree = op.slots.lengths.size == size && op.rules.edited.size == size &&
                              op.rules.bias.width == op.vocab() && op.rules.timestamps.width == 3;
           return bind(m.isa->apply_rules, op, agree, {op.raw.rows});
         });
  define(machine, "find_bands", [](Machine& m, Value raw, Value draws, Value settings, Value scores) {
    const Logits op = logits_of(raw, draws, settings, scores);
    return bind(m.isa->find_bands, op, true, {op.raw.rows});
  });
  define(machine, "expose_scores", [](Machine& m, Value raw, Value draws, Value settings, Value scores) {
    const Logits op = logits_of(raw, draws, settings, scores);
    return bind(m.isa->expose_scores, op, true, {op.raw.rows});
  });
  define(machine, "sample", [](Machine& m, Value raw, Value draws, Value settings, Value scores, Value out) {
    const Sample op = {logits_of(raw, draws, settings, scores), A(out)};
    return bind(m.isa->sample, op, true, {op.raw.rows, op.out.token.size});
  });
  define(machine, "list_candidates",
         [](Machine& m, Value raw, Value draws, Value settings, Value scores, Value samples, Value out) {
           const ListCandidates op = {logits_of(raw, draws, settings, scores), A(samples), A(out)};
           const auto& [token, score, logprob, rank] = op.out;
           const bool agree = score.width == token.width && logprob.width == token.width && rank.width == token.width;
           return bind(m.isa->list_candidates, op, agree, {op.raw.rows, op.sampled.token.size, token.rows});
         });
  define(machine, "top_logprobs", [](Machine& m, Value logits, Value draws, Value settings, Value samples, Value out) {
    const TopLogprobs op = {A(logits), A(draws), A(settings), A(samples), A(out).at(0), A(out).at(1), A(out).at(2)};
    return bind(m.isa->top_logprobs, op, op.token.width == op.logprob.width,
                {op.logits.rows, op.draws.slot.size, op.samples.token.size, op.rank.size});
  });
}

void bind_slot_ops(nb::class_<Machine>& machine) {
  define(machine, "collective", [](Machine&, Value barrier, int member, int merge, Value part, Value out) {
    const Collective op = {&nb::cast<ShardBarrier&>(barrier), member, Merge{merge}, A(part), A(out)};
    const int members = op.barrier->members();
    const bool widths =
        op.merge == Merge::kJoin ? op.out.width <= int64_t{members} * op.part.width : op.out.width == op.part.width;
    return bind(collective, op, widths && within(member, members) && within(merge, 3), {op.part.rows, op.out.rows});
  });
  define(machine, "gather", [](Machine&, Value slots, Value entries, Value positions, Value rows, Value draws) {
    const Gather op = {A(slots), A(entries), A(positions), A(rows), A(draws)};
    const int nodes = op.slots.draft_tokens.width;
    const bool agree = op.slots.draft_parents.width == nodes && op.draws.path.width == nodes &&
                       op.rows.ancestors.width >= ceil_div(nodes, 32);
    return bind(gather, op, agree, {op.positions.size, op.rows.token.size});
  });
  define(machine, "add", [](Machine&, Value x, Value y, Value out) {
    const Add op = {A(x), A(y).or_null<Table<float>>(), A(out)};
    return bind(add, op, op.x.width == op.out.width && fits(op.y, op.x.width), {op.x.rows, rows_of(op.y), op.out.rows});
  });
  define(machine, "scatter_rows", [](Machine&, Value x, Value targets, Value out) {
    const MoveRows op = {A(x), A(targets), A(out)};
    return bind(scatter_rows, op, op.x.width == op.out.width, {op.x.rows, op.places.size});
  });
  define(machine, "commit", [](Machine&, Value slots, Value entries, Value samples, Value moves) {
    const Commit op = {A(slots), A(entries), A(samples), A(moves)};
    const int nodes = op.slots.draft_tokens.width;
    const bool agree = op.slots.draft_parents.width == nodes && op.moves.source.width == nodes &&
                       op.moves.target.width == nodes && op.moves.source.rows >= op.entries.slot.size;
    return bind(commit, op, agree, {});
  });
  define(machine, "move_cells", [](Machine&, Value cache, Value page_table, Value entries, Value moves) {
    const MoveCells op = {A(cache).cache(true), A(cache).at(0).length(), A(page_table), A(entries), A(moves)};
    const bool agree = op.moves.source.width == op.moves.target.width && op.moves.source.rows >= op.entries.slot.size;
    return bind(move_cells, op, agree, {});
  });
  define(machine, "copy_pages", [](Machine&, Value cache, Value size, Value source, Value target) {
    const CopyPages op = {A(cache).cache(true), A(cache).at(0).length(), A(size), A(source), A(target)};
    return bind(copy_pages, op, op.source.size == op.target.size, {});
  });
}

void bind_expansion_ops(nb::class_<Machine>& machine) {
  define(machine, "follow", [](Machine&, Value slots, Value rows, Value accepted, int vocab, Value tokens, Value ends) {
    const Follow op = {A(slots), A(rows), A(accepted), vocab, A(tokens), A(ends)};
    return bind(follow, op, true, {op.rows.slot.size, op.tokens.size, op.ends.size});
  });
  define(machine, "add_noise",
         [](Machine& m, Value logits, Value tokens, Value owners, int ahead, Value slots, Value settings) {
           const AddNoise op = {A(logits), A(tokens), A(owners), ahead, A(slots), A(settings)};
           const bool agree = op.tokens.size == op.logits.width && op.settings.noise_key.width == 2 &&
                              op.settings.ruled.size == op.slots.lengths.size;
           return bind(m.isa->add_noise, op, agree, {op.logits.rows, op.owners.size});
         });
  define(machine, "branch",
         [](Machine&, Value tree_state, Value slots, Value page_table, Value rows, int level, int width) {
           const Branch op = {A(tree_state), A(slots), A(page_table), A(rows), level, width};
           const bool shape = level > 0 && level < op.tree_state.score.rows && width > 0 && width <= kBranches;
           const bool agree = shape && op.page_table.rows == op.slots.lengths.size &&
                              op.rows.ancestors.width >= ceil_div(kPanel + level * width, 32) &&
                              op.tree_state.page_table.width - op.tree_state.spare_pages.width >= op.page_table.width;
           return bind(branch, op, agree, {op.rows.slot.size});
         });
  define(machine, "select_nodes", [](Machine&, Value tree_state, Value slots, Value logprobs, int depth, int width) {
    const SelectNodes op = {A(tree_state), A(slots), A(logprobs), depth, width};
    const bool shape = depth > 0 && depth <= op.tree_state.score.rows && width > 0 && width <= kBranches;
    const int nodes = std::min(op.slots.draft_tokens.width, op.slots.draft_parents.width);
    return bind(select_nodes, op, shape && op.logprobs.rows >= op.tree_state.members.size && op.logprobs.width <= nodes,
                {});
  });
  define(machine, "gather_rows", [](Machine&, Value x, Value sources, Value out) {
    const MoveRows op = {A(x), A(sources), A(out)};
    return bind(gather_rows, op, op.x.width == op.out.width, {op.places.size, op.out.rows});
  });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a forked child never frees what it has inherited
  module.attr("PANEL") = kPanel;
  module.def("group_sizes", [](const char* form) {
    const auto [inputs, packed_bytes, stored_bytes] = sizes_of(form_named(form));
    return nb::make_tuple(inputs, packed_bytes, stored_bytes);
  });
  module.def("usable_isas", [] {
    std::vector<std::string> names;
    for (const auto& [name, table] : usable_isas()) names.push_back(name);
    return names;
  });
  nb::class_<Call>(module, "Call");
  nb::class_<Program>(module, "Program").def(nb::init<std::vector<Call>>());
  nb::class_<ShardBarrier>(module, "ShardBarrier").def(nb::init<int>()).def("abandon", &ShardBarrier::abandon);
  nb::class_<Errand>(module, "Errand")
      .def(
          "__init__",
          [](Errand* self, Machine& machine, const Program& program, int rows) {
            program.check(rows);
            new (self) Errand{&machine, program, rows};
          },
          nb::keep_alive<1, 2>())
      .def_prop_ro("addresses", [](Errand& self) {
        return nb::make_tuple(reinterpret_cast<uintptr_t>(&Errand::run), reinterpret_cast<uintptr_t>(&self));
      });
  nb::class_<Machine> machine(module, "Machine");
  machine.def(nb::init<int, const std::string&>()).def("run", &Machine::run);
  bind_model_ops(machine);
  bind_attention_ops(machine);
  bind_expert_ops(machine);
  bind_sampling_ops(machine);
  bind_slot_ops(machine);
  bind_expansion_ops(machine);
}

}  // namespace headlong

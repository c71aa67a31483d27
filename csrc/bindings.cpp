// The Python module. Binding an op to its tensors checks their shapes and gives a Call; a Machine runs lists of them.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <numeric>
#include <string>

#include "arguments.h"

namespace headlong {
namespace {

// Holds addresses only. Python keeps the tensors alive.
struct Call {
  std::function<void(Pool&, int)> run;
  int capacity;  // the most rows that its tensors hold
};

struct Program {
  std::vector<Call> calls;
};

// The instruction sets that this processor runs, best first.
std::vector<std::pair<std::string, const Isa*>> usable_isas() {
  std::vector<std::pair<std::string, const Isa*>> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.emplace_back("avx512", &avx512::isa);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", &avx2::isa);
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
    for (const Call& call : program.calls) require(within(rows, call.capacity + 1L), "more rows than the tensors hold");
    nb::gil_scoped_release unlocked;
    std::lock_guard one_at_a_time(mutex_);
    for (const Call& call : program.calls) call.run(pool_, rows);
  }

  const Isa* isa = nullptr;

 private:
  Pool pool_;
  std::mutex mutex_;
};

template <class Arguments>
Call bind(Op<Arguments>* op, const Arguments& arguments, bool shapes_agree, std::initializer_list<int> rows) {
  require(shapes_agree, "the tensors' shapes do not agree");
  return {[op, arguments](Pool& pool, int live) { op(arguments, pool, live); }, rows.size() ? std::min(rows) : INT_MAX};
}

using Value = nb::handle;
using A = Argument;

void bind_model_ops(nb::class_<Machine>& machine) {
  machine.def("pack", [](Machine& m, Value weight, Value packed) {
    const Array source = array_of(weight, 2);
    const Pack op = {source.data(), format_of(source), A(packed)};
    const Matrix& to = op.packed;
    const bool types =
        op.source_format != Format::kInt8 && (to.format == op.source_format || to.format == Format::kInt8);
    const bool shapes = source.shape_ptr()[0] == to.out && source.shape_ptr()[1] == to.in;
    return bind(m.isa->pack, op, types && shapes && has_strides(source, {to.in, 1}), {});
  });
  machine.def(
      "embed",
      [](Machine& m, Value tokens, Value table, Value others, Value out) {
        Embed op = {A(tokens), A(table), A(others.is_none() ? out : others), A(out)};
        if (others.is_none()) op.others.data = nullptr;
        const bool agree = op.out.width == op.table.in && op.others.width == op.table.in;
        return bind(m.isa->embed, op, agree, {op.tokens.size, op.others.rows, op.out.rows});
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  machine.def("adapt", [](Machine& m, Value x, Value out, Value adapters, int first_target, std::vector<int> widths) {
    const auto field = [&](int index) { return A(adapters[index]); };
    const Adapt op = {A(x), A(out), field(0), field(1), field(2), field(3), field(4), first_target, widths};
    const bool targets = first_target >= 0 && 3 * (first_target + std::ssize(widths)) <= op.table.width &&
                         std::ranges::all_of(widths, [](int width) { return width > 0; }) &&
                         std::accumulate(widths.begin(), widths.end(), int64_t{0}) == op.out.width;
    const bool tiles = op.tile_rows.rows == op.tile_adapter.size && op.tile_rows.width == kPanel;
    return bind(m.isa->adapt, op, targets && tiles && op.table.rows == op.weights.rows, {op.x.rows, op.out.rows});
  });
  machine.def(
      "linear",
      [](Machine& m, Value x, Value weight, Value bias, Value out) {
        const Matrix matrix = A(weight);
        List<float> biases = {nullptr, matrix.out};
        if (!bias.is_none()) biases = A(bias).operator List<float>();
        const Linear op = {A(x), matrix, biases.data, A(out)};
        const bool agree = op.x.width == matrix.in && biases.size == matrix.out;
        return bind(m.isa->linear, op, agree && op.out.width == round_up(matrix.out, kPanel), {op.x.rows, op.out.rows});
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  machine.def(
      "rms_norm",
      [](Machine& m, Value stream, Value update, Value weight, float eps, Value out) {
        RmsNorm op = {A(stream), A(update.is_none() ? stream : update), A(weight), eps, A(out)};
        if (update.is_none()) op.update.data = nullptr;
        const int width = op.stream.width;
        const bool agree = op.update.width == width && op.weight.size == width && op.out.width == width;
        return bind(m.isa->rms_norm, op, agree, {op.stream.rows, op.update.rows, op.out.rows});
      },
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  machine.def("gated_silu", [](Machine& m, Value x, Value out) {
    const GatedSilu op = {A(x), A(out)};
    return bind(m.isa->gated_silu, op, op.x.width == 2 * op.out.width, {op.x.rows, op.out.rows});
  });
  machine.def("rotate_and_cache", [](Machine& m, Value qkv, Value rotations, Value rows, Value cache) {
    const RotateAndCache op = {A(qkv), A(rotations), A(rows), A(cache).cache(false)};
    const int dim = op.cache.head_dim;
    const bool agree = op.rotations.width == dim && op.qkv.width % dim == 0 && op.qkv.width / dim > 2 * op.cache.heads;
    return bind(m.isa->rotate_and_cache, op, agree, {op.qkv.rows, op.rows.cell.size});
  });
  machine.def("attention", [](Machine& m, Value queries, Value cache, Value batch, float scale, Value out) {
    const Attention op = {A(queries), A(cache).cache(false), A(batch[0]), A(batch[1]), A(batch[2]), scale, A(out)};
    const bool agree = op.out.width == op.queries.width && op.queries.width % (op.cache.heads * op.cache.head_dim) == 0;
    return bind(m.isa->attention, op, agree, {op.queries.rows, op.rows.entry.size, op.out.rows});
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
  machine.def("apply_rules",
              [](Machine& m, Value raw, Value draws, Value settings, Value scores, Value slots, Value rules) {
                const ApplyRules op = {logits_of(raw, draws, settings, scores), A(slots), A(rules)};
                const int size = op.settings.ruled.size;
                const bool agree =
                    op.slots.lengths.size == size && op.rules.edited.size == size && op.rules.bias.width == op.vocab();
                return bind(m.isa->apply_rules, op, agree, {op.raw.rows});
              });
  machine.def("find_bands", [](Machine& m, Value raw, Value draws, Value settings, Value scores) {
    const Logits op = logits_of(raw, draws, settings, scores);
    return bind(m.isa->find_bands, op, true, {op.raw.rows});
  });
  machine.def("expose_scores", [](Machine& m, Value raw, Value draws, Value settings, Value scores) {
    const Logits op = logits_of(raw, draws, settings, scores);
    return bind(m.isa->expose_scores, op, true, {op.raw.rows});
  });
  machine.def("sample", [](Machine& m, Value raw, Value draws, Value settings, Value scores, Value out) {
    const Sample op = {logits_of(raw, draws, settings, scores), A(out)};
    return bind(m.isa->sample, op, true, {op.raw.rows, op.out.token.size});
  });
  machine.def("list_candidates", [](Machine& m, Value raw, Value draws, Value settings, Value scores, Value samples,
                                    Value out) {
    const ListCandidates op = {logits_of(raw, draws, settings, scores), A(samples), A(out)};
    const auto& [token, score, logprob, rank] = op.out;
    const bool agree = score.width == token.width && logprob.width == token.width && rank.width == token.width;
    return bind(m.isa->list_candidates, op, agree, {op.raw.rows, op.sampled.token.size, token.rows});
  });
  machine.def("top_logprobs", [](Machine& m, Value logits, Value draws, Value settings, Value samples, Value out) {
    const TopLogprobs op = {A(logits), A(draws), A(settings), A(samples), A(out).at(0), A(out).at(1), A(out).at(2)};
    return bind(m.isa->top_logprobs, op, op.token.width == op.logprob.width,
                {op.logits.rows, op.draws.slot.size, op.samples.token.size, op.rank.size});
  });
}

void bind_slot_ops(nb::class_<Machine>& machine) {
  machine.def("gather", [](Machine&, Value slots, Value entries, Value positions, Value rows, Value draws) {
    const Gather op = {A(slots), A(entries), A(positions), A(rows), A(draws)};
    const int nodes = op.slots.draft_tokens.width;
    const bool agree = op.slots.draft_parents.width == nodes && op.draws.path.width == nodes &&
                       op.rows.ancestors.width >= ceil_div(nodes, 32);
    return bind(gather, op, agree, {op.positions.size, op.rows.token.size});
  });
  machine.def("scatter_rows", [](Machine&, Value x, Value targets, Value out) {
    const ScatterRows op = {A(x), A(targets), A(out)};
    return bind(scatter_rows, op, op.x.width == op.out.width, {op.x.rows, op.targets.size});
  });
  machine.def("commit", [](Machine&, Value slots, Value entries, Value samples, Value moves) {
    const Commit op = {A(slots), A(entries), A(samples), A(moves)};
    const int nodes = op.slots.draft_tokens.width;
    const bool agree = op.slots.draft_parents.width == nodes && op.moves.source.width == nodes &&
                       op.moves.target.width == nodes && op.moves.source.rows >= op.entries.slot.size;
    return bind(commit, op, agree, {});
  });
  machine.def("move_cells", [](Machine&, Value cache, Value moves, Value num_groups) {
    const MoveCells op = {A(cache).cache(true), A(cache).at(0).length(), A(moves), A(num_groups)};
    return bind(move_cells, op, op.moves.source.width == op.moves.target.width, {});
  });
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("PANEL") = kPanel;
  module.attr("BLOCK") = kBlock;
  module.attr("INT8_BLOCK_BYTES") = sizeof(Int8Block);
  module.def("usable_isas", [] {
    std::vector<std::string> names;
    for (const auto& [name, table] : usable_isas()) names.push_back(name);
    return names;
  });
  nb::class_<Call>(module, "Call");
  nb::class_<Program>(module, "Program").def(nb::init<std::vector<Call>>());
  nb::class_<Machine> machine(module, "Machine");
  machine.def(nb::init<int, const std::string&>()).def("run", &Machine::run);
  bind_model_ops(machine);
  bind_sampling_ops(machine);
  bind_slot_ops(machine);
}

}  // namespace headlong

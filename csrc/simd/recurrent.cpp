// Recurrent layers: linear attention (the gated delta rule and Mamba-2), and the short convolution.
#include "simd/common.h"
#include "simd/rowwise.h"
#include "states.h"

namespace headlong::HEADLONG_ISA {
namespace {

constexpr int kVectors = kPanel / kLanes, kChains = 4;  // a sum over keys runs as several chains, to hide their latency

void scale_to_length(const float* x, int width, float length, float* out) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) squares = fma(load(x + i, width - i, 0), load(x + i, width - i, 0), squares);
  const float scale = length / std::sqrt(sum_of(squares) + 1e-6f);
  for (int i = 0; i < width; ++i) out[i] = x[i] * scale;
}

struct Panel {
  Floats lanes[kVectors];
};

// kPanel columns of one head's state: a Panel for each of the key's channels.
template <bool ByChannel>
struct Columns {
  Panel* rows;
  int depth;

  // (decay * S)^T key
  Panel recall(const float* key, const float* decay) const {
    return sum([&](int i, int v, Floats total) { return fma(decayed(i, v, decay), splat(key[i]), total); });
  }

  // S = decay * S + key update^T. Returns S^T query.
  Panel fold(const float* key, const float* decay, const Panel& update, const float* query) {
    return sum([&](int i, int v, Floats total) {
      const Floats value = rows[i].lanes[v] = fma(splat(key[i]), update.lanes[v], decayed(i, v, decay));
      return fma(value, splat(query[i]), total);
    });
  }

 private:
  Floats decayed(int i, int v, const float* decay) const { return rows[i].lanes[v] * decay[ByChannel ? i : 0]; }

  Panel sum(const auto& add) const {
    Panel chains[kChains] = {};
    int i = 0;
    for (; i + kChains <= depth; i += kChains) {
      for (int c = 0; c < kChains; ++c) {
        for (int v = 0; v < kVectors; ++v) chains[c].lanes[v] = add(i + c, v, chains[c].lanes[v]);
      }
    }
    for (; i < depth; ++i) {
      for (int v = 0; v < kVectors; ++v) chains[0].lanes[v] = add(i, v, chains[0].lanes[v]);
    }
    for (int c = 1; c < kChains; ++c) {
      for (int v = 0; v < kVectors; ++v) chains[0].lanes[v] += chains[c].lanes[v];
    }
    return chains[0];
  }
};

Panel panel_of(const float* from, int count) {
  Panel panel{};
  std::memcpy(&panel, from, count == kPanel ? sizeof panel : count * sizeof(float));
  return panel;
}

void store_panel(float* to, int count, const Panel& panel) {
  std::memcpy(to, &panel, count == kPanel ? sizeof panel : count * sizeof(float));
}

struct LinearAttention {
  Heads queries, keys, values;
  Table<float> steps, strengths;  // the second may be null
  const float *rates, *step_bias, *skip;
  float least_step, most_step;
  LayerState state;
  Table<float> tokens;   // by row, as log entries: keys, decays and updates
  Table<float> scratch;  // by row: scaled queries, and then each head's factor for its update
  Table<float> out;

  int decay_width() const { return steps.width / values.count; }
  int first_decay() const { return keys.count * keys.width; }
  int first_update() const { return first_decay() + steps.width; }

  void prepare(int row) const {
    const int dim = keys.width;
    for (int head = 0; head < keys.count; ++head) {
      float *query = scratch[row] + head * dim, *key = tokens[row] + head * dim;
      if (strengths.data) {
        scale_to_length(queries.head(head)[row], dim, 1 / std::sqrt(float(dim)), query);
        scale_to_length(keys.head(head)[row], dim, 1, key);
      } else {
        std::copy_n(queries.head(head)[row], dim, query);
        std::copy_n(keys.head(head)[row], dim, key);
      }
    }
    float *decays = tokens[row] + first_decay(), *factors = scratch[row] + first_decay();
    for (int i = 0, left = steps.width; left > 0; i += kLanes, left -= kLanes) {
      Floats size = softplus(load(steps[row] + i, left, 0) + load(step_bias + i, left, 0));
      size = size < least_step ? splat(least_step) : size > most_step ? splat(most_step) : size;
      Floats rate{};
      for (int lane = 0; lane < std::min(left, kLanes); ++lane) rate[lane] = rates[(i + lane) / decay_width()];
      store(decays + i, left, exp(-rate * size));
      if (!strengths.data) store(factors + i, left, size);
    }
    for (int i = 0, left = strengths.width; left > 0; i += kLanes, left -= kLanes) {
      store(factors + i, left, sigmoid(load(strengths[row] + i, left, 0)));
    }
  }

  // Runs one entry's tokens through kPanel columns of one head.
  template <bool ByChannel>
  void run(const EntryStep& step, int head, int column, Scratch& own) const {
    const int dim = keys.width, size = dim * kPanel, count = std::min(kPanel, values.width - column);
    const int key_at = head / (values.count / keys.count) * dim, decay_at = first_decay() + head * decay_width();
    const int out_at = head * values.width + column, update_at = first_update() + out_at;
    const int64_t offset = state.offset + int64_t{head * round_up(values.width, kPanel) + column} * dim;
    float *matrix = own.get<float>(2 * size + 2 * dim + kPanel), *root = matrix + size;
    float *key = root + size, *decay = key + dim, *update = decay + dim;
    Columns<ByChannel> columns{reinterpret_cast<Panel*>(matrix), dim};

    const auto run_row = [&](int row) {
      const float *key = tokens[row] + key_at, *decay = tokens[row] + decay_at;
      const Panel value = panel_of(values.head(head)[row] + column, count);
      Panel update = strengths.data ? columns.recall(key, decay) : Panel{};
      const float factor = scratch[row][first_decay() + head];
      for (int v = 0; v < kVectors; ++v) update.lanes[v] = factor * (value.lanes[v] - update.lanes[v]);
      Panel result = columns.fold(key, decay, update, scratch[row] + key_at);
      for (int v = 0; skip && v < kVectors; ++v) result.lanes[v] += skip[head] * value.lanes[v];
      store_panel(tokens[row] + update_at, count, update);
      store_panel(out[row] + out_at, count, result);
    };
    const auto fold_path = [&](const auto& self, int row) -> void {
      if (row < step.first_node) return void(std::copy_n(root, size, matrix));
      self(self, state.previous[row]);
      const float* token = tokens[row];
      columns.fold(token + key_at, token + decay_at, panel_of(token + update_at, count), token + key_at);
    };

    step.start ? step.memory.read(offset, size, matrix) : void(std::fill_n(matrix, size, 0));
    for (int index = step.start;; ++index) {
      step.write_state(index, offset, size, matrix);
      if (index == step.end) break;
      if (index >= step.first) {
        run_row(step.row_of(index));
        continue;
      }
      const int64_t logged = state.log_entry(index - step.start);
      step.memory.read(logged + key_at, dim, key);
      step.memory.read(logged + decay_at, decay_width(), decay);
      step.memory.read(logged + update_at, count, update);
      columns.fold(key, decay, panel_of(update, count), key);
    }
    if (step.first_node < step.end_row) std::copy_n(matrix, size, root);
    for (int row = step.first_node; row < step.end_row; ++row) {
      if (state.previous[row] != row - 1) fold_path(fold_path, state.previous[row]);
      run_row(row);
    }
  }
};

// The log is overwritten only once every task has read it.
void write_log(const LayerState& state, const std::vector<EntryStep>& steps, Table<float> by_row, Pool& pool) {
  for_each_row(pool, steps.size(), by_row.width, [&](int entry) {
    const EntryStep& step = steps[entry];
    for (int index = std::max(step.first, step.stop); step.row_of(index) < step.end_row; ++index) {
      step.memory.write(state.log_entry(index - step.stop), by_row.width, by_row[step.row_of(index)]);
    }
  });
}

}  // namespace

HEADLONG_OP(recur) {
  const Argument recurrence = args["recurrence"], batch = args["batch"];
  LinearAttention op = {args["queries"],
                        args["keys"],
                        args["values"],
                        args["steps"],
                        args["strengths"].or_null(),
                        nullptr,
                        nullptr,
                        nullptr,
                        recurrence["step_limits"][0],
                        recurrence["step_limits"][1],
                        args["state"],
                        {},
                        {},
                        {}};
  const int heads = op.values.count, width = heads * op.values.width;
  op.rates = recurrence["rates"].floats_or_null(heads);
  op.step_bias = recurrence["step_bias"].floats_or_null(op.steps.width);
  op.skip = recurrence["skip"].floats_or_null(heads);
  const bool by_channel = op.steps.width != heads;
  require_shapes(op.queries.count == op.keys.count && op.queries.width == op.keys.width && heads % op.keys.count == 0 &&
                 fits(op.strengths, heads) && op.rates && op.step_bias &&
                 (!by_channel || (op.strengths.data && op.steps.width == heads * op.keys.width)));
  const Entries entries = batch["entries"];
  const Rows rows = batch["rows"];
  args.by_row(op.values, op.queries, op.keys, op.steps, op.strengths, rows.cell, op.state.previous);
  op.tokens = args.workspace(1, op.first_update() + width);
  op.scratch = args.workspace(1, op.first_decay() + heads);
  op.out = args.output(width);
  return [=](Pool& pool, int num_rows) {
    const int64_t state_size = int64_t{heads} * round_up(op.values.width, kPanel) * op.keys.width;
    const auto steps = steps_of(op.state, entries, rows, num_rows, state_size, op.tokens.width);
    for_each_row(pool, num_rows, op.tokens.width, [&](int row) { op.prepare(row); });
    pool.run(steps.size() * heads, [&](int task, Scratch& own) {
      for (int column = 0; column < op.values.width; column += kPanel) {
        const EntryStep& step = steps[task % steps.size()];  // so that the threads share a long prefill
        const int head = task / steps.size();
        by_channel ? op.run<true>(step, head, column, own) : op.run<false>(step, head, column, own);
      }
    });
    write_log(op.state, steps, op.tokens, pool);
  };
}

HEADLONG_OP(convolve) {
  const Table<float> x = args["x"], weight = args["weight"];
  const float* bias = args["bias"].floats_or_null(x.width);
  const LayerState state = args["state"];
  const Argument batch = args["batch"];
  const Entries entries = batch["entries"];
  const Rows rows = batch["rows"];
  const bool silu = args["silu"];
  const int width = x.width, past = weight.rows - 1;
  require_shapes(weight.width == width);
  args.by_row(x, rows.cell, state.previous);
  const Table<float> out = args.output(width);
  return [=](Pool& pool, int num_rows) {
    constexpr int kSpan = 1024;  // channels in a task
    const auto steps = steps_of(state, entries, rows, num_rows, int64_t{past} * width, width);
    pool.run(steps.size() * ceil_div(width, kSpan), [&](int task, Scratch& own) {
      const EntryStep& step = steps[task % steps.size()];
      const int at = task / steps.size() * kSpan, count = std::min(kSpan, width - at), earliest = step.start - past;
      float *total = own.get<float>((1 + step.first - earliest) * count), *earlier = total + count;
      const auto input = [&](int index) {
        return index < step.first ? earlier + (index - earliest) * count : x[step.row_of(index)] + at;
      };
      for (int index = earliest; index < step.first; ++index) {
        const int64_t from =
            index < step.start ? state.offset + int64_t{index - earliest} * width : state.log_entry(index - step.start);
        index < 0 ? void(std::fill_n(input(index), count, 0)) : step.memory.read(from + at, count, input(index));
      }
      for (int row = step.first_row; row < step.end_row; ++row) {
        bias ? void(std::copy_n(bias + at, count, total)) : void(std::fill_n(total, count, 0));
        for (int tap = past, seen = row; tap >= 0; --tap, seen = seen < 0 ? seen : state.previous[seen]) {
          const float* in = seen < 0 ? input(rows.place[row] - (past - tap)) : x[seen] + at;
          for (int i = 0; i < count; ++i) total[i] += weight[tap][at + i] * in[i];
        }
        silu ? activate_row(total, nullptr, count, Activation::kSilu, out[row] + at)
             : void(std::copy_n(total, count, out[row] + at));
      }
      for (int index = step.start; index <= step.end; ++index) {
        for (int tap = 0; tap < past; ++tap) {
          step.write_state(index, state.offset + int64_t{tap} * width + at, count, input(index - past + tap));
        }
      }
    });
    write_log(state, steps, x, pool);
  };
}

}  // namespace headlong::HEADLONG_ISA

// Mixture of experts (MoE). Rows are grouped by expert, so a step reads each chosen expert once and no other.
#include <numeric>
#include <vector>

#include "simd/common.h"
#include "simd/expert_adapters.h"
#include "simd/rowwise.h"

namespace headlong::HEADLONG_ISA {
namespace {

struct Router {
  const float *bias, *logit_bias, *expert_scales;  // each may be null
  int top_k;
  bool sigmoid, normalize;
  float scale, eps, soft_cap;
  int num_groups, kept_groups, group_best;
};

struct Routes {
  Table<int32_t> expert;
  Table<float> weight;
  HEADLONG_COLUMNS(expert, weight)
};

struct ClampedSwiGLU {
  float alpha, limit;

  // Overwrites the gates. The comparisons pass NaN on.
  void apply(float* gates, const float* ups, int width) const {
    for (int i = 0; i < width; i += kLanes) {
      Floats gate = load(gates + i, width - i, 0), up = load(ups + i, width - i, 0);
      gate = gate > limit ? splat(limit) : gate;
      up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
      store(gates + i, width - i, gate * sigmoid(alpha * gate) * (up + 1));
    }
  }
};

void score_experts(const Router& router, const float* logits, int count, float* scores) {
  const bool independent = router.sigmoid;
  for (int i = 0; i < count; i += kLanes) {
    Floats x = load(logits + i, count - i, 0);
    if (router.logit_bias) x += load(router.logit_bias + i, count - i, 0);
    store(scores + i, count - i, router.soft_cap ? capped(x, router.soft_cap) : x);
  }
  const float peak = *std::max_element(scores, scores + count);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(scores + i, count - i, peak);
    store(scores + i, count - i, independent ? sigmoid(x) : exp(x - peak));
  }
  const float total = independent ? 1 : std::accumulate(scores, scores + count, 0.0f);
  for (int i = 0; i < count; ++i) scores[i] /= total;
}

// Returns the index of the first maximum, and sets it to -inf. If there is a NaN, it returns some valid index.
int take_best(float* merits, int count) {
  const int best = std::max_element(merits, merits + count) - merits;
  merits[best] = -INFINITY;
  return best;
}

// Sets the experts outside the best groups to -inf. `ranks` has room for a value for each group.
void limit_groups(const Router& router, float* merits, int size, float* ranks) {
  for (int group = 0; group < router.num_groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (const float merit : std::span(merits + group * size, size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    ranks[group] = router.group_best == 1 ? best : best + second;
  }
  for (int kept = 0; kept < router.kept_groups; ++kept) take_best(ranks, router.num_groups);
  for (int group = 0; group < router.num_groups; ++group) {
    if (ranks[group] != -INFINITY) std::fill_n(merits + group * size, size, -INFINITY);
  }
}

}  // namespace

HEADLONG_OP(route) {
  const Table<float> logits = args["logits"];
  const Argument given = args["router"];
  const int count = given["weight"]["out_features"];
  const Router router = {given["bias"].floats_or_null(count),
                         given["logit_bias"].floats_or_null(count),
                         given["expert_scales"].floats_or_null(count),
                         given["top_k"],
                         given["sigmoid"],
                         given["normalize"],
                         given["scale"],
                         given["eps"],
                         given["soft_cap"],
                         given["num_groups"],
                         given["kept_groups"],
                         given["group_best"]};
  const List<int32_t> slot = args["rows"]["slot"];
  const Routes out = args["out"];
  const int size = router.num_groups > 0 ? count / router.num_groups : 0;
  require_shapes(size * router.num_groups == count && within(router.kept_groups - 1L, router.num_groups) &&
                 within(router.group_best - 1L, std::min(2, size)) && router.top_k <= router.kept_groups * size);
  require_shapes(logits.width == count && out.expert.width == router.top_k && out.weight.width == router.top_k);
  args.by_row(logits, slot, out.expert);
  return [=](Pool& pool, int rows) {
    constexpr int kTaskRows = 16;
    pool.run(ceil_div(rows, kTaskRows), [&](int task, Scratch& scratch) {
      float *scores = scratch.get<float>(3 * count), *merits = scores + count;
      for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
        score_experts(router, logits[row], count, scores);
        for (int i = 0; i < count; ++i) merits[i] = scores[i] + (router.bias ? router.bias[i] : 0);
        if (router.kept_groups < router.num_groups) limit_groups(router, merits, size, merits + count);
        float *weights = out.weight[row], total = 0;
        for (int choice = 0; choice < router.top_k; ++choice) {
          const int expert = take_best(merits, count);
          out.expert[row][choice] = slot[row] < 0 ? -1 : expert;
          total += scores[expert];
          weights[choice] = router.expert_scales ? scores[expert] * router.expert_scales[expert] : scores[expert];
        }
        for (float& weight : std::span(weights, router.top_k)) {
          weight = (router.normalize ? weight / (total + router.eps) : weight) * router.scale;
        }
      }
    });
  };
}

HEADLONG_OP(run_experts) {
  const Table<float> x = args["x"];
  const Table<int32_t> chosen = args["routes"]["expert"];
  const Argument mlps = args["mlps"];
  const Stack gate_up = mlps["gate_up"], down = mlps["down"];
  const Table<float> gate_up_bias = mlps["gate_up_bias"].or_null(), down_bias = mlps["down_bias"].or_null();
  const int top_k = chosen.width, hidden = x.width, width = down.first.in, experts = down.count;
  const Activation activation = activation_named(mlps["activation"]);
  const bool clamps = !mlps["clamped"].is_none();
  const auto clamped = clamps ? ClampedSwiGLU{mlps["clamped"]["alpha"], mlps["clamped"]["limit"]} : ClampedSwiGLU{};
  const int inner = gate_up.first.out;
  const bool gated = inner == 2 * width;
  require_shapes(gate_up.count == experts && gate_up.first.in == hidden && (gated || inner == width) &&
                 down.first.out == hidden && (gated || !clamps));
  require_shapes(fits(gate_up_bias, inner) && fits(down_bias, hidden) &&
                 std::min(gate_up_bias.length(), down_bias.length()) >= experts);
  const ExpertAdapters adapters(args["adapters"]);
  args.by_row(chosen, x, adapters.slots);
  const Table<float> work = args.workspace(top_k, int64_t{hidden} + inner), out = args.output(int64_t{top_k} * hidden);
  return [=](Pool& pool, int rows) {
    const auto expert_of = [&](int pair) { return chosen[pair / top_k][pair % top_k]; };
    // A counting sort of the (row, choice) pairs.
    std::vector<int> starts(experts + 1);
    for (int pair = 0; pair < rows * top_k; ++pair) {
      require(expert_of(pair) < experts, "no such expert");
      if (expert_of(pair) >= 0) ++starts[expert_of(pair) + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int> next = starts, pairs(starts.back());
    for (int pair = 0; pair < rows * top_k; ++pair) {
      if (expert_of(pair) >= 0) pairs[next[expert_of(pair)]++] = pair;
    }

    // A row of `work` holds a pair's input, later its output, and then any gate and its up projection.
    std::vector<Linear> ups, downs;
    for (int expert = 0; expert < experts; ++expert) {
      const int count = starts[expert + 1] - starts[expert];
      if (!count) continue;
      const auto columns = [&](int first, int size) {
        return Table<float>{work[starts[expert]] + first, count, size, work.stride};
      };
      const auto own = [&](const Table<float>& bias) { return bias.data ? bias[expert] : nullptr; };
      ups.push_back({columns(0, hidden), gate_up[expert], own(gate_up_bias), columns(hidden, inner)});
      downs.push_back({columns(hidden, width), down[expert], own(down_bias), columns(0, hidden)});
    }
    const int count = starts.back();
    std::vector<AdaptedRun> runs;
    for (int i = 0; adapters.slots.data && i < count; ++i) {
      adapters.extend(runs, i, expert_of(pairs[i]), adapters.slots[pairs[i] / top_k]);
    }
    const auto all = [&](int first, int size) { return Table<float>{work.data + first, count, size, work.stride}; };
    for_each_row(pool, count, hidden / 4 + 1, [&](int i) { std::copy_n(x[pairs[i] / top_k], hidden, work[i]); });
    multiply_all(ups, pool);
    adapters.apply(0, experts, runs, all(0, hidden), all(hidden, inner), pool);
    for_each_row(pool, count, width, [&](int i) {
      float* gate = work[i] + hidden;
      if (clamps) return clamped.apply(gate, gate + width, width);
      activate_row(gate, gated ? gate + width : nullptr, width, activation, gate);
    });
    multiply_all(downs, pool);
    adapters.apply(1, experts, runs, all(hidden, width), all(0, hidden), pool);
    for_each_row(pool, count, hidden / 4 + 1,
                 [&](int i) { std::copy_n(work[i], hidden, out[pairs[i] / top_k] + pairs[i] % top_k * hidden); });
  };
}

HEADLONG_OP(mix_experts) {
  const Table<float> outputs = args["outputs"], weights = args["routes"]["weight"], shared = args["shared"].or_null();
  const int width = outputs.width / weights.width;
  require_shapes(outputs.width % weights.width == 0 && fits(shared, width));
  args.by_row(outputs, weights, shared);
  const Table<float> out = args.output(width);
  return [=](Pool& pool, int rows) {
    for_each_row(pool, rows, outputs.width, [&](int row) {
      for (int i = 0; i < width; i += kLanes) {
        Floats total{};
        for (int choice = 0; choice < weights.width; ++choice) {
          total = fma(load(outputs[row] + choice * width + i, width - i, 0), splat(weights[row][choice]), total);
        }
        store(out[row] + i, width - i, shared.data ? total + load(shared[row] + i, width - i, 0) : total);
      }
    });
  };
}

}  // namespace headlong::HEADLONG_ISA

// Mixture of experts (MoE). Rows are grouped by expert, so a step reads each chosen expert once and no other.
#include <numeric>
#include <vector>

#include "simd/isa.h"
#include "simd/rowwise.h"

namespace headlong::HEADLONG_ISA {
namespace {

void score_experts(const float* logits, int count, bool independent, float* scores) {
  const float peak = *std::max_element(logits, logits + count);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(logits + i, count - i, peak);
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

void route(const Route& op, Pool& pool, int rows) {
  const Router& router = op.router;
  const int count = op.logits.width;
  constexpr int kTaskRows = 16;
  pool.run(ceil_div(rows, kTaskRows), [&](int task, Scratch& scratch) {
    float *scores = scratch.get<float>(3 * count), *merits = scores + count;
    for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
      score_experts(op.logits[row], count, router.sigmoid, scores);
      for (int i = 0; i < count; ++i) merits[i] = scores[i] + (router.bias ? router.bias[i] : 0);
      if (router.kept_groups < router.num_groups)
        limit_groups(router, merits, count / router.num_groups, merits + count);
      float *weights = op.out.weight[row], total = 0;
      for (int choice = 0; choice < router.top_k; ++choice) {
        const int expert = take_best(merits, count);
        op.out.expert[row][choice] = op.slot[row] < 0 ? -1 : expert;
        total += weights[choice] = scores[expert];
      }
      for (float& weight : std::span(weights, router.top_k)) {
        weight = (router.normalize ? weight / (total + 1e-20f) : weight) * router.scale;
      }
    }
  });
}

void run_experts(const RunExperts& op, Pool& pool, int rows) {
  const int top_k = op.routes.expert.width, hidden = op.x.width, width = op.down.first.in, experts = op.down.count;
  const auto expert_of = [&](int pair) { return op.routes.expert[pair / top_k][pair % top_k]; };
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

  // A row of `work` holds a pair's input, later its output, and then its gate and up projections.
  std::vector<Linear> gate_up, down;
  for (int expert = 0; expert < experts; ++expert) {
    const int count = starts[expert + 1] - starts[expert];
    if (!count) continue;
    const auto columns = [&](int first, int size) {
      return Table<float>{op.work[starts[expert]] + first, count, size, op.work.stride};
    };
    gate_up.push_back({columns(0, hidden), op.gate_up[expert], nullptr, columns(hidden, 2 * width)});
    down.push_back({columns(hidden, width), op.down[expert], nullptr, columns(0, hidden)});
  }
  const int count = starts.back();
  for_each_row(pool, count, hidden / 4 + 1, [&](int i) { std::copy_n(op.x[pairs[i] / top_k], hidden, op.work[i]); });
  multiply_all(gate_up, pool);
  for_each_row(pool, count, width, [&](int i) {
    float* gate = op.work[i] + hidden;
    activate_row(gate, gate + width, width, Activation::kSilu, gate);
  });
  multiply_all(down, pool);
  for_each_row(pool, count, hidden / 4 + 1,
               [&](int i) { std::copy_n(op.work[i], hidden, op.out[pairs[i] / top_k] + pairs[i] % top_k * hidden); });
}

void mix_experts(const MixExperts& op, Pool& pool, int rows) {
  const int width = op.out.width;
  for_each_row(pool, rows, op.outputs.width, [&](int row) {
    for (int i = 0; i < width; i += kLanes) {
      Floats total{};
      for (int choice = 0; choice < op.routes.weight.width; ++choice) {
        total =
            fma(load(op.outputs[row] + choice * width + i, width - i, 0), splat(op.routes.weight[row][choice]), total);
      }
      store(op.out[row] + i, width - i, op.shared.data ? total + load(op.shared[row] + i, width - i, 0) : total);
    }
  });
}

}  // namespace headlong::HEADLONG_ISA

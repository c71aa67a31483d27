// The ops of one instruction set, and the way in which the simple ones share their rows.
#pragma once

#include <algorithm>

#include "ops.h"

namespace headlong::HEADLONG_ISA {

Op<Pack> pack;
Op<Embed> embed;
Op<Linear> linear;
Op<Adapt> adapt;
Op<RmsNorm> rms_norm;
Op<GatedSilu> gated_silu;
Op<RotateAndCache> rotate_and_cache;
Op<Attention> attention;
Op<ApplyRules> apply_rules;
Op<Logits> find_bands;
Op<Logits> expose_scores;
Op<Sample> sample;
Op<ListCandidates> list_candidates;
Op<TopLogprobs> top_logprobs;

// Calls body(row), in tasks that are large enough to be worth handing to another thread.
template <class Body>
void for_each_row(Pool& pool, int rows, int width, const Body& body) {
  const int task_rows = ceil_div(8192, width);
  pool.run(ceil_div(rows, task_rows), [&](int task, Scratch&) {
    for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) body(row);
  });
}

}  // namespace headlong::HEADLONG_ISA

// The best tokens of each row: by logit for log-probs, and by score for beams. Among equals the lower id comes first.
#include "simd/isa.h"
#include "simd/logits.h"

namespace headlong::HEADLONG_ISA {
namespace {

template <class Score>
void find_best(int vocab, int wanted, int32_t* best, const Score& score) {
  float worst = 0;  // of `best`, once that is full; few tokens get past it
  for (int token = 0; wanted && token < vocab; ++token) {
    const float value = score(token);
    if (token >= wanted && !(value > worst)) continue;
    int place = std::min(token, wanted - 1);
    for (; place > 0 && value > score(best[place - 1]); --place) best[place] = best[place - 1];
    best[place] = token;
    worst = score(best[std::min(token, wanted - 1)]);
  }
}

int rank_of(int chosen, const float* logits, int vocab) {
  int ahead = 0;
  for (int token = 0; token < chosen; ++token) ahead += logits[token] >= logits[chosen];
  for (int token = chosen; token < vocab; ++token) ahead += logits[token] > logits[chosen];
  return ahead + 1;
}

}  // namespace

void top_logprobs(const TopLogprobs& op, Pool& pool, int rows) {
  const int vocab = op.logits.width;
  check_slots(op.draws, op.settings, rows);
  for (int row = 0; row < rows; ++row) {
    require(op.settings.num_logprobs[op.draws.slot[row]] <= std::min(vocab, op.token.width), "too many log-probs");
    require(within(op.samples.token[row], vocab), "a token is outside the vocabulary");
  }
  pool.run(rows, [&](int row, Scratch&) {
    const int wanted = op.settings.num_logprobs[op.draws.slot[row]];
    if (wanted < 0) return;
    const float* logits = op.logits[row];
    op.rank[row] = rank_of(op.samples.token[row], logits, vocab);
    find_best(vocab, wanted, op.token[row], [&](int token) { return logits[token]; });
    for (int i = 0; i < wanted; ++i) op.logprob[row][i] = logits[op.token[row][i]] - op.samples.log_sum[row];
  });
}

void list_candidates(const ListCandidates& op, Pool& pool, int rows) {
  const int vocab = op.vocab();
  check_slots(op.draws, op.settings, rows);
  for (int row = 0; row < rows; ++row) {
    const int wanted = op.settings.num_candidates[op.draws.slot[row]];
    require(within(wanted, std::min(vocab, op.out.token.width) + 1), "too many candidates");
  }
  pool.run(rows, [&](int row, Scratch&) {
    const int slot = op.draws.slot[row], wanted = op.samples(row) ? op.settings.num_candidates[slot] : 0;
    const auto score = [x = op.source(row), band = band_of(op, row)](int token) { return band.keep(x[token]); };
    find_best(vocab, wanted, op.out.token[row], score);
    for (int i = 0; i < wanted; ++i) {
      const int token = op.out.token[row][i];
      op.out.score[row][i] = score(token);
      op.out.logprob[row][i] = op.raw[row][token] - op.sampled.log_sum[row];
      if (op.settings.num_logprobs[slot] >= 0) op.out.rank[row][i] = rank_of(token, op.raw[row], vocab);
    }
  });
}

}  // namespace headlong::HEADLONG_ISA

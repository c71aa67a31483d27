// Drawing a token. headlong/kernels/reference/sampling.py defines the noise.
#include "simd/isa.h"
#include "simd/logits.h"

namespace headlong::HEADLONG_ISA {
namespace {

template <class Word>
Word scramble(Word x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// Gumbel-max, as a race: the token with the largest weight / -log(1 - u) wins. That is at most weight / u, so all but
// a few tokens lose without a logarithm being taken.
int race(const float* weights, int vocab, const int32_t* key, uint32_t output_index) {
  const uint32_t inner = scramble(scramble(output_index) ^ key[0]), outer = scramble(scramble(output_index) ^ key[1]);
  int winner = 0;
  float best = 0;
  for (int first = 0; first < vocab; first += kLanes) {
    const Words bits = scramble(scramble((Words)(lane_numbers() + first) ^ inner) ^ outer) >> 1;
    const Floats weight = load(weights + first);
    const Ints hopeful = weight > (to_floats((Ints)bits) + 0.5f) * 0x1p-31f * best;
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float score = hopeful[lane] ? weight[lane] / -std::log1p(-(bits[lane] + 0.5) * 0x1p-31) : 0;
      if (score > best) best = score, winner = first + lane;
    }
  }
  return winner;
}

// Returns -1 if every token is banned.
int draw(const Sample& op, int row, float raw_peak, Scratch& scratch) {
  const float* x = op.source(row);
  const int vocab = op.vocab(), slot = op.draws.slot[row];
  const float peak = op.settings.ruled[slot] ? peak_of(x, vocab) : raw_peak,
              temperature = op.settings.temperature[slot];
  if (peak == -INFINITY) return -1;
  if (temperature == 0) return std::find(x, x + vocab, peak) - x;

  float* weights = scratch.get<float>(round_up(vocab, kLanes));
  const Band band = band_of(op, row);
  for (int i = 0; i < vocab; i += kLanes) {
    store(weights + i, exp((band.keep(load(x + i, vocab - i, -INFINITY)) - peak) / temperature));
  }
  return race(weights, vocab, op.settings.noise_key[slot], op.draws.output_index[row]);
}

}  // namespace

void sample(const Sample& op, Pool& pool, int rows) {
  check_slots(op.draws, op.settings, rows);
  pool.run(rows, [&](int row, Scratch& scratch) {
    const float* logits = op.raw[row];
    const float peak = peak_of(logits, op.vocab());
    const float log_sum = op.out.log_sum[row] = peak + log_sum_below(peak, logits, op.vocab(), 1);
    int token = 0;
    if (!std::isnan(log_sum)) {
      token = op.samples(row) ? draw(op, row, peak, scratch) : std::min(op.draws.given[row], op.vocab() - 1);
    }
    op.out.token[row] = std::max(token, 0);
    op.out.logprob[row] = token < 0 ? INFINITY : logits[token] - log_sum;
  });
}

}  // namespace headlong::HEADLONG_ISA

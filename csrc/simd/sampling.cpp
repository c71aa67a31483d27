// Sampling and log-probs. headlong/kernels/reference/decoding.py defines the filters and the noise.
#include "simd/isa.h"
#include "simd/vector.h"

namespace headlong::HEADLONG_ISA {
namespace {

template <class Word>
Word scramble(Word x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// An integer that orders as the float does.
uint32_t sort_key(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value + 0.0f);  // -0 equals +0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// The largest logit at or above which the tokens' weights reach `target`. It narrows the candidates down by a
// histogram of 11 bits at a time, so the vocabulary is never sorted.
template <class Weight>
float find_threshold(const float* logits, int vocab, int32_t* candidates, double target, const Weight& weight) {
  int count = 0;
  for (int token = 0; token < vocab; ++token) {
    candidates[count] = token;
    count += weight(token) > 0;
  }
  for (const int shift : {21, 10, 0}) {
    double mass[2048] = {};
    const auto bin_of = [&](int token) { return static_cast<int>(sort_key(logits[token]) >> shift & 2047); };
    for (int i = 0; i < count; ++i) mass[bin_of(candidates[i])] += weight(candidates[i]);
    int chosen = 0;
    double above = 0, passed = 0;
    for (int bin = 2047; bin >= 0 && passed < target; passed += mass[bin--]) {
      if (mass[bin] > 0) chosen = bin, above = passed;
    }
    target -= above;
    count = std::remove_if(candidates, candidates + count, [&](int t) { return bin_of(t) != chosen; }) - candidates;
  }
  return logits[candidates[0]];
}

// Zeroes the weights of the tokens below a threshold, and returns the sum of the rest.
double keep_from(float threshold, const float* logits, int vocab, float* weights) {
  double sum = 0;
  for (int token = 0; token < vocab; ++token) sum += weights[token] = logits[token] < threshold ? 0 : weights[token];
  return sum;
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

int draw(const Sample& op, int row, float peak, Scratch& scratch) {
  const float* logits = op.logits[row];
  const int vocab = op.logits.width, slot = op.draws.slot[row], padded = round_up(vocab, kLanes);
  const float temperature = op.settings.temperature[slot], top_p = op.settings.top_p[slot];
  if (temperature == 0) return std::find(logits, logits + vocab, peak) - logits;

  float* weights = scratch.get<float>(2 * padded);
  int32_t* candidates = reinterpret_cast<int32_t*>(weights + padded);
  for (int i = 0; i < vocab; i += kLanes) {
    store(weights + i, exp((load(logits + i, vocab - i, -INFINITY) - peak) / temperature));
  }
  float threshold = -INFINITY;
  if (const int top_k = op.settings.top_k[slot]; top_k > 0) {
    threshold = find_threshold(logits, vocab, candidates, top_k, [&](int token) { return weights[token] > 0; });
  }
  if (top_p < 1) {
    const double target = std::max(1e-30, top_p * keep_from(threshold, logits, vocab, weights));
    threshold = find_threshold(logits, vocab, candidates, target, [&](int token) { return weights[token]; });
  }
  if (threshold > -INFINITY) keep_from(threshold, logits, vocab, weights);
  return race(weights, vocab, op.settings.noise_key[slot], op.draws.output_index[row]);
}

void check_slots(const Draws& draws, const Settings& settings, int rows) {
  for (int row = 0; row < rows; ++row) require(within(draws.slot[row], settings.temperature.size), "no such slot");
}

}  // namespace

void sample(const Sample& op, Pool& pool, int rows) {
  check_slots(op.draws, op.settings, rows);
  for (int row = 0; row < rows; ++row) {
    const float temperature = op.settings.temperature[op.draws.slot[row]];
    require(temperature >= 0 && temperature < INFINITY, "a temperature is negative or not finite");
  }
  pool.run(rows, [&](int row, Scratch& scratch) {
    const float* logits = op.logits[row];
    const int vocab = op.logits.width;
    Floats peaks = splat(-INFINITY);
    for (int i = 0; i < vocab; i += kLanes) peaks = max(load(logits + i, vocab - i, -INFINITY), peaks);
    const float peak = max_of(peaks);
    double sum = 0;  // NaN if any logit is, or if the peak is infinite
    for (int start = 0; start < vocab; start += 1024) {
      Floats sums{};
      for (int i = start; i < std::min(vocab, start + 1024); i += kLanes) {
        sums += exp(load(logits + i, vocab - i, -INFINITY) - peak);
      }
      sum += sum_of(sums);
    }
    op.out.log_sum[row] = peak + std::log(sum);
    op.out.token[row] = std::isnan(sum) ? 0 : draw(op, row, peak, scratch);
    op.out.logprob[row] = logits[op.out.token[row]] - op.out.log_sum[row];
  });
}

void top_logprobs(const TopLogprobs& op, Pool& pool, int rows) {
  const int vocab = op.logits.width;
  check_slots(op.draws, op.settings, rows);
  for (int row = 0; row < rows; ++row) {
    require(op.settings.num_logprobs[op.draws.slot[row]] <= std::min(vocab, op.token.width), "too many log-probs");
    require(within(op.samples.token[row], vocab), "a token is outside the vocabulary");
  }
  pool.run(rows, [&](int row, Scratch&) {
    const int wanted = op.settings.num_logprobs[op.draws.slot[row]], chosen = op.samples.token[row];
    if (wanted < 0) return;
    const float* logits = op.logits[row];
    int ahead = 0;
    for (int token = 0; token < chosen; ++token) ahead += logits[token] >= logits[chosen];
    for (int token = chosen; token < vocab; ++token) ahead += logits[token] > logits[chosen];
    op.rank[row] = ahead + 1;

    int32_t* top = op.token[row];  // kept sorted; few tokens get past the first test
    for (int token = 0; wanted && token < vocab; ++token) {
      if (token >= wanted && !(logits[token] > logits[top[wanted - 1]])) continue;
      int place = std::min(token, wanted - 1);
      for (; place > 0 && logits[token] > logits[top[place - 1]]; --place) top[place] = top[place - 1];
      top[place] = token;
    }
    for (int i = 0; i < wanted; ++i) op.logprob[row][i] = logits[top[i]] - op.samples.log_sum[row];
  });
}

}  // namespace headlong::HEADLONG_ISA

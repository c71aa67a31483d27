// What several ops do to one row: norms and activations.
#pragma once

#include "ops.h"
#include "simd/vector.h"

namespace headlong::HEADLONG_ISA {

inline Floats sigmoid(Floats x) {
  const Floats decay = exp(x < 0 ? x : -x);
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

// log(1 + e^x), with log(1 + e) = 2 atanh(e / (2 + e)), which stays exact for small e.
inline Floats softplus(Floats x) {
  const Floats e = exp(x < 0 ? x : -x), t = e / (2 + e);
  Floats series = splat(2.0f / 15);
  for (const float term : {2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) {
    series = fma(series, t * t, splat(term));
  }
  return fma(series, t, x < 0 ? Floats{} : x);
}

// cap * tanh(x / cap)
inline Floats capped(Floats x, float cap) {
  const Floats decay = exp((x < 0 ? x : -x) * (2 / cap)), size = cap * (1 - decay) / (1 + decay);
  return x < 0 ? -size : size;
}

// The normal distribution's CDF, within 1e-7 (Abramowitz and Stegun, 7.1.26).
inline Floats cumulative_normal(Floats x) {
  const Floats z = (x < 0 ? -x : x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fma(series, t, splat(term));
  const Floats tail = 0.5f * t * series * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

inline Activation activation_named(const Argument& name) {
  return Activation{name.index_in({"silu", "gelu", "gelu_tanh", "relu", "relu2"})};
}

inline Floats activated(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGelu:
      return x * cumulative_normal(x);
    case Activation::kGeluTanh:
      return x * sigmoid(1.59576912f * fma(0.044715f * x, x * x, x));
    case Activation::kRelu:
      return x < 0 ? Floats{} : x;
    default:
      return x < 0 ? Floats{} : x * x;
  }
}

// `up` may be null, and `out` may be `x`.
inline void activate_row(const float* x, const float* up, int width, Activation activation, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats result = activated(load(x + i, width - i, 0), activation);
    store(out + i, width - i, up ? result * load(up + i, width - i, 0) : result);
  }
}

// `out` may be `x`.
inline void normalize_row(const float* x, const Norm& norm, float* out) {
  const int width = norm.weight.size;
  Floats sums{}, squares{};
  for (int i = 0; norm.centered && i < width; i += kLanes) sums += load(x + i, width - i, 0);
  const float mean = sum_of(sums) / width;
  for (int i = 0; i < width; i += kLanes) {
    const Floats excess = load(x + i, width - i, mean) - mean;
    squares = fma(excess, excess, squares);
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / width + norm.eps);
  for (int i = 0; i < width; ++i) out[i] = (x[i] - mean) * scale * norm.weight[i];
  for (int i = 0; norm.bias && i < width; ++i) out[i] += norm.bias[i];
}

}  // namespace headlong::HEADLONG_ISA

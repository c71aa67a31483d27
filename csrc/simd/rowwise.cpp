// The ops that treat each row alone: norms and activations.
#include "simd/rowwise.h"

#include "simd/common.h"

namespace headlong::HEADLONG_ISA {
namespace {

enum class Gate { kIdentity, kSigmoid, kSilu, kSoftplus };

Gate gate_named(const Argument& name) { return Gate{name.index_in({"identity", "sigmoid", "silu", "softplus"})}; }

Floats opened(Floats x, Gate gate) {
  if (gate == Gate::kSoftplus) return softplus(x);
  return gate == Gate::kIdentity ? x : gate == Gate::kSilu ? x * sigmoid(x) : sigmoid(x);
}

// `out` may be `x`.
void gate_row(const float* x, const float* gates, int width, Gate gate, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, width - i, load(x + i, width - i, 0) * opened(load(gates + i, width - i, 0), gate));
  }
}

}  // namespace

HEADLONG_OP(normalize) {
  const Table<float> stream = args["stream"], update = args["update"].or_null();
  const Norm norm = args["norm"];
  require_shapes(fits(update, stream.width) && norm.weight.size == stream.width);
  args.by_row(stream, update);
  const Table<float> out = args.output(stream.width);
  return [=](Pool& pool, int rows) {
    for_each_row(pool, rows, stream.width, [&](int row) {
      float* x = stream[row];
      for (int i = 0; update.data && i < stream.width; ++i) x[i] += update[row][i];
      normalize_row(x, norm.of_row(row), out[row]);
    });
  };
}

HEADLONG_OP(add_normalized) {
  const Table<float> stream = args["stream"], update = args["update"], other = args["other"].or_null();
  const Norm norm = args["norm"];
  const List<float> gain = args["gain"];
  const int width = stream.width;
  require_shapes(update.width == width && fits(other, width) && norm.weight.size == width && gain.size == 1);
  args.by_row(stream, update, other);
  return [=](Pool& pool, int rows) {
    for_each_row(pool, rows, width, [&](int row) {
      float *x = stream[row], *y = update[row];
      for (int i = 0; other.data && i < width; ++i) y[i] += other[row][i];
      normalize_row(y, norm.of_row(row), y);
      const float factor = gain[0];
      for (int i = 0; i < width; ++i) x[i] = (x[i] + y[i]) * factor;
    });
  };
}

HEADLONG_OP(activate) {
  const Table<float> x = args["x"];
  const Activation activation = activation_named(args["activation"]);
  const bool gated = args["gated"];
  const int width = x.width / (1 + gated);
  require_shapes(x.width == width * (1 + gated));
  args.by_row(x);
  const Table<float> out = args.output(width);
  return [=](Pool& pool, int rows) {
    for_each_row(pool, rows, x.width,
                 [&](int row) { activate_row(x[row], gated ? x[row] + width : nullptr, width, activation, out[row]); });
  };
}

HEADLONG_OP(gate) {
  const Table<float> x = args["x"], gates = args["gates"];
  const Gate gate = gate_named(args["activation"]);
  const int run = x.width / gates.width;
  require_shapes(x.width == run * gates.width);
  args.by_row(x, gates);
  const Table<float> out = args.output(x.width);
  return [=](Pool& pool, int rows) {
    for_each_row(pool, rows, x.width, [&](int row) {
      if (run == 1) return gate_row(x[row], gates[row], x.width, gate, out[row]);
      for (int start = 0; start < x.width; start += run) {
        const float factor = opened(splat(gates[row][start / run]), gate)[0];
        for (int i = start; i < start + run; ++i) out[row][i] = x[row][i] * factor;
      }
    });
  };
}

HEADLONG_OP(normalize_heads) {
  const Heads x = args["x"];
  const Norm norm = args["norm"];
  const Table<float> gates = args["gates"].or_null();
  const Gate gate = gate_named(args["activation"]);
  const int width = x.count * x.width, weight_stride = norm.weight.size == x.width ? 0 : x.width;
  require_shapes(fits(gates, width) && (!weight_stride || norm.weight.size == width) && !norm.bias && !norm.centered);
  args.by_row(x, gates);
  const Table<float> out = args.output(width);
  return [=](Pool& pool, int rows) {
    for_each_row(pool, rows, width, [&](int row) {
      Norm own = norm.of_row(row);
      own.weight.size = x.width;
      for (int head = 0; head < x.count; ++head, own.weight.data += weight_stride) {
        normalize_row(x.head(head)[row], own, out[row] + head * x.width);
      }
      if (gates.data) gate_row(out[row], gates[row], width, gate, out[row]);
    });
  };
}

HEADLONG_OP(soft_cap) {
  const Table<float> x = args["x"];
  const float cap = args["cap"];
  args.by_row(x);
  return [=](Pool& pool, int rows) {
    const int width = x.width;
    for_each_row(pool, rows, width, [&](int row) {
      for (int i = 0; i < width; i += kLanes) store(x[row] + i, width - i, capped(load(x[row] + i, width - i, 0), cap));
    });
  };
}

}  // namespace headlong::HEADLONG_ISA

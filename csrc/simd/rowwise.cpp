// The ops that treat each row alone: norms and activations.
#include "simd/rowwise.h"

#include "simd/isa.h"

namespace headlong::HEADLONG_ISA {

void normalize(const Normalize& op, Pool& pool, int rows) {
  for_each_row(pool, rows, op.stream.width, [&](int row) {
    float* stream = op.stream[row];
    for (int i = 0; op.update.data && i < op.stream.width; ++i) stream[i] += op.update[row][i];
    normalize_row(stream, op.norm.of_row(row), op.out[row]);
  });
}

void activate(const Activate& op, Pool& pool, int rows) {
  const int width = op.out.width;
  for_each_row(pool, rows, op.x.width, [&](int row) {
    activate_row(op.x[row], op.x.width > width ? op.x[row] + width : nullptr, width, op.activation, op.out[row]);
  });
}

void soft_cap(const SoftCap& op, Pool& pool, int rows) {
  const int width = op.x.width;
  for_each_row(pool, rows, width, [&](int row) {
    for (int i = 0; i < width; i += kLanes)
      store(op.x[row] + i, width - i, capped(load(op.x[row] + i, width - i, 0), op.cap));
  });
}

}  // namespace headlong::HEADLONG_ISA

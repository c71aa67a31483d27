// What the ops of one instruction set share: matrix products, and dividing rows between threads.
#pragma once

#include <span>

#include "ops.h"

namespace headlong::HEADLONG_ISA {

struct Linear {
  Table<float> x;
  Matrix weight;
  const float* bias;  // may be null
  Table<float> out;   // fastest if as wide as whole panels
};

// Runs several products, each on all its rows, as one loop. Their weights have one format and one shape.
void multiply_all(std::span<const Linear> products, Pool& pool);
void multiply_quantized(std::span<const Linear> products, Pool& pool);
void multiply_widened(std::span<const Linear> products, Pool& pool);

// Calls body(row), in tasks that are large enough to be worth handing to another thread.
template <class Body>
void for_each_row(Pool& pool, int rows, int width, const Body& body) {
  const int task_rows = ceil_div(8192, width);
  pool.run(ceil_div(rows, task_rows), [&](int task, Scratch&) {
    for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) body(row);
  });
}

}  // namespace headlong::HEADLONG_ISA

// LoRA on routed experts. Consecutive rows with one expert and one adapter share a read of their weights.
#pragma once

#include <cstring>
#include <span>

#include "simd/common.h"
#include "simd/panels.h"

namespace headlong::HEADLONG_ISA {

// Rows, of those that are sorted by expert.
struct AdaptedRun {
  int first, count, expert, slot;
};

class ExpertAdapters {
 public:
  explicit ExpertAdapters(const Argument& given) {
    if (given.is_none()) return;
    table_ = given["table"], slots = given["slots"], first_stack_ = given["first_stack"];
    require_shapes(first_stack_ >= 0 && 3 * (first_stack_ + 2L) <= table_.width);
  }

  // Adds the next row to `runs`, if it has an adapter.
  void extend(std::vector<AdaptedRun>& runs, int index, int expert, int slot) const {
    if (slot < 0) return;
    require(slot < table_.rows, "no such adapter");
    AdaptedRun* last = runs.empty() ? nullptr : &runs.back();
    if (last && last->first + last->count == index && last->expert == expert && last->slot == slot &&
        last->count < kPanel) {
      ++last->count;
    } else {
      runs.push_back({index, 1, expert, slot});
    }
  }

  // out += x @ A @ B, for the layer's first or second stack of `experts`.
  void apply(int stack, int experts, std::span<const AdaptedRun> runs, Table<float> x, Table<float> out,
             Pool& pool) const {
    if (runs.empty()) return;
    const int in = x.width, padded = round_up(out.width, kPanel);
    pool.run(static_cast<int>(runs.size()), [&](int task, Scratch& scratch) {
      const auto [first, count, expert, slot] = runs[task];
      const int32_t* entry = table_[slot] + 3 * (first_stack_ + stack);
      const int64_t rank = entry[2];
      if (rank <= 0) return;
      const float* weights;
      std::memcpy(&weights, entry, sizeof weights);
      const Table<float> low = {scratch.get<float>(count * (rank + padded)), count, int(rank), rank};
      const Table<float> delta = {low[count], count, padded, padded};
      multiply_rows({x[first], count, in, x.stride}, weights + rank * in * expert, low);
      multiply_rows(low, weights + rank * in * experts + rank * padded * expert, delta);
      for (int row = 0; row < count; ++row) {
        for (int i = 0; i < out.width; ++i) out[first + row][i] += delta[row][i];
      }
    });
  }

  List<int32_t> slots{};  // by row; its data is null if the step has no such adapters

 private:
  // out = x @ weights, for weights that are [x.width][out.width].
  static void multiply_rows(Table<float> x, const float* weights, Table<float> out) {
    for (int column = 0; column < out.width; column += kTilePanels * kPanel) {
      const int count = std::min(kTilePanels, (out.width - column) / kPanel);
      const float* starts[kTilePanels];
      for (int i = 0; i < count; ++i) starts[i] = weights + column + i * kPanel;
      multiply<float>({x.data, x.rows, x.width, x.stride}, {starts, count, x.width, out.width},
                      {out.data + column, out.rows, count * kPanel, out.stride});
    }
  }

  Table<int32_t> table_{};
  int first_stack_ = 0;
};

}  // namespace headlong::HEADLONG_ISA

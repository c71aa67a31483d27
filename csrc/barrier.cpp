#include "barrier.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>

namespace headlong {

const std::vector<Table<float>>& ShardBarrier::enter(int member, const Table<float>& part) {
  parts_[member] = part;
  wait_for_all();
  return parts_;
}

void ShardBarrier::wait_for_all() {
  const unsigned round = round_;
  if (++arrived_ == members()) {
    arrived_ = 0;
    ++round_;
  }
  const auto over = [&] { return round_ != round || abandoned_; };
  while (!await(over, true)) std::this_thread::sleep_for(std::chrono::microseconds(50));
  if (abandoned_) throw std::runtime_error("another NUMA shard has failed");
}

void collective(const Collective& op, Pool& pool, int rows) {
  const auto& parts = op.barrier->enter(op.member, op.part);
  const int width = op.part.width, task_rows = ceil_div(16384, op.out.width);
  const bool agree =
      std::ranges::all_of(parts, [&](const auto& part) { return part.width == width && part.rows >= rows; });
  const auto merge_row = [&](int row) {
    float* out = op.out[row];
    if (op.merge == Merge::kJoin) {
      for (int start = 0; start < op.out.width; start += width) {
        std::copy_n(parts[start / width][row], std::min(width, op.out.width - start), out + start);
      }
      return;
    }
    if (out != parts[0][row]) std::memcpy(out, parts[0][row], sizeof(float) * width);
    for (size_t member = 1; op.merge == Merge::kSum && member < parts.size(); ++member) {
      const float* part = parts[member][row];
      for (int i = 0; i < width; ++i) out[i] += part[i];
    }
  };
  if (agree && (op.merge != Merge::kJoin || op.member == 0)) {
    pool.run(ceil_div(rows, task_rows), [&](int task, Scratch&) {
      for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) merge_row(row);
    });
  }
  op.barrier->leave();
  require(agree, "the shards' parts differ in shape");
}

}  // namespace headlong

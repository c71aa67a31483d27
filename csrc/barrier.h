// Where the NUMA shards of one process exchange their parts of a result. Each has a thread and a pool of its own.
#pragma once

#include <atomic>
#include <vector>

#include "ops.h"

namespace headlong {

class ShardBarrier {
 public:
  explicit ShardBarrier(int members) : parts_((require(members > 0, "no members"), members)) {}

  int members() const { return static_cast<int>(parts_.size()); }

  // Shows a member's part to the others, and waits for theirs. They stay as they are until all have called `leave`.
  const std::vector<Table<float>>& enter(int member, const Table<float>& part);
  void leave() { wait_for_all(); }

  // Makes every wait throw, now and later, as a member will not come.
  void abandon() { abandoned_ = true; }

 private:
  void wait_for_all();

  std::vector<Table<float>> parts_;
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) std::atomic<unsigned> round_ = 0;
  std::atomic<bool> abandoned_ = false;
};

enum class Merge {
  kSum,    // in the members' order
  kFirst,  // the first member's part
  kJoin,   // side by side, as far as `out` reaches, and for the first member alone
};

struct Collective {
  ShardBarrier* barrier;
  int member;
  Merge merge;
  Table<float> part, out;
};

Op<Collective> collective;

}  // namespace headlong

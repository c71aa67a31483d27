// The bookkeeping of recurrent layers: which tokens a step folds into each state, and compacting the logs.
#include "states.h"

#include "ops.h"

namespace headlong {
namespace {

// Calls body(the values in one page, how many, and how many came before).
void for_each_piece(const PagedMemory& memory, int64_t start, int64_t size, const auto& body) {
  for (int64_t done = 0, count; done < size; done += count) {
    const int64_t at = (start + done) % memory.pool.width;
    count = std::min(size - done, memory.pool.width - at);
    body(memory.pool[memory.pages[(start + done) / memory.pool.width]] + at, count, done);
  }
}

PagedMemory memory_of(const LayerState& state, const Table<int32_t>& table, int slot) {
  require(within(slot, std::min(table.rows, state.folds.start.size)), "no such slot");
  return {state.pool, {table[slot], table.width}};
}

}  // namespace

void PagedMemory::check(int64_t start, int64_t size) const {
  require(start >= 0 && start + size <= int64_t{pages.size} * pool.width, "a state is beyond its page table");
  for (int64_t index = start / pool.width; size && index <= (start + size - 1) / pool.width; ++index) {
    require(within(pages[index], pool.rows), "no such page");
  }
}

void PagedMemory::read(int64_t start, int64_t size, float* to) const {
  for_each_piece(*this, start, size,
                 [&](float* own, int64_t count, int64_t done) { std::copy_n(own, count, to + done); });
}

void PagedMemory::write(int64_t start, int64_t size, const float* from) const {
  for_each_piece(*this, start, size,
                 [&](float* own, int64_t count, int64_t done) { std::copy_n(from + done, count, own); });
}

std::vector<EntryStep> steps_of(const LayerState& state, const Entries& entries, const Rows& rows, int num_rows,
                                int64_t state_size, int entry_size) {
  std::vector<EntryStep> steps;
  for (int entry = 0; entry < entries.count(); ++entry) {
    const int slot = entries.slot[entry], first_row = entries.first_row[entry], known = entries.num_known[entry];
    const int nodes = entries.num_drafts[entry];
    require(within(first_row, num_rows) && known > 0 && within(nodes, num_rows - first_row - known + 1L),
            "an entry is beyond the step's rows");
    const PagedMemory memory = memory_of(state, state.page_table, slot);
    const int first = rows.cell[first_row];
    const EntryStep step = {memory,
                            memory_of(state, state.checkpoint_table, slot),
                            state.folds.start[slot],
                            first,
                            first + known,
                            state.folds.stop[slot],
                            state.folds.checkpoint[slot],
                            first_row,
                            first_row + known,
                            first_row + known + nodes};
    require(within(step.start, first + 1L) && step.start <= step.stop && step.stop <= step.end,
            "a state is ahead of its rows");
    for (int row = first_row; row < step.end_row; ++row) {
      const int before = state.previous[row];
      require(row == first_row ? before == -1 && rows.place[row] == first
                               : before >= first_row && before < row && rows.place[row] == rows.place[before] + 1,
              "a row does not follow the one before it");
    }
    memory.check(state.offset, state_size);
    if (step.checkpoint > 0) step.checkpoint_memory.check(state.offset, state_size);
    for (int logged = 0; logged < std::max(first - step.start, step.end + nodes - step.stop); ++logged) {
      memory.check(state.log_entry(logged), entry_size);
    }
    steps.push_back(step);
  }
  return steps;
}

HEADLONG_OP(plan_folds) {
  const Slots slots = args["slots"];
  const Entries entries = args["entries"];
  const Rows rows = args["rows"];
  const Folds folds = args["folds"];
  const List<int32_t> previous = args["previous"];
  args.by_row(rows.cell, previous);
  return [=](Pool&, int num_rows) {
    std::fill_n(previous.data, num_rows, -1);
    for (int entry = 0; entry < entries.count(); ++entry) {
      const int slot = entries.slot[entry], first_row = entries.first_row[entry], known = entries.num_known[entry];
      const int nodes = entries.num_drafts[entry], root = first_row + known - 1;
      require(within(slot, std::min(folds.start.size, slots.lengths.size)), "no such slot");
      require(within(first_row, num_rows) && known > 0 &&
                  within(nodes, std::min(num_rows - root, slots.draft_parents.width + 1)),
              "an entry is beyond the step's rows");
      const int first = rows.cell[first_row], certain = first + known - (known == entries.backlog[entry]);
      const int stop = std::min(certain, folds.limit[slot]);
      folds.start[slot] = folds.stop[slot];
      if (stop >= first && stop - folds.start[slot] > folds.lag[slot]) folds.stop[slot] = stop;
      folds.checkpoint[slot] = folds.armed[slot] <= stop ? folds.armed[slot] : 0;
      folds.armed[slot] -= folds.checkpoint[slot];
      for (int row = first_row + 1; row <= root; ++row) previous[row] = row - 1;
      for (int node = 0; node < nodes; ++node) previous[root + 1 + node] = root + 1 + slots.draft_parents[slot][node];
    }
  };
}

HEADLONG_OP(move_log) {
  const LayerState state = args["state"];
  const Entries entries = args["entries"];
  const Moves moves = args["moves"];
  require_shapes(moves.source.rows >= entries.slot.size && moves.source.width == moves.target.width);
  return [=](Pool& pool, int) {
    float* moved = pool.shared().get<float>(state.entry_size);
    for (int entry = 0; entry < entries.count(); ++entry) {
      const PagedMemory memory = memory_of(state, state.page_table, entries.slot[entry]);
      const int stop = state.folds.stop[entries.slot[entry]];
      for (int move = 0; move < moves.source.width && moves.source[entry][move] >= 0; ++move) {
        const int64_t source = state.log_entry(moves.source[entry][move] - stop);
        const int64_t target = state.log_entry(moves.target[entry][move] - stop);
        if (source == target) continue;
        memory.check(source, state.entry_size);
        memory.check(target, state.entry_size);
        memory.read(source, state.entry_size, moved);
        memory.write(target, state.entry_size, moved);
      }
    }
  };
}

}  // namespace headlong

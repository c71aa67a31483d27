// The ops between the slots and a step: building its rows, and committing its tokens.
#include <algorithm>
#include <stdexcept>

#include "ops.h"

namespace headlong {
namespace {

int num_entries(const Entries& entries) {
  require(within(entries.size[0], entries.slot.size + 1), "more entries than there are slots");
  return entries.size[0];
}

int cell_of(const Slots& slots, int slot, int index) {
  require(within(index / kPanel, slots.page_table.width), "an index lies beyond the page table");
  return static_cast<int>(int64_t{slots.page_table[slot][index / kPanel]} * kPanel + index % kPanel);
}

// Marks a draft node and its ancestors in `words`, and returns how many they are.
int mark_path(const int32_t* parents, int node, int32_t* words) {
  int depth = 0;
  for (; node >= 0; node = parents[node], ++depth) {
    require(parents[node] < node, "a draft node comes before its parent");
    words[node / 32] |= 1u << node % 32;
  }
  return depth;
}

template <class Bits>
void move_cell(const Cache& cache, int source, int target) {
  for (int head = 0; head < cache.heads; ++head) {
    const Bits* from = cache.key_page<Bits>(source / kPanel, head) + source % kPanel;
    Bits* to = cache.key_page<Bits>(target / kPanel, head) + target % kPanel;
    for (int i = 0; i < cache.head_dim; ++i) to[i * kPanel] = from[i * kPanel];
    const int stride = cache.value_stride();
    std::copy_n(cache.value_page<Bits>(source / kPanel, head) + source % kPanel * stride, stride,
                cache.value_page<Bits>(target / kPanel, head) + target % kPanel * stride);
  }
}

}  // namespace

void fail(const char* problem) { throw std::invalid_argument(problem); }

void gather(const Gather& op, Pool&, int num_rows) {
  const auto& [slots, entries, positions, rows, draws] = op;
  for (int row = 0; row < num_rows; ++row) {
    rows.token[row] = rows.position[row] = rows.visible[row] = 0;
    rows.cell[row] = rows.entry[row] = rows.logit_row[row] = -1;
    std::fill_n(rows.ancestors[row], rows.ancestors.width, 0);
  }
  for (int entry = 0; entry < num_entries(entries); ++entry) {
    const int slot = entries.slot[entry], known = entries.num_known[entry], drafts = entries.num_drafts[entry];
    require(within(slot, slots.lengths.size), "no such slot");
    require(within(drafts, slots.draft_tokens.width + 1), "too many draft nodes");
    const int length = slots.lengths[slot], backlog = entries.backlog[entry];
    require(0 <= known && known <= backlog && backlog <= length && length <= slots.tokens.width,
            "an entry runs tokens that its slot does not hold");
    for (int offset = 0; offset < known + drafts; ++offset) {
      const int row = entries.first_row[entry] + offset, index = length - backlog + offset, node = offset - known;
      require(within(row, num_rows), "an entry runs past the step's rows");
      const int depth = mark_path(slots.draft_parents[slot], node, rows.ancestors[row]);
      rows.entry[row] = entry;
      rows.cell[row] = cell_of(slots, slot, index);
      rows.token[row] = depth ? slots.draft_tokens[slot][node] : slots.tokens[slot][index];
      rows.visible[row] = depth ? length : index + 1;
      const int place = depth ? length - 1 + depth : index;  // the index that it has, or would if accepted
      rows.position[row] = positions[row] >= 0 ? positions[row] : place + slots.position_shifts[slot];

      const bool samples = index >= length - 1;
      if (!samples && entries.first_scored[entry] < 0) continue;
      const int logit_row = samples ? entries.first_logit[entry] + 1 + node : entries.first_scored[entry] + offset;
      require(within(logit_row, draws.slot.size), "no such logit row");
      rows.logit_row[row] = logit_row;
      draws.slot[logit_row] = slot;
      draws.output_index[logit_row] = place + 1 - slots.prompt_lengths[slot];
      draws.given[logit_row] = samples ? -1 : slots.tokens[slot][index + 1];
      for (int level = depth, at = node; level > 0; at = slots.draft_parents[slot][at]) {
        draws.path[logit_row][--level] = slots.draft_tokens[slot][at];
      }
    }
  }
}

void scatter_rows(const ScatterRows& op, Pool&, int rows) {
  for (int row = 0; row < rows; ++row) {
    require(op.targets[row] < op.out.rows, "no such target row");
    if (op.targets[row] >= 0) std::copy_n(op.x[row], op.x.width, op.out[op.targets[row]]);
  }
}

void commit(const Commit& op, Pool&, int) {
  const auto& [slots, entries, samples, moves] = op;
  for (int entry = 0; entry < num_entries(entries); ++entry) {
    const int slot = entries.slot[entry], drafts = entries.num_drafts[entry], root = entries.first_logit[entry];
    std::fill_n(moves.source[entry], moves.source.width, -1);
    if (root < 0) continue;
    require(within(slot, slots.lengths.size), "no such slot");
    require(within(drafts, slots.draft_tokens.width + 1) && root < samples.token.size - drafts, "too many logit rows");
    std::fill_n(&samples.accepted[root], 1 + drafts, 0);
    const int length = slots.lengths[slot];
    for (int depth = 0, node = -1;; ++depth) {
      require(within(length + depth, slots.tokens.width), "a slot is full");
      const int token = slots.tokens[slot][length + depth] = samples.token[root + 1 + node];
      samples.accepted[root + 1 + node] = 1;
      ++slots.lengths[slot];
      int child = node + 1;
      while (child < drafts && (slots.draft_parents[slot][child] != node || slots.draft_tokens[slot][child] != token)) {
        ++child;
      }
      if (child == drafts) break;
      node = child;
      moves.source[entry][depth] = cell_of(slots, slot, length + node);
      moves.target[entry][depth] = cell_of(slots, slot, length + depth);
    }
  }
}

void move_cells(const MoveCells& op, Pool& pool, int) {
  const int cells = op.cache.pages / op.layers * kPanel, groups = op.num_groups[0];
  require(groups <= op.moves.source.rows, "too many groups of moves");
  const auto for_each_move = [&](const auto& body) {
    for (int group = 0; group < groups; ++group) {
      for (int move = 0; move < op.moves.source.width && op.moves.source[group][move] >= 0; ++move) {
        body(op.moves.source[group][move], op.moves.target[group][move]);
      }
    }
  };
  for_each_move([&](int source, int target) { require(source < cells && within(target, cells), "no such cell"); });
  pool.run(op.layers, [&](int layer, Scratch&) {
    const auto move_in = [&]<class Bits>(Bits) {
      Cache cache = op.cache;
      cache.keys = op.cache.key_page<Bits>(layer * (cells / kPanel), 0);
      cache.values = op.cache.value_page<Bits>(layer * (cells / kPanel), 0);
      for_each_move([&](int source, int target) {
        if (source != target) move_cell<Bits>(cache, source, target);
      });
    };
    op.cache.format == Format::kFloat32 ? move_in(uint32_t{}) : move_in(uint16_t{});
  });
}

}  // namespace headlong

// The ops between the slots and a step: building its rows, and committing its tokens.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "ops.h"

namespace headlong {
namespace {

int num_entries(const Entries& entries) {
  require(within(entries.size[0], entries.slot.size + 1), "more entries than there are slots");
  return entries.size[0];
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

struct Cell {
  int page, offset;
};

template <class Bits>
void move_cell(const Cache& cache, Cell source, Cell target) {
  for (int head = 0; head < cache.heads; ++head) {
    const Bits* from = cache.key_page<Bits>(source.page, head) + source.offset;
    Bits* to = cache.key_page<Bits>(target.page, head) + target.offset;
    for (int i = 0; i < cache.key_dim; ++i) to[i * kPanel] = from[i * kPanel];
    const int stride = cache.value_stride();
    std::copy_n(cache.value_page<Bits>(source.page, head) + source.offset * stride, stride,
                cache.value_page<Bits>(target.page, head) + target.offset * stride);
  }
}

// Calls body(an integer as wide as the cache's values, the layer's first page) for each layer.
template <class Body>
void for_each_layer(const Cache& cache, int layers, Pool& pool, const Body& body) {
  pool.run(layers, [&](int layer, Scratch&) {
    const int first = layer * (cache.pages / layers);
    if (cache.format == Format::kFloat32) return body(uint32_t{}, first);
    cache.format == Format::kFloat8 ? body(uint8_t{}, first) : body(uint16_t{}, first);
  });
}

}  // namespace

void fail(const char* problem) { throw std::invalid_argument(problem); }

void gather(const Gather& op, Pool&, int num_rows) {
  const auto& [slots, entries, positions, rows, draws] = op;
  for (int row = 0; row < num_rows; ++row) {
    rows.token[row] = rows.position[row] = rows.cell[row] = rows.place[row] = rows.visible[row] = 0;
    rows.slot[row] = rows.entry[row] = rows.logit_row[row] = -1;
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
      rows.slot[row] = slot, rows.entry[row] = entry, rows.cell[row] = index;
      rows.token[row] = depth ? slots.draft_tokens[slot][node] : slots.tokens[slot][index];
      rows.visible[row] = depth ? length : index + 1;
      const int place = rows.place[row] = depth ? length - 1 + depth : index;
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

void add(const Add& op, Pool&, int rows) {
  for (int row = 0; row < rows; ++row) {
    if (!op.y.data) std::memmove(op.out[row], op.x[row], sizeof(float) * op.x.width);
    for (int i = 0; op.y.data && i < op.x.width; ++i) op.out[row][i] = op.x[row][i] + op.y[row][i];
  }
}

void scatter_rows(const MoveRows& op, Pool&, int rows) {
  for (int row = 0; row < rows; ++row) {
    require(op.places[row] < op.out.rows, "no such target row");
    if (op.places[row] >= 0) std::copy_n(op.x[row], op.x.width, op.out[op.places[row]]);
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
      moves.source[entry][depth] = length + node;
      moves.target[entry][depth] = length + depth;
    }
  }
}

void move_cells(const MoveCells& op, Pool& pool, int) {
  std::vector<std::pair<Cell, Cell>> moves;
  for (int entry = 0; entry < num_entries(op.entries); ++entry) {
    const auto cell_at = [&](int index) {
      const int slot = op.entries.slot[entry];
      require(within(slot, op.page_table.rows) && within(index, int64_t{op.page_table.width} * kPanel), "no such cell");
      require(within(op.page_table[slot][index / kPanel], op.cache.pages / op.layers), "no such page");
      return Cell{op.page_table[slot][index / kPanel], index % kPanel};
    };
    const int32_t *source = op.moves.source[entry], *target = op.moves.target[entry];
    for (int move = 0; move < op.moves.source.width && source[move] >= 0; ++move) {
      if (source[move] != target[move]) moves.emplace_back(cell_at(source[move]), cell_at(target[move]));
    }
  }
  if (moves.empty()) return;
  for_each_layer(op.cache, op.layers, pool, [&]<class Bits>(Bits, int first) {
    for (const auto& [from, to] : moves) {
      move_cell<Bits>(op.cache, {first + from.page, from.offset}, {first + to.page, to.offset});
    }
  });
}

void copy_pages(const CopyPages& op, Pool& pool, int) {
  const Cache& cache = op.cache;
  const int count = op.size[0], pages = cache.pages / op.layers;
  require(within(count, op.source.size + 1), "too many copies");
  for (int i = 0; i < count; ++i) require(within(op.source[i], pages) && within(op.target[i], pages), "no such page");
  for_each_layer(cache, op.layers, pool, [&]<class Bits>(Bits, int first) {
    for (int i = 0; i < count; ++i) {
      const int from = first + op.source[i], to = first + op.target[i], cells = cache.heads * kPanel;
      std::copy_n(cache.key_page<Bits>(from, 0), cells * cache.key_dim, cache.key_page<Bits>(to, 0));
      std::copy_n(cache.value_page<Bits>(from, 0), cells * cache.value_stride(), cache.value_page<Bits>(to, 0));
    }
  });
}

}  // namespace headlong

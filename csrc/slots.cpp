// The ops between the slots and a step: building its rows, and committing its tokens.
#include <algorithm>
#include <cstring>

#include "ops.h"

namespace headlong {
namespace {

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
void move_cell(const KVCache& layers, int layer, Cell source, Cell target) {
  const Cache cache = layers.layer<Bits>(layer);
  for (int head = 0; head < cache.heads; ++head) {
    const Bits* from = cache.key_page<Bits>(source.page, head) + source.offset;
    Bits* to = cache.key_page<Bits>(target.page, head) + target.offset;
    for (int i = 0; i < cache.key_dim; ++i) to[i * kPanel] = from[i * kPanel];
    const int stride = cache.value_stride();
    std::copy_n(cache.value_page<Bits>(source.page, head) + source.offset * stride, stride,
                cache.value_page<Bits>(target.page, head) + target.offset * stride);
  }
}

}  // namespace

HEADLONG_OP(gather) {
  const Slots slots = args["slots"];
  const Entries entries = args["entries"];
  const List<int32_t> positions = args["positions"];
  const Rows rows = args["rows"];
  const Draws draws = args["draws"];
  const int nodes = slots.draft_tokens.width;
  require_shapes(slots.draft_parents.width == nodes && draws.path.width == nodes &&
                 rows.ancestors.width >= ceil_div(nodes, 32));
  args.by_row(rows.token, positions);
  return [=](Pool&, int num_rows) {
    for (int row = 0; row < num_rows; ++row) {
      rows.token[row] = rows.position[row] = rows.cell[row] = rows.place[row] = rows.visible[row] = 0;
      rows.slot[row] = rows.entry[row] = rows.logit_row[row] = -1;
      std::fill_n(rows.ancestors[row], rows.ancestors.width, 0);
    }
    for (int entry = 0; entry < entries.count(); ++entry) {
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
  };
}

HEADLONG_OP(add) {
  const Table<float> x = args["x"], y = args["y"].or_null();
  require_shapes(fits(y, x.width));
  args.by_row(x, y);
  const Table<float> out = args.output(x.width);
  return [=](Pool&, int rows) {
    for (int row = 0; row < rows; ++row) {
      if (!y.data) std::memmove(out[row], x[row], sizeof(float) * x.width);
      for (int i = 0; y.data && i < x.width; ++i) out[row][i] = x[row][i] + y[row][i];
    }
  };
}

HEADLONG_OP(scatter_rows) {
  const Table<float> x = args["x"], out = args["out"];
  const List<int32_t> targets = args["targets"];
  require_shapes(x.width == out.width);
  args.by_row(x, targets);
  return [=](Pool&, int rows) {
    for (int row = 0; row < rows; ++row) {
      require(targets[row] < out.rows, "no such target row");
      if (targets[row] >= 0) std::copy_n(x[row], x.width, out[targets[row]]);
    }
  };
}

HEADLONG_OP(limit_tokens) {
  const List<int32_t> tokens = args["tokens"], out = args["out"];
  const int limit = args["limit"], stand_in = args["stand_in"];
  args.by_row(tokens, out);
  return [=](Pool&, int rows) {
    for (int row = 0; row < rows; ++row) out[row] = tokens[row] < limit ? tokens[row] : stand_in;
  };
}

HEADLONG_OP(commit) {
  const Slots slots = args["slots"];
  const Entries entries = args["entries"];
  const Samples samples = args["samples"];
  const Moves moves = args["moves"];
  const int nodes = slots.draft_tokens.width;
  require_shapes(slots.draft_parents.width == nodes && moves.source.width == nodes && moves.target.width == nodes &&
                 moves.source.rows >= entries.slot.size);
  return [=](Pool&, int) {
    for (int entry = 0; entry < entries.count(); ++entry) {
      const int slot = entries.slot[entry], drafts = entries.num_drafts[entry], root = entries.first_logit[entry];
      std::fill_n(moves.source[entry], moves.source.width, -1);
      if (root < 0) continue;
      require(within(slot, slots.lengths.size), "no such slot");
      require(within(drafts, slots.draft_tokens.width + 1) && root < samples.token.size - drafts,
              "too many logit rows");
      std::fill_n(&samples.accepted[root], 1 + drafts, 0);
      const int length = slots.lengths[slot];
      for (int depth = 0, node = -1;; ++depth) {
        require(within(length + depth, slots.tokens.width), "a slot is full");
        const int token = slots.tokens[slot][length + depth] = samples.token[root + 1 + node];
        samples.accepted[root + 1 + node] = 1;
        ++slots.lengths[slot];
        int child = node + 1;
        while (child < drafts &&
               (slots.draft_parents[slot][child] != node || slots.draft_tokens[slot][child] != token)) {
          ++child;
        }
        if (child == drafts) break;
        node = child;
        moves.source[entry][depth] = length + node;
        moves.target[entry][depth] = length + depth;
      }
    }
  };
}

HEADLONG_OP(move_cells) {
  const KVCache cache = args["cache"];
  const Table<int32_t> page_table = args["page_table"];
  const Entries entries = args["entries"];
  const Moves moves = args["moves"];
  require_shapes(moves.source.width == moves.target.width && moves.source.rows >= entries.slot.size);
  return [=](Pool& pool, int) {
    std::vector<std::pair<Cell, Cell>> copies;
    for (int entry = 0; entry < entries.count(); ++entry) {
      const auto cell_at = [&](int index) {
        const int slot = entries.slot[entry];
        require(within(slot, page_table.rows) && within(index, int64_t{page_table.width} * kPanel), "no such cell");
        require(within(page_table[slot][index / kPanel], cache.pages), "no such page");
        return Cell{page_table[slot][index / kPanel], index % kPanel};
      };
      const int32_t *source = moves.source[entry], *target = moves.target[entry];
      for (int move = 0; move < moves.source.width && source[move] >= 0; ++move) {
        if (source[move] != target[move]) copies.emplace_back(cell_at(source[move]), cell_at(target[move]));
      }
    }
    if (copies.empty()) return;
    const auto move = cache.format == Format::kFloat32  ? move_cell<uint32_t>
                      : cache.format == Format::kFloat8 ? move_cell<uint8_t>
                                                        : move_cell<uint16_t>;
    pool.run(cache.layers, [&](int layer, Scratch&) {
      for (const auto& [from, to] : copies) move(cache, layer, from, to);
    });
  };
}

HEADLONG_OP(copy_pages) {
  const Table<uint8_t> pages = args["pool"];
  const Argument copies = args["copies"];
  const List<int32_t> size = copies["size"], source = copies["source"], target = copies["target"];
  require_shapes(source.size == target.size);
  return [=](Pool& pool, int) {
    const int count = size[0];
    require(within(count, source.size + 1), "too many copies");
    for (int i = 0; i < count; ++i)
      require(within(source[i], pages.rows) && within(target[i], pages.rows), "no such page");
    constexpr int kTaskBytes = 1 << 16;
    const int parts = ceil_div(pages.width, kTaskBytes);
    pool.run(count * parts, [&](int task, Scratch&) {
      const int i = task / parts, start = task % parts * kTaskBytes;
      std::copy_n(pages[source[i]] + start, std::min(kTaskBytes, pages.width - start), pages[target[i]] + start);
    });
  };
}

}  // namespace headlong

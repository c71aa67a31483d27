// A learned drafter's ops: following a step, expanding draft trees and selecting their nodes.
#include <algorithm>

#include "ops.h"

namespace headlong {
namespace {

struct ExpansionState {
  List<int32_t> size, members;
  Table<int32_t> token;
  Table<float> logprob, score;
  Table<int32_t> origin;
  List<int32_t> source, owner, vocabulary;
  Table<int32_t> page_table, spare_pages;
  int num_positions;

  void read(const Argument& tuple) {
    *this = {tuple["size"],       tuple["members"],    tuple["token"],       tuple["logprob"],
             tuple["score"],      tuple["origin"],     tuple["source"],      tuple["owner"],
             tuple["vocabulary"], tuple["page_table"], tuple["spare_pages"], tuple["num_positions"]};
    const int rows = source.size, levels = score.rows;
    require_shapes(token.rows == int64_t{levels} * rows && logprob.rows == token.rows && origin.rows == levels &&
                   std::min(token.width, logprob.width) >= kBranches && score.width == rows && origin.width == rows &&
                   owner.size == rows && page_table.rows == members.size && spare_pages.rows == members.size &&
                   num_positions > 0);
  }
};

struct Child {
  float score;
  int level, origin, token;
  float logprob;
};

// The children of a member's rows in these levels, likeliest first.
std::vector<Child> children_of(const ExpansionState& tree_state, int member, int first_level, int end, int width) {
  std::vector<Child> children;
  for (int level = first_level; level < end; ++level) {
    for (int parent = 0, parents = level ? width : 1; parent < parents; ++parent) {
      const int row = member * parents + parent, own = level * tree_state.source.size + row;
      const float above = level ? tree_state.score[level][row] : 0;
      require(above == above, "a path's score is not a number");
      for (int rank = 0; rank < kBranches; ++rank) {
        const float raw = tree_state.logprob[own][rank];
        const float logprob = raw > kLeastLogprob ? std::min(raw, kMostLogprob) : kLeastLogprob;
        const int token =
            tree_state.vocabulary[std::clamp(tree_state.token[own][rank], 0, tree_state.vocabulary.size - 1)];
        children.push_back({above + logprob, level, parent * kBranches + rank, token, logprob});
      }
    }
  }
  std::ranges::stable_sort(children, std::greater{}, &Child::score);
  return children;
}

int count_members(const ExpansionState& tree_state, const Slots& slots, int width) {
  const int count = tree_state.size[0];
  require(within(count, tree_state.members.size + 1) && count * width <= tree_state.source.size,
          "too many draft trees");
  for (int member = 0; member < count; ++member)
    require(within(tree_state.members[member], slots.lengths.size), "no such slot");
  return count;
}

}  // namespace

HEADLONG_OP(follow) {
  const Slots slots = args["slots"];
  const Rows rows = args["rows"];
  const List<int32_t> accepted = args["accepted"], tokens = args["tokens"], ends = args["ends"];
  const int vocab = args["vocab_size"];
  args.by_row(rows.slot, tokens, ends);
  return [=](Pool&, int num_rows) {
    for (int row = 0; row < num_rows; ++row) {
      const int slot = std::max(rows.slot[row], 0), place = rows.place[row],
                logit_row = std::max(rows.logit_row[row], 0);
      require(slot < slots.lengths.size && within(place, INT32_MAX) && logit_row < accepted.size, "no such row");
      const int following = slots.tokens[slot][std::min(place + 1, slots.tokens.width - 1)];
      const bool on_path = rows.cell[row] < rows.visible[row] || accepted[logit_row] == 1;
      tokens[row] = following < vocab ? following : 0;
      ends[row] = on_path && place + 2L == slots.lengths[slot] ? rows.slot[row] : -1;
    }
  };
}

HEADLONG_OP(branch) {
  const ExpansionState tree_state = args["tree_state"];
  const Slots slots = args["slots"];
  const Table<int32_t> page_table = args["page_table"];
  const Rows rows = args["rows"];
  const int level = args["level"], width = args["width"];
  require_shapes(level > 0 && level < tree_state.score.rows && width > 0 && width <= kBranches &&
                 page_table.rows == slots.lengths.size &&
                 rows.ancestors.width >= ceil_div(kPanel + level * width, 32) &&
                 tree_state.page_table.width - tree_state.spare_pages.width >= page_table.width);
  args.by_row(rows.slot);
  return [=](Pool&, int num_rows) {
    const int count = count_members(tree_state, slots, width);
    require(count * width <= num_rows, "too many draft trees");
    for (int row = count * width; row < num_rows; ++row) rows.slot[row] = rows.entry[row] = -1;
    for (int member = 0; member < count; ++member) {
      const int slot = tree_state.members[member];
      require(within(slots.lengths[slot], int64_t{page_table.width} * kPanel + 2), "a slot is longer than its pages");
      const int cached = std::max(slots.lengths[slot] - 1, 1), pages = ceil_div(cached, kPanel);
      std::copy_n(tree_state.spare_pages[member], tree_state.spare_pages.width,
                  std::copy_n(page_table[slot], pages, tree_state.page_table[member]));
      const std::vector<Child> children = children_of(tree_state, member, level - 1, level, width);
      for (int place = 0; place < width; ++place) {
        const Child& child = children[place];
        const int row = member * width + place;
        tree_state.score[level][row] = child.score, tree_state.origin[level][row] = child.origin,
        tree_state.owner[row] = slot;
        tree_state.source[row] = (level > 1 ? member * width : member) + child.origin / kBranches;
        rows.token[row] = child.token, rows.slot[row] = rows.entry[row] = member, rows.visible[row] = cached;
        rows.cell[row] = pages * kPanel + (level - 1) * width + place, rows.place[row] = cached - 1 + level;
        rows.position[row] =
            std::min<int64_t>(int64_t{rows.place[row]} + slots.position_shifts[slot], tree_state.num_positions - 1);
        std::fill_n(rows.ancestors[row], rows.ancestors.width, 0);
        for (int above = level, own = place; above > 0;
             own = tree_state.origin[above--][member * width + own] / kBranches) {
          require(within(own, width), "no such parent");
          const int bit = pages * kPanel - cached + (above - 1) * width + own;
          rows.ancestors[row][bit / 32] |= 1u << bit % 32;
        }
      }
    }
  };
}

HEADLONG_OP(anchor) {
  const ExpansionState tree_state = args["tree_state"];
  const Slots slots = args["slots"];
  const Rows rows = args["rows"];
  const int width = args["width"], vocab = args["vocab_size"];
  require_shapes(width > 0 && width <= kBranches);
  args.by_row(rows.slot);
  return [=](Pool&, int num_rows) {
    const int live = count_members(tree_state, slots, width) * width;
    require(live <= num_rows, "too many draft trees");
    for (int row = live; row < num_rows; ++row) rows.slot[row] = rows.entry[row] = -1;
    for (int row = 0; row < live; ++row) {
      const int slot = tree_state.members[row / width], cached = std::max(slots.lengths[slot], 2) - 1;
      require(cached < slots.tokens.width, "a slot is longer than its tokens");
      rows.slot[row] = slot, rows.entry[row] = row / width, rows.visible[row] = cached;
      rows.cell[row] = rows.place[row] = cached - 1;
      rows.token[row] = slots.tokens[slot][cached] < vocab ? slots.tokens[slot][cached] : 0;
      rows.position[row] =
          std::min<int64_t>(int64_t{cached} + slots.position_shifts[slot], tree_state.num_positions - 1);
    }
  };
}

HEADLONG_OP(select_nodes) {
  const ExpansionState tree_state = args["tree_state"];
  const Slots slots = args["slots"];
  const Table<float> logprobs = args["logprobs"];
  const int depth = args["depth"], width = args["width"];
  require_shapes(depth > 0 && depth <= tree_state.score.rows && width > 0 && width <= kBranches &&
                 logprobs.rows >= tree_state.members.size &&
                 logprobs.width <= std::min(slots.draft_tokens.width, slots.draft_parents.width));
  return [=](Pool&, int) {
    for (int member = 0, count = count_members(tree_state, slots, width); member < count; ++member) {
      const std::vector<Child> nodes = children_of(tree_state, member, 0, depth, width);
      const int slot = tree_state.members[member];
      for (int number = 0; number < std::min<int>(nodes.size(), logprobs.width); ++number) {
        const Child& node = nodes[number];
        const int origin = tree_state.origin[node.level][member * width + node.origin / kBranches];
        int parent = number - 1;
        while (parent >= 0 && (nodes[parent].level != node.level - 1 || nodes[parent].origin != origin)) --parent;
        slots.draft_tokens[slot][number] = node.token, slots.draft_parents[slot][number] = parent;
        logprobs[member][number] = node.logprob;
      }
    }
  };
}

HEADLONG_OP(gather_rows) {
  const Table<float> x = args["x"], out = args["out"];
  const List<int32_t> sources = args["sources"];
  require_shapes(x.width == out.width);
  args.by_row(sources, out);
  return [=](Pool&, int rows) {
    for (int row = 0; row < rows; ++row) {
      require(within(sources[row], x.rows), "no such source row");
      std::copy_n(x[sources[row]], x.width, out[row]);
    }
  };
}

}  // namespace headlong

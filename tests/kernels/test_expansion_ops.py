import pytest
import torch

from headlong.kernels.reference import ReferenceKernels
from headlong.runner.draft_expansion import DraftExpander
from headlong.types.limits import Limits
from headlong.types.steps import DraftExpansion
from tests.kernels.steps import DECODING, MIXED, TREES, activations, assert_close, copy_to, ints, random_step


@pytest.mark.parametrize("entries", [MIXED, TREES], ids=["mixed", "trees"])
def test_follow(decoding_kernels, entries):
    state, batch = random_step(entries, decoding_kernels.page_size)
    state.slots.lengths.add_(1)
    count = len(batch.rows.slot)
    expected = state.slots, batch.rows, torch.randint(2, (160,)).int(), 100, ints([7] * count), ints([7] * count)
    actual = copy_to(expected, decoding_kernels.device)
    decoding_kernels.follow(*actual)
    ReferenceKernels().follow(*expected)
    assert_close(actual[4:], expected[4:])
    assert (expected[5] >= 0).any()


def started(page_size, width):
    """Three sequences, whose rankings at every level are random, with ties and a row of NaN."""
    state, _ = random_step(DECODING, page_size)
    limits = Limits(
        max_model_len=448, max_num_seqs=6, max_num_batched_tokens=9, max_logit_rows=9, num_pages=99, page_size=page_size
    )
    expander = DraftExpander(ReferenceKernels(page_size), state, None, limits, torch.randperm(50), 302)
    expander.start(DraftExpansion(state.entries.slot[1:4].tolist(), 5, width))
    tree_state = expander.tree_state
    tree_state.token.random_(-1, 52)
    tree_state.logprob.random_(-6, 1).div_(2)
    tree_state.logprob[[1, expander.capacity]] = torch.nan
    return tree_state, state.slots, state.page_tables[0], expander.nodes.first(3 * width + 5)


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (1, 8), (3, 1), (4, 3), (5, 8)])
def test_trees_grow_as_the_references_do(decoding_kernels, depth, width):
    expected = *started(decoding_kernels.page_size, width), torch.zeros(6, 70)
    actual, reference = copy_to(expected, decoding_kernels.device), ReferenceKernels(decoding_kernels.page_size)
    for level in range(1, depth + 1):
        for ops, (tree_state, slots, page_table, rows, logprobs) in (decoding_kernels, actual), (reference, expected):
            if level < depth:
                ops.branch(tree_state, slots, page_table, rows, level, width)
            else:
                ops.select_nodes(tree_state, slots, logprobs, depth, width)
        torch.testing.assert_close(copy_to(actual, "cpu"), expected, rtol=0, atol=0, equal_nan=True)
    count = min(70, DraftExpansion([], depth, width).num_nodes)
    assert (slots.draft_parents[tree_state.members[:3], :count] < torch.arange(count)).all()


@pytest.mark.parametrize("width", [1, 3])
def test_anchor(decoding_kernels, width):
    tree_state, slots, _, rows = started(decoding_kernels.page_size, width)
    slots.position_shifts.fill_(5)  # so that one position runs past the table
    actual = copy_to((tree_state, slots, rows), decoding_kernels.device)
    decoding_kernels.anchor(*actual, width, 2)
    ReferenceKernels().anchor(tree_state, slots, rows, width, 2)
    assert_close(actual[2], rows)
    assert rows.visible[: 3 * width : width].tolist() == [63, 64, 299] and rows.position.max() == 301


def test_limit_tokens(decoding_kernels):
    tokens, out = copy_to((ints([0, 6, 7, 900]), ints([-1] * 4)), decoding_kernels.device)
    decoding_kernels.limit_tokens(tokens, 7, 3, out)
    assert out.tolist() == [0, 6, 3, 3]


@pytest.mark.parametrize(("field", "value"), [("size", 7), ("size", 6), ("members", 6), ("members", -1)])
def test_draft_expansion_refuses_what_is_out_of_range(cpu_kernels, field, value):
    tree_state, *rest = started(16, 4)
    for level, width in (0, 4), (5, 4), (1, 9):
        with pytest.raises(ValueError, match="shapes do not agree"):
            cpu_kernels.branch(tree_state, *rest, level, width)
    getattr(tree_state, field)[0] = value
    with pytest.raises(ValueError, match=r"too many draft trees|no such slot"):
        cpu_kernels.branch(tree_state, *rest, 1, 4)


def test_gather_rows(kernels):
    (x, expected), out, sources = activations(kernels, 5, 21), kernels.allocate(6, 21), ints([4, 0, 0, 2])
    kernels.gather_rows(x, sources.to(kernels.device), out)
    assert torch.equal(out[:4].cpu(), expected[sources]) and not out[4:].any()

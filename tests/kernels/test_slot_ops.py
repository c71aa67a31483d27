import pytest
import torch

from headlong.kernels.data import Moves, Samples
from headlong.kernels.reference import ReferenceKernels
from tests.kernels.steps import DECODING, MIXED, TREES, assert_close, copy_to, random_caches, random_step

STEPS = pytest.mark.parametrize("entries", [[], DECODING, MIXED, TREES], ids=["empty", "decoding", "mixed", "trees"])


@STEPS
def test_gather(decoding_kernels, entries):
    state, batch = random_step(entries, decoding_kernels.page_size, padding=40)
    slots, planned, rows, draws = (
        copy_to(group, decoding_kernels.device) for group in (state.slots, state.entries, batch.rows, state.draws)
    )
    for tensor in rows:
        tensor.fill_(77)
    for tensor in draws:
        tensor.zero_()
    decoding_kernels.gather(slots, planned, rows, draws)
    assert_close(rows, batch.rows)
    assert_close(draws, state.draws)


@STEPS
@pytest.mark.parametrize("vocab", [1, 2, 3])
def test_commit(decoding_kernels, entries, vocab):
    state, _ = random_step(entries, decoding_kernels.page_size, vocab)
    tokens = torch.randint(vocab, (160,), dtype=torch.int32)
    theirs = state.slots, state.entries, Samples(tokens, *torch.zeros(2, 160), tokens + 5), state.moves
    ours = [copy_to(group, decoding_kernels.device) for group in theirs]
    decoding_kernels.commit(*ours)
    ReferenceKernels(decoding_kernels.page_size).commit(*theirs)
    for our, their in zip(ours, theirs, strict=True):
        assert_close(our, their)
    if entries is TREES and vocab == 1:
        assert (state.moves.source[0] >= 0).sum() > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_move_cells(decoding_kernels, dtype):
    _, batch = random_step(DECODING, decoding_kernels.page_size)
    ours, theirs = random_caches(decoding_kernels, batch, 3, 20, dtype, layers=2)
    for our, their in zip(ours, theirs, strict=True):
        our.copy_(their.normal_())
    source, target = [[5, 70, 71], [200, -1, 9], [1, 2, 3]], [[4, 5, 70], [130, 8, 8], [0, 0, 0]]
    moves, groups = Moves(torch.tensor(source).int(), torch.tensor(target).int()), torch.tensor([2]).int()
    decoding_kernels.move_cells(ours, copy_to(moves, decoding_kernels.device), groups.to(decoding_kernels.device))
    ReferenceKernels(decoding_kernels.page_size).move_cells(theirs, moves, groups)
    assert_close(ours, theirs)

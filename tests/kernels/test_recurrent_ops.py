"""The recurrent ops over several steps: against their references, and against themselves."""

import math
import random

import pytest
import torch

from headlong.kernels.data import CacheShape, Folds, LayerState, Recurrence, StateSpec, whole_panels
from headlong.kernels.reference import ReferenceKernels
from tests.kernels.steps import activations, assert_close, copy_to, ints, random_norm, random_step

PAGE_WIDTH, TAPS, OFFSET = 208, 4, 48
KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 10, 20
KINDS = ["convolution", "delta", "delta by channel", "mamba"]


class Layer:
    """One sequence in one recurrent layer. A token's inputs are a row of `table`."""

    def __init__(self, kernels, kind, lag=0):
        self.kernels, self.kind, rng = kernels, kind, torch.Generator().manual_seed(0)
        decays = HEADS * (KEY_DIM if kind == "delta by channel" else 1)
        self.widths = [KEY_HEADS * KEY_DIM, KEY_HEADS * KEY_DIM, HEADS * VALUE_DIM, decays, HEADS]
        self.table = (torch.randn(64, sum(self.widths), generator=rng) / 2).to(kernels.dtype)
        self.weight, self.bias = torch.randn(TAPS, 70, generator=rng), torch.randn(70, generator=rng)
        rates, bias, skip = (torch.rand(size, generator=rng) / 3 for size in (HEADS, decays, HEADS))
        self.recurrence = Recurrence(rates, bias, *((skip, (0.5, 1.0)) if kind == "mamba" else ()))
        spec = StateSpec.of_linear_attention(CacheShape(HEADS, KEY_DIM, VALUE_DIM), KEY_HEADS, decays)
        self.size = (TAPS - 1) * 70 if kind == "convolution" else spec.size
        pages, entry_size = torch.randperm(90, generator=rng).int().expand(6, -1), whole_panels(spec.entry_size) + 16
        folds = Folds(*torch.zeros(6, 6, dtype=torch.int32))._replace(limit=ints([999] * 6), lag=ints([lag] * 6))
        pool, log = torch.full((90, PAGE_WIDTH), math.nan), whole_panels(OFFSET + self.size)
        state = LayerState(pool, pages[:, :60], pages[:, 60:], OFFSET, log, entry_size, folds, ints([0] * 160))
        self.state = copy_to(state, kernels.device)

    def step(self, tokens, backlog, count, nodes=()):
        """Runs `count` tokens, from `backlog` before the end, and then draft nodes as (token, parent)."""
        device_state, batch = random_step([(len(tokens), backlog, count, len(nodes))], self.kernels.page_size)
        self.slot, self.device_state = int(batch.entries.slot[0]), device_state
        device_state.slots.draft_parents[self.slot, : len(nodes)] = ints([parent for _, parent in nodes])
        slots, entries, rows = device_state.slots, batch.entries, batch.rows
        ReferenceKernels().gather(slots, entries, ints([-1] * 160), rows, device_state.draws)
        ids = [*tokens[-backlog:][:count], *(token for token, _ in nodes)]
        x, batch = copy_to((self.table[ids + [0] * 3], batch), self.kernels.device)
        self.kernels.plan_folds(
            copy_to(slots, self.kernels.device), batch.entries, batch.rows, self.state.folds, self.state.previous
        )
        if self.kind == "convolution":
            weights = copy_to((self.weight, self.bias), self.kernels.device)
            return self.kernels.convolve(x[:, :70], *weights, self.state, batch, silu=True)[: len(ids)].cpu()
        queries, keys, values, steps, strengths = x.split(self.widths, dim=1)
        by_head = *(y.unflatten(1, (KEY_HEADS, -1)) for y in (queries, keys)), values.unflatten(1, (HEADS, -1))
        others = None if self.kind == "mamba" else strengths, copy_to(self.recurrence, self.kernels.device)
        return self.kernels.recur(*by_head, steps, *others, self.state, batch)[: len(ids)].cpu()

    def accept(self, length, path):
        moves = self.device_state.moves
        moves.source[0] = -1
        moves.source[0, : len(path)], moves.target[0, : len(path)] = (
            length + ints(path),
            length + ints(range(len(path))),
        )
        self.kernels.move_log(self.state, *copy_to((self.device_state.entries, moves), self.kernels.device))

    def arm(self, index):
        self.state.folds.armed[:] = index

    def restore(self, index):
        pool, count = self.state.pool, -(-(OFFSET + self.size) // PAGE_WIDTH)
        pool[self.state.page_table[0, :count]] = pool[self.state.checkpoint_table[0, :count]]
        self.state.folds.stop[:] = index


TOKENS = random.Random(0).choices(range(64), k=24)


def whole(kernels, kind):
    return Layer(kernels, kind).step(TOKENS, 24, 24)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_gives_the_references_outputs(kernels, reference, kind):
    assert_close(whole(kernels, kind), whole(reference, kind), kernels.dtype)


def run_in_pieces(layer):
    """Chunks, decoding, a token that runs again, a draft tree and a checkpoint. Returns each token's outputs."""
    outputs = [(0, layer.step(TOKENS[:9], 9, 2)), (2, layer.step(TOKENS[:9], 7, 7))]
    outputs += [(9, layer.step(TOKENS[:10], 1, 1)), (9, layer.step(TOKENS[:10], 1, 1))]
    nodes = [(1, -1), (TOKENS[11], -1), (2, 0), (3, 1), (TOKENS[12], 1), (4, 2), (TOKENS[13], 4), (TOKENS[14], 6)]
    outputs.append((10, layer.step(TOKENS[:11], 1, 1, nodes)[[0, 2, 5, 7, 8]]))
    layer.accept(11, [1, 4, 6])
    layer.arm(12)  # among the logged tokens
    outputs.append((14, layer.step(TOKENS[:15], 1, 1)))
    layer.restore(12)
    layer.arm(17)  # among the rows
    outputs.append((12, layer.step(TOKENS[:20], 8, 8)))
    layer.restore(17)
    layer.state.folds.limit[:] = 18  # the tokens from there on are taken back
    outputs += [(17, layer.step(TOKENS[:19], 2, 2)), (19, layer.step(TOKENS[:20], 1, 1))]
    layer.step([*TOKENS[:20], 5], 1, 1)
    layer.state.folds.limit[:] = 23
    return [*outputs, (20, layer.step(TOKENS, 4, 4))]


@pytest.mark.parametrize(("kind", "lag"), [*((kind, 3) for kind in KINDS), ("convolution", 0), ("delta", 0)])
def test_no_bit_depends_on_the_steps(kernels, kind, lag):
    expected = whole(kernels, kind)
    for index, rows in run_in_pieces(Layer(kernels, kind, lag)):
        assert torch.equal(rows, expected[index : index + len(rows)]), index


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_does_not_depend_on_them_either(kind):
    expected = whole(ReferenceKernels(), kind)
    for index, rows in run_in_pieces(Layer(ReferenceKernels(), kind, lag=3)):
        assert_close(rows, expected[index : index + len(rows)])


def test_a_state_is_written_only_when_its_lag_is_exceeded(kernels):
    layer, stops = Layer(kernels, "convolution", lag=2), []
    for length in range(1, 9):
        layer.step(TOKENS[:length], 1, 1)
        stops.append(int(layer.state.folds.stop[layer.slot]))
    assert stops == [0, 0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize("activation", ["identity", "sigmoid", "silu", "softplus"])
@pytest.mark.parametrize("count", [1, 3, 57])
def test_gate(kernels, reference, activation, count):
    ours, theirs = zip(activations(kernels, 5, 57), activations(kernels, 5, count), strict=True)
    assert_close(kernels.gate(*ours, activation), reference.gate(*theirs, activation), kernels.dtype)


@pytest.mark.parametrize(("weights", "gated"), [(19, True), (57, False)])
def test_normalize_heads(kernels, reference, weights, gated):
    norm, (xs, gates) = random_norm(weights, 0.1, 5), (activations(kernels, 5, 57) for _ in range(2))
    ours, theirs = (
        own.normalize_heads(x.unflatten(1, (3, 19)), copy_to(norm, own.device), gate if gated else None, "silu")
        for own, x, gate in zip((kernels, reference), xs, gates, strict=True)
    )
    assert_close(ours, theirs, kernels.dtype)

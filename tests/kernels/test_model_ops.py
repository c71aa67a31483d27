from typing import get_args

import pytest
import torch

from headlong.kernels.data import Activation
from tests.kernels.steps import (
    activations,
    assert_close,
    copy_to,
    ints,
    random_norm,
)


def test_embed(kernels, reference):
    table, tokens = torch.randn(53, 40), torch.tensor([0, 52, 16, 16, 7], dtype=torch.int32)
    actual = kernels.embed(copy_to(tokens, kernels.device), kernels.pack(table))
    assert torch.equal(actual.cpu(), reference.embed(tokens, reference.pack(table)))


def test_embed_takes_the_tokens_beyond_the_table_from_others(kernels, reference):
    table, others = torch.randn(53, 40).to(kernels.dtype), torch.randn(4, 40).to(kernels.dtype)
    for ops in (kernels, reference):
        actual = ops.embed(ints([53, 52, 2**31 - 1, 0]).to(ops.device), ops.pack(table), others.to(ops.device), 4.0)
        assert torch.equal(actual.cpu(), torch.stack([others[0], 4 * table[52], others[2], 4 * table[0]]))


@pytest.mark.parametrize("own", [range(32), range(32, 48), range(48, 53)])
def test_embed_from_a_part_of_the_table_gives_zeros_for_the_rest(kernels, reference, own):
    table, others = torch.randn(53, 40).to(kernels.dtype), torch.randn(7, 40).to(kernels.dtype)
    tokens, expected = [0, 31, 32, 47, 48, 52, 53], torch.zeros(7, 40, dtype=kernels.dtype)
    for row, token in enumerate(tokens[:-1]):
        expected[row] = 4 * table[token] * (token in own)
    expected[-1] = others[-1] * (own.start == 0)
    for ops in (kernels, reference):
        part = ops.pack(table[own.start : own.stop])
        actual = ops.embed(ints(tokens).to(ops.device), part, others.to(ops.device), 4.0, (own.start, 53))
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize(("rows", "out", "width"), [(1, 5, 3), (2, 64, 64), (7, 150, 70), (101, 83, 33)])
def test_linear(kernels, reference, rows, out, width):
    weight, bias = torch.randn(out, width) / width**0.5, torch.randn(out).to(kernels.dtype)
    ours, theirs = activations(kernels, rows, width)
    actual = kernels.linear(ours, kernels.pack(weight), copy_to(bias, kernels.device))
    assert_close(actual, reference.linear(theirs, reference.pack(weight), bias), kernels.dtype)


@pytest.mark.parametrize("biased", [False, True])
def test_linear_fills_float32_rows_without_rounding(kernels, reference, biased):
    weight, bias = torch.randn(83, 70) / 8, torch.randn(83).to(kernels.dtype) if biased else None
    (ours, theirs), actual = activations(kernels, 7, 70), kernels.allocate(9, 83, torch.float32)
    expected = reference.allocate(9, 83, torch.float32)
    kernels.linear(ours, kernels.pack(weight), copy_to(bias, kernels.device), out=actual[:7])
    reference.linear(theirs, reference.pack(weight), bias, out=expected[:7])
    assert_close(actual, expected)


@pytest.mark.parametrize(("heads", "out", "width"), [(1, 5, 3), (4, 32, 48), (3, 70, 21)])
def test_linear_heads(kernels, reference, heads, out, width):
    stack = torch.randn(heads, out, width) / width**0.5
    ours, theirs = (x.unflatten(1, (heads, -1))[..., :width] for x in activations(kernels, 7, heads * (width + 4)))
    assert_close(
        kernels.linear_heads(ours, kernels.pack(stack)),
        reference.linear_heads(theirs, reference.pack(stack)),
        kernels.dtype,
    )


@pytest.mark.parametrize("width", [5, 64, 1100])
@pytest.mark.parametrize(("updated", "centered"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("adapted", [False, True])
def test_normalize(kernels, reference, width, updated, centered, adapted):
    stream, their_stream = (x.add_(1) for x in activations(kernels, 3, width))
    update, their_update = activations(kernels, 3, width) if updated else (None, None)
    norm = random_norm(width, 0.01, 3, centered=centered, adapted=adapted)
    actual = kernels.normalize(stream, update, copy_to(norm, kernels.device))
    assert_close(actual, reference.normalize(their_stream, their_update, norm), kernels.dtype)
    assert torch.equal(stream.cpu(), their_stream)


def test_normalize_in_place(kernels, reference):
    (ours, theirs), norm = activations(kernels, 3, 70), random_norm(70, 0.01, 3)
    kernels.normalize(ours, None, copy_to(norm, kernels.device), ours)
    assert_close(ours, reference.normalize(theirs, None, norm), kernels.dtype)


@pytest.mark.parametrize(("width", "has_other"), [(5, False), (1100, True)])
def test_add_normalized(kernels, reference, width, has_other):
    streams, updates, others = (activations(kernels, 3, width) for _ in range(3))
    rest = random_norm(width, 0.01, 3), torch.tensor([0.3])
    for ops, stream, update, other in zip((kernels, reference), streams, updates, others, strict=True):
        ops.add_normalized(stream, update, other if has_other else None, *copy_to(rest, ops.device))
    assert_close(*streams, kernels.dtype)


@pytest.mark.parametrize(("width", "gated"), [(6, True), (64, False), (2200, True)])
@pytest.mark.parametrize("activation", get_args(Activation))
def test_activate(kernels, reference, width, gated, activation):
    ours, theirs = (x.mul_(2) for x in activations(kernels, 3, width))
    ours[0, :2] = theirs[0, :2] = torch.tensor([-200.0, 200.0])
    assert_close(
        kernels.activate(ours, activation, gated=gated),
        reference.activate(theirs, activation, gated=gated),
        kernels.dtype,
    )


def test_soft_cap(decoding_kernels):
    logits = torch.randn(3, 1100) * torch.tensor([[0.1], [10], [1e4]])
    ours = copy_to(logits, decoding_kernels.device)
    decoding_kernels.soft_cap(ours, 30.0)
    assert_close(ours, (logits / 30).tanh() * 30)


def test_scatter_rows(kernels, reference):
    ours, theirs = activations(kernels, 4, 37)
    targets, expected = torch.tensor([-1, 2, -1, 0], dtype=torch.int32), torch.ones(3, 37, dtype=kernels.dtype)
    actual = copy_to(expected, kernels.device)
    kernels.scatter_rows(ours, copy_to(targets, kernels.device), actual)
    reference.scatter_rows(theirs, targets, expected)
    assert torch.equal(actual.cpu(), expected)

import pytest
import torch

from tests.kernels.steps import (
    DECODING,
    MIXED,
    TREES,
    activations,
    assert_close,
    copy_to,
    ints,
    random_caches,
    random_step,
)


def test_embed(kernels, reference):
    table, tokens = torch.randn(53, 40), torch.tensor([0, 52, 16, 16, 7], dtype=torch.int32)
    actual = kernels.embed(copy_to(tokens, kernels.device), kernels.pack(table))
    assert torch.equal(actual.cpu(), reference.embed(tokens, reference.pack(table)))


def test_embed_takes_the_tokens_beyond_the_table_from_others(kernels, reference):
    table, others = torch.randn(53, 40).to(kernels.dtype), torch.randn(4, 40).to(kernels.dtype)
    for ops in (kernels, reference):
        actual = ops.embed(ints([53, 52, 2**31 - 1, 0]).to(ops.device), ops.pack(table), others.to(ops.device))
        assert torch.equal(actual.cpu(), torch.stack([others[0], table[52], others[2], table[0]]))


@pytest.mark.parametrize(("rows", "out", "width"), [(1, 5, 3), (2, 64, 64), (7, 150, 70), (101, 83, 33)])
def test_linear(kernels, reference, rows, out, width):
    weight, bias = torch.randn(out, width) / width**0.5, torch.randn(out).to(kernels.dtype)
    ours, theirs = activations(kernels, rows, width)
    actual = kernels.linear(ours, kernels.pack(weight), copy_to(bias, kernels.device))
    assert_close(actual, reference.linear(theirs, reference.pack(weight), bias), kernels.dtype)


@pytest.mark.parametrize("biased", [False, True])
def test_linear_fills_float32_rows_without_rounding(kernels, reference, biased):
    if kernels.device.type == "cpu" and kernels.dtype != torch.float32:
        pytest.skip("PyTorch widens a product only on a GPU")
    weight, bias = torch.randn(83, 70) / 8, torch.randn(83).to(kernels.dtype) if biased else None
    (ours, theirs), actual = activations(kernels, 7, 70), kernels.allocate(9, 83, torch.float32)
    expected = reference.allocate(9, 83, torch.float32)
    kernels.linear(ours, kernels.pack(weight), copy_to(bias, kernels.device), out=actual[:7])
    reference.linear(theirs, reference.pack(weight), bias, out=expected[:7])
    assert_close(actual, expected)


@pytest.mark.parametrize("width", [5, 64, 1100])
@pytest.mark.parametrize("updated", [False, True])
def test_rms_norm(kernels, reference, width, updated):
    stream, their_stream = activations(kernels, 3, width)
    update, their_update = activations(kernels, 3, width) if updated else (None, None)
    gain = torch.randn(width).to(kernels.dtype)
    actual = kernels.rms_norm(stream, update, copy_to(gain, kernels.device), 0.01)
    assert_close(actual, reference.rms_norm(their_stream, their_update, gain, 0.01), kernels.dtype)
    assert torch.equal(stream.cpu(), their_stream)


@pytest.mark.parametrize("width", [3, 64, 1100])
def test_gated_silu(kernels, reference, width):
    ours, theirs = activations(kernels, 3, 2 * width)
    ours[0, :2] = theirs[0, :2] = torch.tensor([-200.0, 200.0])
    assert_close(kernels.gated_silu(ours), reference.gated_silu(theirs), kernels.dtype)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 20), (2, 2, 64)])
@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.float16])
def test_rotate_and_cache(kernels, reference, heads, kv_heads, dim, cache_dtype):
    _, batch = random_step(TREES[1:], kernels.page_size)
    caches = random_caches(kernels, batch, kv_heads, dim, cache_dtype)
    ours, theirs = activations(kernels, len(batch.rows.cell), (heads + 2 * kv_heads) * dim)
    rotations = torch.rand(448, dim)
    kernels.rotate_and_cache(
        ours, copy_to(rotations, kernels.device), copy_to(batch.rows, kernels.device), caches[0].layer(0)
    )
    reference.rotate_and_cache(theirs, rotations, batch.rows, caches[1].layer(0))
    assert_close(ours[:, : heads * dim], theirs[:, : heads * dim], kernels.dtype)
    for our, their in zip(*caches, strict=True):
        assert_close(our.nan_to_num(9), their.nan_to_num(9), cache_dtype)


@pytest.mark.parametrize(
    ("column", "value"),
    [(119, torch.nan), (100, -torch.inf), (105, 1e6), (65, torch.inf)],
    ids=["nan", "infinity", "overflow", "key"],
)
def test_a_value_that_is_not_finite_fails_only_the_heads_that_see_it(kernels, reference, column, value):
    _, batch = random_step([(7, 7, 7, 0)], kernels.page_size, padding=0)
    caches, rotations = random_caches(kernels, batch, 2, 20, torch.float16), torch.rand(448, 20)
    ours, theirs = activations(kernels, 7, 120)
    ours[4, column] = theirs[4, column] = torch.tensor(value)  # in the second head
    for ops, qkv, cache in zip((kernels, reference), (ours, theirs), caches, strict=True):
        own = copy_to(batch, ops.device)
        ops.rotate_and_cache(qkv, rotations.to(ops.device), own.rows, cache.layer(0))
        finite = ops.attention(qkv[:, :40], cache.layer(0), own, 0.2).view(7, 2, 20).isfinite()
        assert finite[:4].all() and finite[:, 0].all()
        assert column < 80 or not finite[4:, 1].any()  # an infinite key may only lose its own weight
    for our, their in zip(*caches, strict=True):
        assert_close(our.nan_to_num(9), their.nan_to_num(9), torch.float16)


@pytest.mark.parametrize("entries", [DECODING, MIXED, TREES], ids=["decoding", "mixed", "trees"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(3, 1, 20), (2, 2, 128)])
def test_attention(kernels, reference, entries, heads, kv_heads, dim):
    _, batch = random_step(entries, kernels.page_size)
    caches = random_caches(kernels, batch, kv_heads, dim, kernels.dtype)
    ours, theirs = activations(kernels, len(batch.rows.cell), heads * dim)
    actual = kernels.attention(ours, caches[0].layer(0), copy_to(batch, kernels.device), 2 / dim**0.5)
    expected = reference.attention(theirs, caches[1].layer(0), batch, 2 / dim**0.5)
    assert_close(actual[:-3], expected[:-3], kernels.dtype)


def test_attention_keeps_one_sequences_nan_from_its_neighbours(kernels):
    _, batch = random_step([(5, 5, 5, 0), (4, 4, 4, 0), (3, 3, 3, 0)], kernels.page_size, padding=0)
    cache, _ = random_caches(kernels, batch, 1, 16, kernels.dtype)
    cache.values[0, batch.page_table[batch.entries.slot[1], 0]] = torch.nan
    out = kernels.attention(activations(kernels, 12, 16)[0], cache.layer(0), copy_to(batch, kernels.device), 1.0)
    assert out.isnan().any(1).tolist() == [False] * 5 + [True] * 4 + [False] * 3


def test_scatter_rows(kernels, reference):
    ours, theirs = activations(kernels, 4, 37)
    targets, expected = torch.tensor([-1, 2, -1, 0], dtype=torch.int32), torch.ones(3, 37, dtype=kernels.dtype)
    actual = copy_to(expected, kernels.device)
    kernels.scatter_rows(ours, copy_to(targets, kernels.device), actual)
    reference.scatter_rows(theirs, targets, expected)
    assert torch.equal(actual.cpu(), expected)

import pytest
import torch

from headlong.kernels.data import ValueRule
from tests.kernels.steps import DECODING, MIXED, TREES, activations, assert_close, copy_to, random_layers, random_norm

STEPS = pytest.mark.parametrize("entries", [DECODING, MIXED, TREES], ids=["decoding", "mixed", "trees"])


def by_head(kernels, batch, heads, dim):
    """As slices of wider heads."""
    return [
        x.unflatten(1, (heads, -1))[..., :dim] for x in activations(kernels, len(batch.rows.cell), heads * (dim + 8))
    ]


def assert_same_cells(ours, theirs, dtype):
    for our, their in zip(ours[:2], theirs[:2], strict=True):
        assert_close(our.nan_to_num(9), their.nan_to_num(9), dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary", "normed"),
    [
        (9, 3, 20, 20, True),
        (2, 1, 16, 16, "adapted"),
        (2, 2, 64, 64, False),
        (2, 1, 24, 18, False),
        (1, 1, 15, 0, False),
    ],
)
@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.float16])
def test_rotate_and_cache(kernels, reference, heads, kv_heads, dim, rotary, normed, cache_dtype):
    batch, *caches = random_layers(kernels, TREES[1:], (kv_heads, dim, dim), cache_dtype)
    ours, theirs = activations(kernels, len(batch.rows.cell), (heads + 2 * kv_heads) * dim)
    rotations = torch.rand(448, rotary) if rotary else None
    norms = tuple(random_norm(dim, 0.1, len(ours), adapted=normed == "adapted") for _ in "qk") if normed else None
    kernels.rotate_and_cache(
        ours, *copy_to((rotations, batch.rows), kernels.device), caches[0], copy_to(norms, kernels.device)
    )
    reference.rotate_and_cache(theirs, rotations, batch.rows, caches[1], norms)
    assert_close(ours[:, : heads * dim], theirs[:, : heads * dim], kernels.dtype)
    assert_same_cells(*caches, cache_dtype)


@pytest.mark.parametrize(("dim", "value_dim"), [(24, 16), (48, 20)])
def test_values_may_be_narrower_than_keys(kernels, reference, dim, value_dim):
    batch, *caches = random_layers(kernels, TREES[1:], (3, dim, value_dim), kernels.dtype, padding=0)
    rotations, outputs = torch.rand(448, 16), []
    inputs = activations(kernels, len(batch.rows.cell), 9 * dim + 3 * value_dim)
    for ops, qkv, cache in zip((kernels, reference), inputs, caches, strict=True):
        own = copy_to(batch, ops.device)
        ops.rotate_and_cache(qkv, rotations.to(ops.device), own.rows, cache)
        outputs.append(ops.attention(qkv[:, : 6 * dim].unflatten(1, (6, dim)), cache, own, 0.2))
    assert_same_cells(*caches, kernels.dtype)
    assert_close(*outputs, kernels.dtype)
    slot, cell, size = batch.rows.slot[0], batch.rows.cell[0], kernels.page_size
    stored = caches[1].values[caches[1].page_table[slot, cell // size], :, cell % size]
    assert torch.equal(stored.flatten(), inputs[1][0, 9 * dim :])


@pytest.mark.parametrize(
    ("dim", "value_dim", "rule"),
    [(20, 20, ValueRule(eps=0.1)), (512, 512, ValueRule(True, 0.1)), (24, 10, ValueRule(scale=0.7))],
    ids=["normalized", "from keys", "scaled"],
)
def test_value_rules(kernels, reference, dim, value_dim, rule):
    batch, *caches = random_layers(kernels, TREES[3:], (2, dim, value_dim), kernels.dtype)
    inputs = activations(kernels, len(batch.rows.cell), 6 * dim + (0 if rule.from_key else 2 * value_dim))
    rotations, norms = torch.rand(448, dim), tuple(random_norm(dim, 0.1, len(inputs[0])) for _ in "qk")
    for ops, qkv, cache in zip((kernels, reference), inputs, caches, strict=True):
        ops.rotate_and_cache(
            qkv, *copy_to((rotations, batch.rows), ops.device), cache, copy_to(norms, ops.device), rule
        )
    assert_close(*(qkv[:, : 4 * dim] for qkv in inputs), kernels.dtype)
    assert_same_cells(*caches, kernels.dtype)


def test_rotate_queries(kernels, reference):
    batch, *_ = random_layers(kernels, TREES[3:], (1, 20, 20), kernels.dtype)
    queries, rest = by_head(kernels, batch, 9, 20), (torch.rand(448, 12), batch.rows, random_norm(20, 0.1, 12))
    for ops, own in zip((kernels, reference), queries, strict=True):
        ops.rotate_queries(own, *copy_to(rest, ops.device))
    assert_close(*queries, kernels.dtype)


@pytest.mark.parametrize(
    ("heads", "rotary", "latent", "interleaved", "rotates"),
    [(9, 6, 21, True, True), (2, 64, 512, False, True), (2, 6, 21, False, False)],
)
def test_rotate_and_cache_latent(kernels, reference, heads, rotary, latent, interleaved, rotates):
    batch, *caches = random_layers(kernels, TREES[1:], (1, rotary, latent), kernels.dtype)
    queries, compressed = (
        by_head(kernels, batch, heads, rotary),
        activations(kernels, len(batch.rows.cell), latent + rotary),
    )
    compressed[0][2, 1] = compressed[1][2, 1] = torch.inf
    rotations = torch.rand(448, rotary) if rotates else None
    rest = random_norm(latent, 0.1, len(batch.rows.cell), adapted=interleaved), rotations, batch.rows
    for ops, own, inputs, cache in zip((kernels, reference), queries, compressed, caches, strict=True):
        ops.rotate_and_cache_latent(own, inputs, *copy_to(rest, ops.device), cache, interleaved=interleaved)
    assert_close(*queries, kernels.dtype)
    assert_same_cells(*caches, kernels.dtype)


@pytest.mark.parametrize(
    ("column", "value"),
    [(119, torch.nan), (100, -torch.inf), (105, 1e6), (65, torch.inf)],
    ids=["nan", "infinity", "overflow", "key"],
)
def test_a_value_that_is_not_finite_fails_only_the_heads_that_see_it(kernels, reference, column, value):
    batch, *caches = random_layers(kernels, [(7, 7, 7, 0)], (2, 20, 20), torch.float16, padding=0)
    rotations, (ours, theirs) = torch.rand(448, 20), activations(kernels, 7, 120)
    ours[4, column] = theirs[4, column] = torch.tensor(value)  # in the second head
    for ops, qkv, cache in zip((kernels, reference), (ours, theirs), caches, strict=True):
        own = copy_to(batch, ops.device)
        ops.rotate_and_cache(qkv, rotations.to(ops.device), own.rows, cache)
        finite = ops.attention(qkv[:, :40].unflatten(1, (2, 20)), cache, own, 0.2).view(7, 2, 20).isfinite()
        assert finite[:4].all() and finite[:, 0].all()
        assert column < 80 or not finite[4:, 1].any()  # an infinite key may only lose its own weight
    assert_same_cells(*caches, torch.float16)


@STEPS
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "soft_cap"),
    [(3, 1, 20, 0, 0.0), (2, 2, 128, 0, 0.0), (2, 1, 16, 3, 0.0), (1, 1, 256, 150, 1.5)],
)
def test_attention(kernels, reference, entries, heads, kv_heads, dim, window, soft_cap):
    batch, *caches = random_layers(kernels, entries, (kv_heads, dim, dim), kernels.dtype, window=window)
    actual, expected = (
        ops.attention(queries, cache, copy_to(batch, ops.device), 2 / dim**0.5, soft_cap=soft_cap)[:-3]
        for ops, queries, cache in zip((kernels, reference), by_head(kernels, batch, heads, dim), caches, strict=True)
    )
    assert_close(actual, expected, kernels.dtype)


@pytest.mark.parametrize("window", [0, 9])
def test_rows_may_see_ahead_while_their_windows_stay(kernels, reference, window):
    """As an image's tokens do. This one spans tiles and pages, and has text on both sides."""
    batch, *caches = random_layers(kernels, [(150, 120, 120, 0)], (1, 16, 16), kernels.dtype, window=window)
    batch.rows.visible[5:110] = batch.rows.visible[109].item()
    actual, expected = (
        ops.attention(queries, cache, copy_to(batch, ops.device), 0.3)[:-3]
        for ops, queries, cache in zip((kernels, reference), by_head(kernels, batch, 2, 16), caches, strict=True)
    )
    assert_close(actual, expected, kernels.dtype)


@pytest.mark.parametrize(("window", "across"), [(0, False), (290, False), (0, True)])
def test_attention_of_a_few_rows_after_long_contexts(kernels, reference, window, across):
    """On a GPU, each of these is split between a different number of programs."""
    entries = [(430, 1, 1, 9), (300, 7, 7, 0), (400, 1, 1, 0), (20, 5, 5, 0)]
    batch, *caches = random_layers(kernels, entries, (1, 20, 20), kernels.dtype, window=window)
    lengths, results = torch.ones(6, dtype=torch.int32), []
    lengths[batch.entries.slot[:4]] = torch.tensor([400, 260, 390, 9], dtype=torch.int32)
    for ops, queries, cache in zip((kernels, reference), by_head(kernels, batch, 3, 20), caches, strict=True):
        own = cache._replace(lengths=lengths.to(ops.device)) if across else cache
        results.append(ops.attention(queries, own, copy_to(batch, ops.device), 0.3)[:-3])
    assert_close(*results, kernels.dtype)


@pytest.mark.parametrize(("dim", "value_dim", "window"), [(24, 16, 0), (24, 16, 5), (512, 512, 290)])
def test_sinks_count_once_and_gains_go_by_position(kernels, reference, dim, value_dim, window):
    """The long contexts are split between programs or threads."""
    entries = [(430, 1, 1, 4), (400, 1, 1, 0), (3, 3, 3, 0)]
    batch, *caches = random_layers(kernels, entries, (2, dim, value_dim), kernels.dtype, window=window)
    sinks, gains, results = torch.tensor([6.0, -torch.inf, 0.5, 200.0]), torch.rand(448) + 0.5, []
    for ops, queries, cache in zip((kernels, reference), by_head(kernels, batch, 4, dim), caches, strict=True):
        own = {"sinks": sinks.to(ops.device), "query_gains": gains.to(ops.device)}
        results.append(ops.attention(queries, cache, copy_to(batch, ops.device), dim**-0.5, **own)[:-3])
    assert_close(*results, kernels.dtype)


@pytest.mark.parametrize(
    ("entries", "heads", "rotary", "latent"),
    [
        (DECODING, 16, 64, 512),
        (DECODING[:2], 128, 8, 32),
        (MIXED, 3, 6, 21),
        (TREES, 2, 16, 40),
        (TREES[2:], 2, 64, 512),
    ],
)
def test_latent_attention(kernels, reference, entries, heads, rotary, latent):
    batch, *caches = random_layers(kernels, entries, (1, rotary, latent), kernels.dtype)
    inputs = by_head(kernels, batch, heads, rotary), by_head(kernels, batch, heads, latent), caches
    actual, expected = (
        ops.attention(queries, cache, copy_to(batch, ops.device), latent**-0.5, latent_queries=absorbed)[:-3]
        for ops, queries, absorbed, cache in zip((kernels, reference), *inputs, strict=True)
    )
    assert_close(actual, expected, kernels.dtype)


@STEPS
@pytest.mark.parametrize("across", [False, True])
def test_attention_with_a_bias_by_distance_or_across_to_a_source(kernels, reference, entries, across):
    batch, *caches = random_layers(kernels, entries, (3, 16, 16), kernels.dtype)
    lengths, bias, results = torch.ones(6, dtype=torch.int32), torch.randn(3, 41), []
    for slot, (length, backlog, _, _) in zip(batch.entries.slot, entries, strict=False):
        lengths[slot] = max(1, length - backlog - 2)
    for ops, queries, cache in zip((kernels, reference), by_head(kernels, batch, 3, 16), caches, strict=True):
        own = cache._replace(lengths=lengths.to(ops.device)) if across else cache
        results.append(ops.attention(queries, own, copy_to(batch, ops.device), 0.3, bias=bias.to(ops.device))[:-3])
    assert_close(*results, kernels.dtype)


def test_attention_keeps_one_sequences_nan_from_its_neighbours(kernels):
    entries = [(5, 5, 5, 0), (4, 4, 4, 0), (3, 3, 3, 0)]
    batch, cache, _ = random_layers(kernels, entries, (1, 16, 16), kernels.dtype, padding=0)
    cache.values[cache.page_table[batch.entries.slot[1], 0]] = torch.nan
    out = kernels.attention(by_head(kernels, batch, 1, 16)[0], cache, copy_to(batch, kernels.device), 1.0)
    assert out.isnan().any(1).tolist() == [False] * 5 + [True] * 4 + [False] * 3


@pytest.mark.parametrize(("latent", "scales"), [(False, (4.0, 0.25)), (False, (0.37, 11.0)), (True, (8.0, 8.0))])
def test_attention_multiplies_an_fp8_cache_by_its_scales(kernels, reference, latent, scales):
    batch, *caches = random_layers(kernels, MIXED, (1, 16, 16), torch.float8_e4m3fn)
    results = []
    for ops, queries, cache in zip((kernels, reference), by_head(kernels, batch, 2, 16), caches, strict=True):
        own, extra = cache._replace(scales=scales), {"latent_queries": queries} if latent else {}
        results.append(
            ops.attention(queries, own, copy_to(batch, ops.device), 0.2 / scales[0], **extra)[:-3] / scales[1]
        )
    assert_close(*results, kernels.dtype)


def test_keys_and_values_are_divided_by_the_scales_of_an_fp8_cache(kernels, reference):
    batch, *caches = random_layers(kernels, TREES[1:], (2, 16, 16), torch.float8_e4m3fn)
    exact = torch.randn(len(batch.rows.cell), 96).to(torch.float8_e4m3fn).float()  # so that nothing is rounded
    exact *= torch.tensor([1, 1024, 1 / 64]).repeat_interleave(32)
    for ops, cache in zip((kernels, reference), caches, strict=True):
        qkv, rows = exact.to(ops.device, ops.dtype, copy=True), copy_to(batch.rows, ops.device)
        ops.rotate_and_cache(qkv, None, rows, cache._replace(scales=(1024.0, 1 / 64)))
    slot, cell = batch.rows.slot[0], batch.rows.cell[0]
    for cache in caches:
        page, offset = cache.page_table[slot, cell // kernels.page_size], cell % kernels.page_size
        assert torch.equal(cache.keys[page, 0, offset].float().cpu(), exact[0, 32:48] / 1024)
        assert torch.equal(cache.values[page, 1, offset].float().cpu(), exact[0, 80:] * 64)

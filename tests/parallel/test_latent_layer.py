"""The sharded latent attention layer on its own, against transformers' attention modules."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from headlong import EngineError, ModelError, OptionError, RequestError, ShardedLatentAttention
from tests.families import save_case

LAYER, PAGES = 1, 64
EXACT = {"kv_cache_dtype": "float32", "threads": 2}
V2, V3 = "deepseek_v2", "deepseek_v3"  # both with YaRN and values narrower than keys; only V3 compresses queries
ODD = "deepseek_v3 of odd sizes, with a large epsilon"


class Oracle:
    def __init__(self, folder):
        self.folder = folder
        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        self.attention = self.model.model.layers[LAYER].self_attn

    def tokens(self, count, seed=0):
        return torch.randn(count, self.model.config.hidden_size, generator=torch.Generator().manual_seed(seed))

    @torch.no_grad()
    def __call__(self, x, sees=None, positions=None):
        positions = torch.arange(len(x)) if positions is None else torch.as_tensor(positions)
        mask = additive(causal(len(x)) if sees is None else sees)[None, None]
        rotations = self.model.model.rotary_emb(x[None], positions[None])
        return self.attention(x[None], attention_mask=mask, position_embeddings=rotations)[0][0]

    def layer(self, numa_shards=2, **options):
        layer = ShardedLatentAttention(self.folder, numa_shards=numa_shards, **EXACT | options)
        layer.load_weights(self.folder, LAYER)
        layer.allocate_pages(PAGES)
        return layer


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(save_case(tmp_path_factory.mktemp("model"), V3))


@pytest.fixture(scope="module")
def layer(oracle):
    with oracle.layer() as layer:
        yield layer


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def additive(sees, hidden=-torch.inf, dtype=torch.float32):
    return torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, hidden)


def shuffled_tables(count):
    return torch.randperm(PAGES, generator=torch.Generator().manual_seed(1))[: PAGES // count * count].view(count, -1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


def run_in_chunks(layer, sequences, sizes):
    """Each call takes the next `sizes` tokens of the sequences that have any left."""
    tables, outputs = shuffled_tables(len(sequences)), [x[:0] for x in sequences]
    while live := [i for i, x in enumerate(sequences) if len(outputs[i]) < len(x)]:
        cached = [len(outputs[i]) for i in live]
        chunks = [sequences[i][len(outputs[i]) :][: sizes[i]] for i in live]
        lengths = [len(chunk) for chunk in chunks]
        for i, out in zip(live, layer(torch.cat(chunks), lengths, tables[live], cached).split(lengths), strict=True):
            outputs[i] = torch.cat([outputs[i], out])
    return outputs


@pytest.mark.parametrize(
    ("name", "shard_counts"),
    [
        (V2, [1, 2, 4]),
        (V3, [1, 2, 4]),
        (ODD, ["auto", 3]),
        ("deepseek_v2 with groups and biases", [2]),
        ("deepseek_v3 rotating halves, not renormalised", [2]),
    ],
)
def test_ragged_chunks_match_transformers_and_batching_changes_no_bit(tmp_path, name, shard_counts):
    oracle = Oracle(save_case(tmp_path, name))
    sequences = [oracle.tokens(length, length) for length in (290, 3, 37)]
    for count in shard_counts:
        with oracle.layer(count) as layer:
            for x, actual in zip(sequences, run_in_chunks(layer, sequences, [100, 1, 17]), strict=True):
                assert_close(actual, oracle(x))
                assert torch.equal(actual, run_in_chunks(layer, [x], [len(x)])[0])


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "auto"}, {"kv_cache_dtype": "bfloat16"}, {"quantization": "int8"}]
)
def test_lower_precision_is_near(oracle, options):
    x = oracle.tokens(40)
    with oracle.layer(**options) as layer:
        error = (run_in_chunks(layer, [x], [30])[0] - oracle(x)).norm() / oracle(x).norm()
    assert 1e-5 < error < 0.04


def test_weights_from_state_dicts_and_a_config_of_only_attention_fields(oracle, layer):
    fields = ("hidden_size", "num_attention_heads", "max_position_embeddings", "rope_parameters")
    raw = json.loads((oracle.folder / "config.json").read_text())
    config = {key: value for key, value in raw.items() if key in fields or key.endswith(("_rank", "_head_dim"))}
    arguments = oracle.tokens(9), [9], [[3]], [0]
    with ShardedLatentAttention(config, numa_shards=2, **EXACT) as other:
        other.allocate_pages(4)
        other.load_weights(oracle.model.state_dict(), layer=0)
        assert not torch.equal(other(*arguments), layer(*arguments))
        other.load_weights(dict(oracle.attention.named_parameters()))
        assert torch.equal(other(*arguments), layer(*arguments))


def test_a_tree_stands_at_its_depths_and_gives_the_bits_of_its_paths(oracle, layer):
    cached, parents = 27, [-1, -1, *(node // 3 for node in range(68))]
    x, table, paths = oracle.tokens(cached + len(parents)), shuffled_tables(1), []
    sees = causal(len(x))
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else range(cached)), cached + node])
        sees[cached + node] = torch.isin(torch.arange(len(x)), torch.tensor(paths[-1]))
    layer(x[:cached], [cached], table, [0])
    actual = layer(x[cached:], [len(parents)], table, [cached], masks=[sees[cached:]])
    assert_close(actual, oracle(x, sees, sees.sum(1) - 1)[cached:])
    assert torch.equal(actual[-1], layer(x[paths[-1]], [len(paths[-1])], table, [0])[-1])


@pytest.mark.parametrize("kind", ["random", "sparse", "window", "left padding", "both ways", "itself"])
def test_any_mask_in_any_form_beside_a_causal_sequence(oracle, layer, kind):
    cached, total = 262, 300
    noise, eye = torch.rand(total, total, generator=torch.Generator().manual_seed(2)), torch.eye(total).bool()
    masks = {
        "random": noise < 0.9,
        "sparse": noise < 0.05,
        "window": causal(total).triu(-20),
        "left padding": causal(total) & (torch.arange(total) >= 19),
        "both ways": noise < 2,
        "itself": eye,
    }
    sees, x, other, tables = masks[kind], oracle.tokens(total), oracle.tokens(5, 1), shuffled_tables(2)
    positions, new = torch.arange(total) * 7 % 500, total - cached
    layer(x[:cached], [cached], tables[1:], [0], positions=positions[:cached])
    alone = layer(x[cached:], [new], tables[1:], [cached], masks=[sees[cached:]], positions=positions[cached:])
    assert_close(alone, oracle(x, sees | (eye & ~sees.any(1)), positions)[cached:])
    forms = additive(sees[cached:]), additive(sees, -65504, torch.float16), torch.nn.functional.pad(sees, (0, 9, 0, 9))
    for mask in forms:
        both = [*range(5), *positions[cached:].tolist()]
        out = layer(torch.cat([other, x[cached:]]), [5, new], tables, [0, cached], masks=[None, mask], positions=both)
        assert torch.equal(out[5:], alone)
        assert_close(out[:5], oracle(other))


def test_a_window_keeps_the_positions_of_the_indices(oracle, layer):
    x, sees = oracle.tokens(50), causal(50).triu(-6)
    assert_close(layer(x, [50], shuffled_tables(1), [0], masks=[sees]), oracle(x, sees))


def test_sequences_share_cached_pages(oracle, layer):
    x = oracle.tokens(22)
    layer(x[:20], [20], [[5, 6]], [0])
    out = layer(x[20:], [1, 1], [[5, 6, -1], [5, 7]], [20, 16])
    assert_close(out, torch.stack([oracle(x[:21])[-1], oracle(x[[*range(16), 21]])[-1]]))


def test_own_pages_are_used_in_place_and_carry_a_sequence_to_another_layer(tmp_path):
    oracle = Oracle(save_case(tmp_path, ODD))
    x, table = oracle.tokens(25), [[2, 0]]
    own = [(torch.zeros(3, 16, 32)[..., :26], torch.empty(3, 6, 16).fill_(torch.nan).mT) for _ in range(3)]
    with oracle.layer(3) as first, oracle.layer(1) as second:
        first.set_pages(own)
        first(x[:20], [20], table, [0])
        latents = oracle.attention.kv_a_layernorm(oracle.attention.kv_a_proj_with_mqa(x[:16])[:, :26])
        for latent, _ in own:
            assert_close(latent[2], latents)
        made = second.make_pages(3)
        for target, source in zip(made[0], own[2], strict=True):
            target.copy_(source)
        second.set_pages(made)
        assert_close(second(x[20:], [5], table, [20]), oracle(x)[20:])
        for latent in (torch.ones(3, 16, 32)[..., :26], torch.empty_strided((3, 16, 26), (512, 32, 1)).zero_()):
            with pytest.raises(RequestError, match="padded to 32 with zeros"):
                second.set_pages([(latent, made[0][1])])


def test_the_report_counts_what_the_mask_shows(oracle, layer):
    matrices = {name: weight.numel() for name, weight in oracle.attention.named_parameters() if weight.ndim == 2}
    repeated = matrices["q_a_proj.weight"] + matrices["kv_a_proj_with_mqa.weight"]
    for mask, pairs, seen in ((None, 21 + 22 + 23, 23), (causal(23).triu(-3), 3 * 4, 6)):
        layer(oracle.tokens(3), [3], [[0, 1]], [20], masks=[mask])
        report = layer.last_report
        assert report.flops == 2 * (3 * sum(matrices.values()) + pairs * 4 * (32 + 16 + 32))
        assert report.bytes == 4 * (sum(matrices.values()) + repeated + 2 * ((seen + 3) * 48 + 2 * 3 * 64))
        assert report.gb_per_second == pytest.approx(report.bytes / report.seconds / 1e9)
        assert report.flops_per_second == pytest.approx(report.flops / report.seconds)


GOOD = {"hidden_states": torch.ones(4, 64), "query_lens": [3, 1], "page_tables": [[0], [1, 2]], "cache_lens": [0, 16]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_states": torch.ones(4, 63)}, r"shape \[tokens, 64\]"),
        ({"hidden_states": torch.ones(4, 64).half()}, "float32"),
        ({"query_lens": [3, 2]}, "add up to 5"),
        ({"query_lens": [4, 0]}, "at least one token"),
        ({"query_lens": [3.0, 1.0]}, "query_lens must be a list of integers"),
        ({"cache_lens": [0]}, "cache_lens must have an entry for each"),
        ({"cache_lens": [0, -1]}, "negative"),
        ({"cache_lens": [0, 2**63 - 1]}, "has 2 pages"),
        ({"page_tables": None}, "page_tables must have an entry for each"),
        ({"page_tables": [0, 1]}, r"page_tables\[0\] must be a list"),
        ({"page_tables": [[0], [1]]}, "17 tokens need 2"),
        ({"page_tables": [[0], [1, PAGES]]}, f"has {PAGES}, but"),
        ({"page_tables": [[-1], [1, 2]]}, "has -1, but"),
        ({"page_tables": [[0], [1, 0]]}, "page 0 that"),
        ({"page_tables": [[1], [1, 2]]}, "page 1 that"),
        ({"page_tables": [[0], [2, 2]]}, "page 2 that"),
        ({"positions": [0, 1, 2]}, "each of the 4 tokens"),
        ({"positions": [0, 1, 2, 512]}, "max_model_len, 512"),
        ({"masks": [None]}, "masks must have an entry for each"),
        ({"masks": [None, [[True] * 17]]}, "dense tensor"),
        ({"masks": [None, torch.zeros(1, 16)]}, "at least 17"),
        ({"masks": [None, torch.zeros(1, 18)]}, "beyond"),
        ({"masks": [causal(3).long(), None]}, "torch.int64"),
        ({"masks": [causal(3).tril(-1), None]}, "token 0 see nothing"),
        ({"masks": [additive(causal(3), -1e4), None]}, r"masks\[0\] holds -10000"),
        ({"masks": [additive(causal(3), torch.nan), None]}, "holds nan"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(layer, change, message):
    before = layer(**GOOD)
    with pytest.raises(RequestError, match=message):
        layer(**GOOD | change)
    assert torch.equal(layer(**GOOD), before)


def test_bad_pages_and_weights_are_refused_and_change_nothing(oracle, layer):
    before, weights = layer(**GOOD), oracle.attention.state_dict()
    first, (latent, rotary) = layer.make_pages(2)
    for pages, message in [
        ([first], "each of the 2 shards"),
        ([first, latent], "pair"),
        ([first, first], "overlap"),
        ([first, (rotary, latent)], "shape"),
        ([first, (latent.half(), rotary)], "kv_cache_dtype"),
        ([first, (latent, rotary.contiguous())], "strides"),
        ([first, (latent[:1], rotary[:1])], "as many"),
    ]:
        with pytest.raises(RequestError, match=message):
            layer.set_pages(pages)
    for count in (0, 1.5, 2**50):
        with pytest.raises(RequestError, match="count"):
            layer.allocate_pages(count)
    for arguments, message in [
        ((oracle.folder,), "which `layer`"),
        ((oracle.folder, 9), "layers.9.* is missing"),
        ((oracle.folder / "absent", 0), "no folder"),
        ((oracle.model.state_dict(),), "has no o_proj.weight"),
        ((weights | {"o_proj.weight": torch.ones(64, 63)},), "shape"),
        ((weights | {"kv_b_proj.weight": weights["kv_b_proj.weight"].double()},), "float64"),
        ((weights | {"o_proj.bias": torch.ones(64)},), "attention_bias"),
    ]:
        with pytest.raises(ModelError, match=message):
            layer.load_weights(*arguments)
    assert torch.equal(layer(**GOOD), before)


def test_bad_settings_are_refused(oracle):
    for options in ({"numa_shards": 3}, {"threads": 0}, {"quantization": "fp8"}, {"max_model_len": 513}):
        with pytest.raises(OptionError, match=next(iter(options))):
            ShardedLatentAttention(oracle.folder, **options)
    for config, message in (
        ({"model_type": "llama"}, "llama"),
        ({"model_type": "kimi_linear"}, "kimi_linear"),  # whose MLA has no RoPE
        ({"hidden_size": 64}, "num_attention_heads"),
        (7, "int"),
    ):
        with pytest.raises(ModelError, match=message):
            ShardedLatentAttention(config)


def test_threads_may_call_at_once(oracle, layer):
    def call(page):
        return layer(oracle.tokens(page + 1), [page + 1], [[page]], [0])

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(call, range(16))), map(call, range(16))))


def test_from_start_to_close(oracle):
    others = set(threading.enumerate())
    with ShardedLatentAttention(oracle.folder, numa_shards=2) as layer:
        with pytest.raises(ValueError, match="load_weights"):
            layer(**GOOD)
        layer.load_weights(oracle.folder, LAYER)
        with pytest.raises(ValueError, match="allocate_pages"):
            layer(**GOOD)
        layer.allocate_pages(3)
        assert layer(**GOOD).shape == (4, 64)
        own = set(threading.enumerate()) - others
    for thread in own:
        thread.join(5)
    assert len(own) == 2 and not any(thread.is_alive() for thread in own)
    layer.close()
    with pytest.raises(EngineError, match="closed"):
        layer(**GOOD)

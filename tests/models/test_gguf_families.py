"""GGUF files of recent attention families give what transformers computes from the folders that they came from."""

import contextlib
import dataclasses
import functools
import itertools
import math

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from headlong import LLM, ModelError, SamplingParams
from headlong.loader.checkpoint import GgufCheckpoint
from headlong.loader.gguf.header import read_header
from headlong.loader.gguf.tensors import view_tensors
from tests.features.test_learned import OPTIONS, assert_same_as_off, mixed
from tests.learned import MTP, MiMoMTP, save_pair
from tests.models.gguf_families import MODELS, convert_family
from tests.models.gguf_files import quantize, write
from tests.models.gguf_hybrids import fuse
from tests.models.oracle import PROMPTS, assert_refused, assert_same_logits, generate, load
from tests.tiny import save_model

SMALL = {"kv_cache_tokens": 1024}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_model(tmp_path_factory.mktemp("model"), **MODELS[name]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_matches_transformers(folder_of, path, name):
    write(path, *convert_family(folder_of(name), name))
    assert_same_logits(path, PROMPTS[2:], model=load(folder_of(name)), threads=2, numa_shards=2, **SMALL)


@pytest.mark.parametrize("name", ["glm4moe", "laguna", "mimo2", "muse-glimmer"])
def test_with_fused_projections(folder_of, path, name):
    values, tensors = convert_family(folder_of(name), name)
    write(path, values, fuse(tensors))
    assert_same_logits(path, PROMPTS[1:2], model=load(folder_of(name)), **SMALL)


def test_mistrals_own_format_makes_a_deepseek2_file(folder_of, path):
    values, tensors = convert_family(folder_of("mistral4"), "deepseek2")
    growth = {"deepseek2.attention.temperature_scale": 0.1, "deepseek2.attention.temperature_length": 64}
    assert_same_logits(write(path, values | growth, tensors), PROMPTS[2:], model=load(folder_of("mistral4")), **SMALL)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gemma4 with per-layer embeddings", Type.Q8_0), ("gemma4 with experts", Type.Q8_0), ("gpt-oss", Type.MXFP4)],
    ids=str,
)
def test_quantized_weights_stay_so_and_near_their_values(folder_of, path, caplog, name, kind):
    values, tensors = convert_family(folder_of(name), name)
    weights = {key: x for key, x in tensors.items() if key.endswith(".weight")}
    write(path, values, rounded := tensors | quantize(weights, kind))
    floats = {key: gguf.dequantize(*x) if isinstance(x, tuple) else x for key, x in rounded.items()}
    kept, widened, plain = (
        generate(model, PROMPTS[2:], 1, logits=True, **SMALL)[0].context_logits
        for model in (path, write(path.with_name("widened.gguf"), values, floats), folder_of(name))
    )
    assert GgufCheckpoint(path).kind == kind.name and "is dequantized" not in caplog.text
    assert (kept - widened).abs().median() < 2 * (plain - widened).abs().median()


@pytest.mark.parametrize(("case", "name"), [("glm4_moe", "glm4moe"), ("glm4_moe_lite", "deepseek2"), ("mimo", "mimo2")])
def test_the_mtp_layer_drafts_by_default_and_as_in_the_folder(tmp_path, path, case, name):
    MiMoMTP(folder := tmp_path / "model") if case == "mimo" else MTP(folder := tmp_path / "model", case)
    write(path, *convert_family(folder, name))
    results = []
    for model in (folder, path):
        with LLM(model, device="cpu", threads=1, **SMALL) as llm:
            [output] = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=24, temperature=0, speculate="draft"))
            results.append((output.outputs[0].token_ids, llm.stats().draft_tokens > 0))
    assert results[0] == results[1] and results[0][1]


@pytest.mark.usefixtures("never_late")
def test_gemmas_assistant_drafts_as_transformers_runs_it(tmp_path, path):
    plain, options = save_pair(tmp_path, "gemma4_moe assistant")
    write(path, *convert_family(options["model"], "gemma4"))
    values, tensors = convert_family(options["draft_model"], "gemma4-assistant")
    assistant = write(tmp_path / "mtp-model.gguf", values, tensors)
    with LLM(path, draft_model=assistant, speculate="draft", **OPTIONS) as llm:
        assert_same_as_off(llm, plain, mixed(1))
    assert_refused(assistant, "give it as draft_model")
    with pytest.raises(ModelError, match="made for a hidden_size of 32"):
        LLM(path, draft_model=write(assistant, values | {"gemma4-assistant.embedding_length_out": 32}, tensors))


@pytest.mark.parametrize("window", [128, 129])
def test_mimos_published_window_in_xiaomis_spelling_and_in_transformers(tmp_path, path, window):
    folder = save_model(tmp_path / "model", **MODELS["mimo2"], sliding_window_size=128)
    values, tensors = convert_family(folder, "mimo2")
    write(path, values | {"mimo2.attention.sliding_window": window}, tensors)
    assert_same_logits(path, PROMPTS[2:], model=load(folder), **SMALL)


@pytest.mark.parametrize("stored", [1.0, 1 + 0.1 * math.log(8)])
def test_lagunas_gain_as_poolside_stores_it_and_as_the_converter_does(folder_of, path, stored):
    values, tensors = convert_family(folder := folder_of("laguna"), "laguna")
    write(path, values | {"laguna.rope.scaling.yarn_attn_factor": stored}, tensors)
    assert_same_logits(path, PROMPTS[1:2], model=load(folder), **SMALL)


def test_a_count_of_mtp_layers_that_are_gone_takes_no_layer_away(folder_of, path):
    values, tensors = convert_family(folder := folder_of("glm4moe"), "glm4moe")
    for blocks in (3, 4):
        write(path, values | {"glm4moe.nextn_predict_layers": 1, "glm4moe.block_count": blocks}, tensors)
        assert_same_logits(path, PROMPTS[1:2], model=load(folder), **SMALL)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma4", {"rope_freqs.weight": np.full(16, 2, np.float32)}, "rope_freqs.weight must have ones"),
        ("gemma4", {"attention.head_count_kv": [2, 2]}, "head_count_kv must have an entry for each layer"),
        ("muse-glimmer", {"blk.1.attn_q_norm.weight": np.ones(32, np.float32)}, "attn_q_norm must hold one value"),
        ("mimo2", {"attention.head_count_kv": [2, 4, 2]}, "head_count_kv differs between layers"),
        ("glm4moe", {"expert_gating_func": 1}, "expert_gating_func 1 is not supported"),
        ("glm4moe", {"blk.1.ffn_down_exps.scale": np.ones(4, np.float32)}, "ffn_down_exps.scale is not supported"),
        ("mistral4", {"attention.temperature_length": 32}, "temperature_length must be the original"),
        ("granite", {"rope.scaling.finetuned": False}, "turns RoPE off"),
    ],
)
def test_refusals(folder_of, path, name, changes, cause):
    values, tensors = convert_family(folder_of(name), name)
    [(key, value)] = changes.items()
    tensors |= changes if isinstance(value, np.ndarray) else {}
    values |= {} if key in tensors else {f"{name}.{key}": value}
    assert_refused(write(path, values, tensors), cause)


@pytest.mark.parametrize("name", {name.split()[0]: name for name in MODELS}.values())
def test_no_wrong_value_raises_another_error(folder_of, path, name):
    values, tensors = convert_family(folder_of(name), name)
    header = read_header(write(path, values, fuse(tensors) if name == "mimo2" else tensors))
    for key, value in itertools.product(header.values, [None, 0, -1, 10**9, 0.5, "", [], [0] * 9, [0, 1] * 4]):
        with contextlib.suppress(ModelError):
            view_tensors(dataclasses.replace(header, values=header.values | {key: value}))

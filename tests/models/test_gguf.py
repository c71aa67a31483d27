"""GGUF files give what transformers computes from the folders that they were converted from."""

import itertools
import shutil

import gguf
import psutil
import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Type

from headlong import LLM, Request, SamplingParams
from headlong.kernels.weights import QuantFormat
from headlong.layers.weights import Parameters
from headlong.loader.checkpoint import GgufCheckpoint
from headlong.loader.config import read_config
from headlong.loader.generation import read_sampling_defaults
from headlong.loader.gguf.header import KINDS
from tests import encoder_decoders
from tests.families import CASES, FULL, SLIDING, YARN, rope
from tests.models.gguf_files import BYTE_VOCABULARY, convert, quantize, random_blocks, write
from tests.models.oracle import PROMPTS, assert_refused, assert_same_logits, compare_logits, generate, load
from tests.tiny import LLAMA, edited_weights, save_llama, save_lora, save_model

_LLAMA = LLAMA | {"architecture": "LlamaForCausalLM"}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# These settings have no key, so a file cannot differ from the published models in them.
_YARN = rope("yarn", **YARN | {"mscale": 0.7, "mscale_all_dim": 0.7})
_GEMMA = {"query_pre_attn_scalar": 32}
MODELS = {
    "llama with biases": _LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama 3, tied": _LLAMA | rope("llama3", **_LLAMA3) | {"tie_word_embeddings": True},
    "llama with yarn": _LLAMA | rope("yarn", factor=8.0, original_max_position_embeddings=64, beta_fast=4.0),
    "mistral": CASES["mistral"] | {"head_dim": 32},
    "mixtral": CASES["mixtral"],
    "qwen2": CASES["qwen2 of odd sizes, tied"],
    "qwen3": CASES["qwen3"],
    "qwen3_moe": CASES["qwen3_moe"],
    "gemma2": CASES["gemma2"] | _GEMMA,
    "gemma3": CASES["gemma3"] | _GEMMA | {"num_hidden_layers": 7, "layer_types": None},
    "phi3": CASES["phi3"],
    "gpt2": CASES["gpt2"],
    "deepseek_v2": CASES["deepseek_v2"] | _YARN | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": CASES["deepseek_v3"] | _YARN,
}
QUANTIZED = [Type[kind.name] for kind in KINDS.values() if kind.block_values > 1 and kind.name != "MXFP4"]
SMALL = {"kv_cache_tokens": 1024}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def save(name):
        if name not in folders:
            folders[name] = save_model(tmp_path_factory.mktemp("model"), **MODELS[name])
        return folders[name]

    return save


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file whose joined projections differ in type, and a folder of its values. Two shards cut through its groups."""
    folder = save_llama(tmp_path_factory.mktemp("mixed"), intermediate_size=160, attention_bias=True)
    values, tensors = convert(folder)
    kinds = itertools.cycle([Type.Q4_0, Type.Q8_0, Type.Q5_1, Type.F16, Type.Q4_1, Type.Q5_0, Type.MXFP4])
    for name in sorted(name for name, x in tensors.items() if x.ndim > 1):
        tensors |= quantize({name: tensors[name]}, next(kinds))
    source = GgufCheckpoint(path := write(folder / "model.gguf", values, tensors))
    with edited_weights(folder) as weights:
        weights |= {key: source.read(key, tuple(x.shape)).float().contiguous() for key, x in weights.items()}
    return path, folder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_transformers(folder_of, path, name):
    write(path, *convert(folder_of(name)))
    assert_same_logits(path, model=load(folder_of(name)), **SMALL)


@pytest.mark.parametrize(
    ("key", "value", "gain"),
    [("attn_factor", 1.25, 1.25 * 1.20794), ("yarn_attn_factor", 0.82786, 1.0), ("yarn_attn_factor", 1.5, 1.5)],
)
def test_yarns_gain(tmp_path, key, value, gain):
    """A factor of 8 implies 1.20794."""
    folder = save_llama(
        tmp_path, **rope("yarn", factor=8.0, original_max_position_embeddings=64, attention_factor=gain)
    )
    values, tensors = convert(folder)
    path = write(tmp_path / "model.gguf", values | {f"llama.rope.scaling.{key}": value}, tensors)
    assert_same_logits(path, PROMPTS[:2], model=load(folder), **SMALL)


def test_deepseek_with_a_whole_kv_b_matches_transformers(folder_of, path):
    write(path, *convert(folder_of("deepseek_v2"), split_kv_b=False))
    assert_same_logits(path, model=load(folder_of("deepseek_v2")), **SMALL)


@pytest.mark.parametrize("settings", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}])
def test_t5_matches_transformers(tmp_path, path, settings):
    settings = {"feed_forward_proj": "relu", "tie_word_embeddings": True, "num_decoder_layers": 3} | settings
    folder = encoder_decoders.save_case(tmp_path / "t5", "t5", relative_attention_max_distance=128, **settings)
    request = Request(PROMPTS[2], encoder_decoders.scored(8, ignore_eos=True))
    with LLM(write(path, *convert(folder)), device="cpu", dtype="float32", threads=1, **SMALL) as llm:
        [output] = llm.generate([request])
    assert encoder_decoders.largest_gap(encoder_decoders.load(folder), request, output) < 3e-3


@pytest.mark.parametrize("name", ["llama with biases", "mixtral", "gpt2", "deepseek_v3"])
def test_a_quantized_file_stays_near_transformers_on_the_same_weights(folder_of, path, name):
    """With activations rounded, a router may choose another expert, so only the median gap is bounded."""
    values, tensors = convert(folder := shutil.copytree(folder_of(name), path.parent / "widened"))
    source = GgufCheckpoint(write(path, values, quantize(tensors, Type.Q8_0)))
    with edited_weights(folder) as weights:
        weights |= {key: source.read(key, tuple(x.shape)).contiguous() for key, x in weights.items()}
    assert compare_logits(load(folder), generate(path, PROMPTS, logits=True, **SMALL))[1].median() < 0.3


@pytest.mark.parametrize(("dora", "shards"), [(False, 1), (True, 1), (True, 2)])
def test_an_adapter_on_a_file_of_several_types_stays_near_peft(mixed, tmp_path, dora, shards):
    """What is left is the rounding of activations, which is small beside the adapter's effect."""
    path, folder = mixed
    tuned = save_lora(base := load(folder), tmp_path, use_dora=dora)
    params = SamplingParams(max_tokens=4, temperature=0, return_context_logits=True, return_generation_logits=True)
    with LLM(path, device="cpu", threads=shards, numa_shards=shards, **SMALL) as llm:
        outputs = llm.generate(PROMPTS, params, lora_request=tmp_path)
    assert compare_logits(tuned, outputs)[1].max() < compare_logits(base, outputs)[1].median() / 8


def test_a_file_of_several_types_gives_the_same_bits_alone_and_in_chunks_of_a_batch(mixed):
    alone = [generate(mixed[0], [prompt], speculate="off", **SMALL)[0].outputs for prompt in PROMPTS]
    together = generate(mixed[0], PROMPTS, threads=2, max_num_batched_tokens=37, **SMALL)
    assert [output.outputs for output in together] == alone


@pytest.mark.parametrize("name", ["llama with biases", "mixtral", "gpt2", "deepseek_v3"])
def test_any_part_of_a_tensor_reads_as_in_the_folder(folder_of, path, name):
    source = GgufCheckpoint(write(path, *convert(folder_of(name))))
    tensors = safetensors.torch.load_file(folder_of(name) / "model.safetensors")
    for key, whole in tensors.items():
        for index in [(), (slice(3, 59),), (slice(1, 4), slice(5, 18))[: whole.ndim]]:
            assert torch.equal(source.read(key, tuple(whole.shape), index), whole[index]), key
    source.check_all_used(Parameters(shapes=tensors), ())


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_16_bit_floats_are_read_as_stored(folder_of, path, kind):
    values, tensors = convert(folder := folder_of("qwen3"))
    source, key = GgufCheckpoint(write(path, values, quantize(tensors, kind))), "model.embed_tokens.weight"
    whole = safetensors.torch.load_file(folder / "model.safetensors")[key]
    assert source.dtype is source.dtype_of(key, (301, 64)) is (torch.float16 if kind is Type.F16 else torch.bfloat16)
    assert torch.equal(source.read(key, (301, 64)), whole.to(source.dtype))
    assert source.format_of(key, transposed=False) is None


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_quantized_rows_come_in_their_first_order_as_groups_and_as_floats(folder_of, path, kind):
    values, tensors = convert(folder_of("mixtral"))
    queries, experts = random_blocks((64, 512), kind), random_blocks((5, 48, 256), kind)
    tensors |= {"blk.1.attn_q.weight": queries, "blk.0.ffn_down_exps.weight": experts}
    source = GgufCheckpoint(write(path, values, tensors))
    order = [16 * head + 2 * pair + half for head in range(4) for half in range(2) for pair in range(8)]
    for name, shape, rows in [
        ("model.layers.1.self_attn.q_proj.weight", (64, 512), queries[0][order]),
        ("model.layers.0.block_sparse_moe.experts.3.w2.weight", (48, 256), experts[0][3]),
    ]:
        assert [source.format_of(name, transposed=each) for each in (False, True)] == [QuantFormat(kind.name), None]
        assert torch.equal(source.read_quantized(name, range(5, 39)).values, torch.from_numpy(rows[5:39]))
        widened, index = torch.from_numpy(gguf.dequantize(rows, kind)), (slice(5, 39), slice(40, 200))
        assert source.dtype_of(name, shape) is torch.float32
        assert torch.equal(source.read(name, shape, index), widened[index])


def test_mxfp4_comes_as_a_checkpoints_does(folder_of, path):
    """In float32 its products are exact, so the whole model can be held to the gguf library's values."""
    values, tensors = convert(folder := shutil.copytree(folder_of("mixtral"), path.parent / "widened"))
    source = GgufCheckpoint(write(path, values, tensors := quantize(tensors, Type.MXFP4)))
    assert source.format == source.format_of("model.embed_tokens.weight", transposed=False) == QuantFormat("mxfp4", 32)
    with edited_weights(folder) as weights:
        weights |= {key: source.read(key, tuple(x.shape)).contiguous() for key, x in weights.items()}
    assert_same_logits(path, model=load(folder), **SMALL)
    tensors["blk.1.attn_q.weight"][0][5, 17] = 255
    assert_refused(write(path.with_name("damaged.gguf"), values, tensors), "blk.1.attn_q.weight", "finite")


def test_gpt2s_groups_run_along_the_inputs_of_its_transposed_weights(folder_of, path):
    values, tensors = convert(folder_of("gpt2"))
    tensors, name = quantize(tensors, Type.Q4_0), "transformer.h.1.mlp.c_fc.weight"
    source = GgufCheckpoint(write(path, values, tensors))
    assert [source.format_of(name, transposed=each) for each in (True, False)] == [QuantFormat("Q4_0"), None]
    assert torch.equal(
        source.read_quantized(name, range(7, 99)).values, torch.from_numpy(tensors["blk.1.ffn_up.weight"][0][7:99])
    )
    assert (source.kind, source.dtype) == ("Q4_0", torch.bfloat16)


@pytest.mark.parametrize("pattern", [3, [True, True, False, True, True, False, True]])
def test_a_file_may_say_which_layers_slide(folder_of, path, pattern):
    values, tensors = convert(folder_of("gemma3"))
    _, config = read_config(write(path, values | {"gemma3.attention.sliding_window_pattern": pattern}, tensors))
    assert config.layer_types == [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL, SLIDING]


def test_the_largest_gemma_scales_queries_by_its_width(folder_of, path):
    values, tensors = convert(folder_of("gemma3"))
    assert read_config(write(path, values | {"gemma3.block_count": 62}, tensors))[1].query_pre_attn_scalar == 64 / 4


def test_any_part_names_a_split_model_and_no_page_of_it_stays_mapped(folder_of, path):
    write(path, *convert(folder_of("mixtral")), split_max_tensors=9, small_first_shard=True)
    first, second, *_ = sorted(path.parent.glob("model-0000?-of-00004.gguf"))
    assert_same_logits(second, model=load(folder_of("mixtral")), **SMALL)
    with LLM(first, device="cpu", threads=1, **SMALL):
        assert not any(each.path.endswith(".gguf") for each in psutil.Process().memory_maps())


def test_ranks_each_read_their_part(folder_of, path):
    write(path, *convert(folder := folder_of("llama with biases")))
    assert_same_logits(path, model=load(folder), tensor_parallel_size=2, **SMALL)


def test_a_file_with_no_suffix_chats_and_drafts_as_its_folder_does(tiny_model, tmp_path):
    values, tensors = convert(tiny_model)
    path, outputs = write(tmp_path / "sha256-0123", values | BYTE_VOCABULARY, tensors), []
    for model, options in [(tiny_model, {}), (path, {"draft_model": str(path), "num_speculative_tokens": 3})]:
        with LLM(model, device="cpu", threads=1, **SMALL | options) as llm:
            [output] = llm.chat([{"role": "user", "content": "Hé"}], SamplingParams(max_tokens=12, temperature=0))
            outputs.append((output.prompt_token_ids, output.outputs[0].token_ids, output.outputs[0].text))
            accepted = llm.stats().accepted_tokens
    assert outputs[0] == outputs[1]
    assert accepted > 0


def test_sampling_defaults_come_from_the_header(tiny_model, path):
    values, tensors = convert(tiny_model)
    write(path, values | {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}, tensors)
    assert read_sampling_defaults(path) == {"temperature": 0.7, "top_k": 20}
    write(other := path.with_name("other.gguf"), values | {"tokenizer.ggml.suppress_tokens": [5, 9]}, tensors)
    assert read_sampling_defaults(other) == {"bad_words": [[5], [9]]}

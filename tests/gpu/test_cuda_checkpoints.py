"""Quantized checkpoints on a GPU, against transformers on the dequantized weights."""

import gguf
import pytest
from gguf import GGMLQuantizationType as Type

from tests.families import save_case
from tests.gpu.test_cuda_engine import SMALL
from tests.models.gguf_families import MODELS, convert_family
from tests.models.gguf_files import quantize, write
from tests.models.oracle import PROMPTS, TOLERANCE, assert_same_logits, compare, generate, load
from tests.models.quantized_files import METHODS, save_quantized
from tests.tiny import random_prompt, save_llama, save_model


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
    return save_llama(tmp_path_factory.mktemp("plain"), attention_bias=True, **sizes)


# These round only what a plain model does, and so have its bounds. FP8 by row would round the activations too.
@pytest.mark.parametrize(
    ("method", "dtype", "tolerance"),
    [
        ("awq", "float16", 0.03),
        ("gptq int4, zeros, act-order", "float16", 0.03),
        ("compressed int8", "float16", 0.03),
        ("packed int4", "bfloat16", 0.25),
        ("fp8 by block", "bfloat16", 0.25),
        ("modelopt nvfp4", "bfloat16", 0.25),
        ("compressed mxfp4", "bfloat16", 0.25),
    ],
)
def test_logprobs_agree_with_transformers(plain, tmp_path, method, dtype, tolerance):
    quantized, dequantized = save_quantized(plain, tmp_path, *METHODS[method])
    prompts = [random_prompt(length, seed=length) for length in (1, 21, 64, 150, 400)]
    _, gap = compare(dequantized, generate(quantized, prompts, threads=None, dtype=dtype, **SMALL))
    print(f"{method} in {dtype}: the largest gap is {gap:.2g}")
    assert gap < tolerance


@pytest.mark.parametrize("method", ["modelopt nvfp4", "gptq int4, zeros, act-order"])
def test_quantized_experts_on_the_cpu(tmp_path, method):
    plain = save_case(tmp_path / "plain", "qwen3_moe")
    quantized, dequantized = save_quantized(plain, tmp_path, *METHODS[method], lambda layer: ".experts." in layer)
    assert_same_logits(quantized, model=load(dequantized), **SMALL | {"cpu_experts": True, "threads": 2})


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "modelopt nvfp4"), ("deepseek_v3", "awq")])
def test_quantized_experts_and_latent_attention(tmp_path, caplog, family, method):
    quantized, dequantized = save_quantized(save_case(tmp_path / "plain", family), tmp_path, *METHODS[method])
    assert_same_logits(quantized, model=load(dequantized), **SMALL | {"threads": None})
    assert "is dequantized" not in caplog.text


@pytest.mark.parametrize(("name", "kind"), [("gemma4 with experts", Type.Q5_1), ("gpt-oss", Type.MXFP4)], ids=str)
def test_a_gguf_file_gives_what_its_values_do_as_floats(tmp_path, caplog, name, kind):
    values, tensors = convert_family(save_model(tmp_path / "plain", **MODELS[name]), name)
    rounded = tensors | quantize({key: x for key, x in tensors.items() if key.endswith(".weight")}, kind)
    floats = {key: gguf.dequantize(*x) if isinstance(x, tuple) else x for key, x in rounded.items()}
    [kept] = generate(
        write(tmp_path / "kept.gguf", values, rounded), PROMPTS[2:], logits=True, **SMALL | {"threads": None}
    )
    [widened] = generate(write(tmp_path / "widened.gguf", values, floats), PROMPTS[2:], logits=True)
    assert "is dequantized" not in caplog.text
    assert (kept.context_logits - widened.context_logits).abs().max() < TOLERANCE
    assert kept.outputs[0].token_ids == widened.outputs[0].token_ids

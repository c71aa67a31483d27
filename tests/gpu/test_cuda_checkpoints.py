"""Quantized checkpoints on a GPU, against transformers on the dequantized weights."""

import pytest

from tests.families import save_case
from tests.gpu.test_cuda_engine import SMALL
from tests.models.oracle import assert_same_logits, compare, generate, load
from tests.models.quantized_files import METHODS, save_quantized
from tests.tiny import random_prompt, save_llama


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

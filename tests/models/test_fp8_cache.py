"""An FP8 KV cache must hold keys and values of any size, and use the scales that a checkpoint gives."""

import pytest
import torch
from transformers import DynamicCache

from headlong import LLM, SamplingParams
from tests import encoder_decoders
from tests.families import save_case
from tests.models.oracle import PROMPTS, compare_logits, generate, load
from tests.tiny import edited_weights, save_llama

FP8 = torch.float8_e4m3fn
# Factors for the tensors whose names end so. They move keys and values far out of E4M3's range, and change no logit.
SPLIT = {"q_proj": 2**-12, "k_proj": 2**12, "v_proj": 2**-12, "o_proj.weight": 2**12}
RESCALED = {
    "qwen2": SPLIT,
    "gemma2": {name: 1 / factor for name, factor in SPLIT.items()},
    "qwen3": {"q_norm": 2**-12, "k_norm": 2**12, "v_proj": 2**12, "o_proj.weight": 2**-12},
    "mistral": {"input_layernorm": 2**12, "q_proj": 2**-24, "o_proj.weight": 2**-12},
}


def rescale(folder, factors):
    with edited_weights(folder) as tensors:
        for name in tensors:
            for part, factor in factors.items():
                tensors[name] *= factor if f".{part}" in name else 1


def logits_with_fp8(folder):
    return torch.cat([output.context_logits for output in generate(folder, PROMPTS, logits=True, kv_cache_dtype="fp8")])


@pytest.mark.parametrize("family", RESCALED)
def test_keys_and_values_far_beyond_the_formats_range_lose_nothing_more(tmp_path, family):
    plain = logits_with_fp8(save_case(tmp_path, family))
    rescale(tmp_path, RESCALED[family])
    assert torch.equal(logits_with_fp8(tmp_path), plain)


def test_large_latents_are_not_clipped(tmp_path):
    model = load(save_case(tmp_path, "deepseek_v2"))
    _, usual = compare_logits(model, generate(tmp_path, PROMPTS, logits=True, kv_cache_dtype="fp8"))
    rescale(tmp_path, {"kv_a_layernorm": 2**9, "kv_b_proj": 2**-9})
    _, large = compare_logits(model, generate(tmp_path, PROMPTS, logits=True, kv_cache_dtype="fp8"))
    assert large.median() < 1.5 * usual.median()


def test_an_encoder_and_its_cross_attention_are_scaled_too(tmp_path):
    def run():
        with LLM(tmp_path, device="cpu", dtype="float32", kv_cache_dtype="fp8") as llm:
            return llm.generate(PROMPTS[1], SamplingParams(max_tokens=4, temperature=0, logprobs=5))[0].outputs

    encoder_decoders.save_case(tmp_path, "bart")
    plain = run()
    rescale(tmp_path, {"q_proj": 2**-12, "k_proj": 2**12, "v_proj": 2**12, "out_proj.weight": 2**-12})
    assert run() == plain


class RoundingCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, *args, **kwargs):
        rounded = (
            (x / own).clamp(-448, 448).to(FP8).float() * own for x, own in zip((keys, values), self.scales, strict=True)
        )
        return super().update(*rounded, *args, **kwargs)


@pytest.mark.parametrize(
    ("tensors", "scales"),
    [
        ({"k_scale": [0.003], "v_scale": [0.005]}, (0.003, 0.005)),
        ({"k_proj.k_scale": 0.003, "v_proj.v_scale": 0.005}, (0.003, 0.005)),
        ({"k_proj.output_scale": 0.003, "v_proj.output_scale": 0.005}, (0.003, 0.005)),
        ({"k_scale": [[[0.003]], [[0.001]]], "v_scale": [[[0.002]], [[0.005]]]}, (0.003, 0.005)),
        ({"kv_scale": 0.004}, (0.004, 0.004)),
    ],
    ids=["llm-compressor", "ModelOpt", "Quark", "by head", "AutoFP8"],
)
def test_a_checkpoints_scales_are_used(tmp_path, tensors, scales):
    """These are so small that they clip, so that no other scale could give the same."""
    model = load(save_llama(tmp_path, num_hidden_layers=1))
    with edited_weights(tmp_path) as stored:
        stored |= {f"model.layers.0.self_attn.{name}": torch.tensor(value) for name, value in tensors.items()}
    [output] = generate(tmp_path, PROMPTS[1:2], logits=True, kv_cache_dtype="fp8")
    expected = model(torch.tensor(PROMPTS[1:2]), cache=RoundingCache(scales)).logits[0]
    torch.testing.assert_close(output.context_logits, expected, atol=3e-3, rtol=0)
    assert (expected - model(torch.tensor(PROMPTS[1:2])).logits[0]).abs().max() > 0.5

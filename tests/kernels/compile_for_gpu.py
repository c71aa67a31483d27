"""Compiles a whole step's Triton kernels without a GPU, and prints the shared memory that each needs.

Usage: python -m tests.kernels.compile_for_gpu COMPUTE_CAPABILITY DTYPE
"""

import sys
from types import SimpleNamespace

import msgspec
import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from headlong.kernels.cuda import CudaKernels, card
from headlong.kernels.data import ExpertMLPs, Routes
from headlong.kernels.weights import QuantFormat
from headlong.layers.weights import Weights
from headlong.loader.checkpoint import DummyWeights
from headlong.models.base import FINAL, Lengths
from headlong.models.deepseek_v3 import DeepseekV3
from headlong.models.gemma2 import Gemma2
from headlong.models.gemma4 import Gemma4
from headlong.models.gpt_oss import GptOss
from headlong.models.learned.eagle import Eagle, EagleConfig
from headlong.models.llama import Llama
from headlong.models.qwen3 import Qwen3
from headlong.models.qwen3_5 import Qwen35
from headlong.models.t5 import T5
from headlong.runner.model_runner import ModelRunner
from headlong.runner.replay import Eager
from headlong.runner.sizing import _tables
from headlong.runner.stage import _Features
from headlong.types.limits import Limits

# Of the cards that run these kernels, the RTX 3090 has the least shared memory.
CARDS = {"90": card.H100, "86": card.Card(8, False, 82, 99 << 10)}
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    Llama: _LLAMA,
    Qwen3: _LLAMA | {"head_dim": 128},  # which adds only the norms on queries and keys
    Qwen35: _LLAMA | {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 4},
    Gemma2: {"sliding_window": 1024},
    Gemma4: _LLAMA
    | {"num_attention_heads": 16, "num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_kv_shared_layers": 1},
    GptOss: {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_local_experts": 32}
    | {"num_hidden_layers": 1},
    T5: {"d_model": 768, "d_kv": 64, "d_ff": 2048, "num_layers": 1, "num_heads": 12},
    DeepseekV3: {
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "num_attention_heads": 128,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
    },
}


def main(capability, dtype):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    launch, card.ASSUMED = JITFunction.run, CARDS[capability]

    def compile_only(function, *args, warmup, **options):
        print(function.__name__, launch(function, *args, warmup=True, **options).metadata.shared)

    JITFunction.run = compile_only

    kernels = CudaKernels(getattr(torch, dtype), "meta")
    source = DummyWeights(kernels.dtype, torch.device("cpu"))  # the weights are declared, and never filled
    limits = Limits(
        max_model_len=2048,
        max_num_seqs=256,
        max_num_batched_tokens=512,
        max_logit_rows=256,
        num_pages=64,
        page_size=64,
        max_draft_nodes=64,
        max_loras=8,
        max_lora_rank=64,
    )
    for family, settings in MODELS.items():
        raw = {"vocab_size": 128_256, "num_hidden_layers": 1} | settings
        config = msgspec.convert(family.config_type.normalize(raw), family.config_type)
        model = family(config, Weights(source, kernels), Lengths(2048, 2048))
        own = replace(limits, tables=_tables(model, limits, kernels.dtype), max_source_len=config.source_length(512))
        runner = ModelRunner(model, Eager(), own, kernels.dtype)
        runner.run_largest_step()
        runner._run_model(16, _Features(chunks=True, drafts=True))
    kernels.copy_pages(runner.cache.pages, runner._state.copies)
    compile_options(kernels, source, limits)


def compile_options(plain, source, limits):
    """What a model runs only if asked to: quantized weights, an FP8 cache, the same bits, and a learned drafter."""
    has_fp8 = card.ASSUMED.has_fp8
    for quantization in (None, "int8", "int4", *["fp8"] * has_fp8):
        matrix = plain.pack(torch.empty(4096, 4096, device="meta"), quantization)
        for rows in (1, 16, 64, 128):
            plain.linear(plain.allocate(rows, 4096), matrix)
    for kind in ("nvfp4", "Q5_K"):  # between them a table, a second plane, minimums and both kinds of factor
        matrix = plain.allocate_matrix(4096, range(4096), QuantFormat(kind))
        for rows in (1, 16, 128):
            plain.linear(plain.allocate(rows, 4096), matrix)
    stacks = (plain.allocate_matrix(size, range(2880), QuantFormat("mxfp4"), (32,)) for size in (5760, 2880))
    experts = ExpertMLPs(*stacks)
    for rows in (1, 512):
        routes = Routes(plain.allocate(rows, 4, torch.int32), plain.allocate(rows, 4, torch.float32))
        plain.run_experts(plain.allocate(rows, 2880), routes, experts)
    kernels = CudaKernels(plain.dtype, "meta", batch_invariant=True)
    raw = {"vocab_size": 32_000, "num_hidden_layers": 1}
    config = msgspec.convert(EagleConfig.normalize(raw | MODELS[Llama]), EagleConfig)
    model = Llama(config, Weights(source, kernels), Lengths(2048, 2048))
    model.aux_layers, head = (FINAL,), Eagle(config, Weights(source, kernels), model)
    runner = ModelRunner(model, Eager(), limits, torch.float8_e4m3fn if has_fp8 else kernels.dtype, drafter=head)
    runner._run_model(512, _Features(chunks=True, drafts=True))
    runner._drafting.run_largest()


if __name__ == "__main__":
    main(*sys.argv[1:])

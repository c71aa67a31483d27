"""Compiles a whole step's Triton kernels without a GPU, and prints the shared memory that each needs.

Usage: python -m tests.kernels.compile_for_gpu COMPUTE_CAPABILITY DTYPE
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from headlong.execution.replay import Eager
from headlong.kernels.cuda import CudaKernels
from headlong.layers.rotary import DefaultRope
from headlong.layers.weights import Weights
from headlong.models.llama import Llama, LlamaConfig
from headlong.runner.runner import Runner
from headlong.types.steps import Limits


def main(capability, dtype):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    launch = JITFunction.run

    def compile_only(function, *args, warmup, **options):
        print(function.__name__, launch(function, *args, warmup=True, **options).metadata.shared)

    JITFunction.run = compile_only

    kernels = CudaKernels(getattr(torch, dtype), "meta")
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=1,
        num_attention_heads=32,
        num_key_value_heads=8,
        rope_parameters=DefaultRope(),
    )
    source = SimpleNamespace(read=lambda name, shape: torch.empty(shape, device="meta"))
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
    Runner(Llama(config, Weights(source, kernels), 2048), kernels, Eager(), limits, kernels.dtype).run_largest_step()


if __name__ == "__main__":
    main(*sys.argv[1:])

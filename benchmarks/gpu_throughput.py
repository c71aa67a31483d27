"""Measures Headlong or vLLM on a GPU, with random bfloat16 weights in the shape of Llama 3.1 8B or Llama 3.2 1B.

  batch_N        output tokens/s for N requests of 128 tokens in and 256 out; the median of 3 runs
  prefill_8192   prompt tokens/s for one prompt of 8,192; the median of 3 runs
  mixed          output tokens/s for 256 requests of 100 to 1,024 tokens each way; one run
  top_p_64       as batch_64, sampling at a temperature of 0.8 with a top-p of 0.9
  adapters_64    as batch_64, with the requests spread over 8 LoRA adapters of rank 16 on all seven projections
  start_s        seconds from before importing torch to the first token

Prefix caching is off, and by default so is speculation, which the repetitive output of random weights would flatter.
The last line holds all figures as JSON.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from timing import time_batch
from vllm_peer import Vllm

from headlong import LLM, LoRA

LLAMA_3 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "bos_token_id": 128_000,
    "eos_token_id": 128_001,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
SHAPES = {
    "8b": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336, "tie_word_embeddings": False},
    "1b": {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
}
SHARED_OPTIONS = {"load_format": "dummy", "max_model_len": 8448, "enable_prefix_caching": False}
OPTIONS = SHARED_OPTIONS | {"device": "cuda", "speculate": "off"}


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # (in, out) for each request
    runs: int = 3
    counts_prompts: bool = False
    sampling: Mapping[str, float] = {}
    adapters: int = 0


def mixed_lengths() -> list[tuple[int, int]]:
    draw = random.Random(0)
    return [(draw.randint(100, 1024), draw.randint(100, 1024)) for _ in range(256)]


WORKLOADS = {
    **{f"batch_{size}": Workload([(128, 256)] * size) for size in (1, 16, 64, 256)},
    "top_p_64": Workload([(128, 256)] * 64, sampling={"temperature": 0.8, "top_p": 0.9}),
    "adapters_64": Workload([(128, 256)] * 64, adapters=8),
    "prefill_8192": Workload([(8192, 1)], counts_prompts=True),
    "mixed": Workload(mixed_lengths(), runs=1),
}


def cache_adapter(llm: LLM, task_id: int) -> LoRA:
    """Runs a random adapter once, after which its task id is enough."""
    import torch  # not before the start is timed

    tensors = {}
    for target in llm.info.model.targets:
        tensors[f"{target.name}.lora_A.weight"] = torch.randn(16, target.in_features) / 100
        tensors[f"{target.name}.lora_B.weight"] = torch.randn(target.out_features, 16) / 100
    time_batch(llm, [[0]], [1], [LoRA(task_id, tensors, {"r": 16})])
    return LoRA(task_id)


def tokens_per_s(llm: LLM | Vllm, workload: Workload, draw: random.Random) -> float:
    input_lens, output_lens = zip(*workload.lengths, strict=True)
    if isinstance(llm, Vllm):
        run = llm.time_batch
    else:
        run = partial(time_batch, llm, loras=[cache_adapter(llm, task_id) for task_id in range(workload.adapters)])
    seconds = median(
        run([draw.choices(range(10_000), k=length) for length in input_lens], output_lens, **workload.sampling)
        for _ in range(workload.runs)
    )
    return sum(input_lens if workload.counts_prompts else output_lens) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME")
    parser.add_argument("--quantization", choices=["fp8", "int8", "int4"])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--speculate", choices=["off", "auto"], default="off")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--vllm", type=Path, metavar="DIR", help="measures the vLLM that is in this folder instead")
    args = parser.parse_args()
    options = {name: getattr(args, name) for name in ("quantization", "kv_cache_dtype")}
    ours = {name: getattr(args, name) for name in ("speculate", "deterministic")}
    workloads = args.workloads or [name for name, own in WORKLOADS.items() if not (args.vllm and own.adapters)]
    if args.vllm and (args.speculate != "off" or args.deterministic or "adapters_64" in workloads):
        parser.error("vLLM is measured without speculation, determinism or adapters")

    draw = random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3 | SHAPES[args.shape]))
        began = time.perf_counter()
        with (
            Vllm(args.vllm, folder, **SHARED_OPTIONS | options)
            if args.vllm
            else LLM(folder, **OPTIONS | options | ours)
        ) as llm:
            tokens_per_s(llm, Workload([(128, 1)], runs=1), draw)
            figures = {"start_s": round(time.perf_counter() - began, 1)}
            for name in workloads:
                figures[name] = round(tokens_per_s(llm, WORKLOADS[name], draw))
                print(f"{name:14}{figures[name]:>9,} tokens/s", flush=True)
    engine = {"engine": llm.name} if args.vllm else {"engine": "Headlong", "hardware": llm.info.hardware, **ours}
    print(json.dumps({**engine, "shape": args.shape, **options, **figures}))


if __name__ == "__main__":
    main()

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

import json
import random
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from common import make_parser, model_folder, random_prompts
from llama import CONFIGS, OPTIONS, SHARED_OPTIONS
from timing import run_batch, time_batch
from vllm_peer import Vllm

from headlong import LLM, LoRA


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


def sampled(name: str) -> Workload:
    """At a temperature of 1, so that requests differ."""
    return WORKLOADS[name]._replace(sampling={"temperature": 1})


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
        run = llm.run_batch
    else:
        run = partial(run_batch, llm, loras=[cache_adapter(llm, task_id) for task_id in range(workload.adapters)])
    seconds = median(
        run([random_prompts(draw, 1, length)[0] for length in input_lens], output_lens, **workload.sampling)[0]
        for _ in range(workload.runs)
    )
    return sum(input_lens if workload.counts_prompts else output_lens) / seconds


def warm_up(llm: LLM | Vllm, draw: random.Random) -> None:
    """Runs steps of every size at a temperature of 1, as an engine may compile a kernel when it first needs it."""
    lengths = [(prompt, output // 8) for prompt, output in mixed_lengths()]
    tokens_per_s(llm, sampled("mixed")._replace(lengths=lengths), draw)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("shape", choices=CONFIGS)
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
    with model_folder(CONFIGS[args.shape]) as folder:
        began = time.perf_counter()
        with (
            Vllm(args.vllm, str(folder), **SHARED_OPTIONS | options)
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

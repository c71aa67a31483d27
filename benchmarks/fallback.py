"""Measures a Llama through the fallback (model_impl="transformers") beside the native family, on either device.

  decode    output tokens/s for a batch of short prompts, without their prefill
  prefill   prompt tokens/s for the same batch with prompts of 256 tokens

The weights are random, in the shape of SmolLM2-135M on a CPU and of Llama 3.1 8B on a GPU, unless --model names others.
Both engines are loaded at once, and are measured in turn. The last line holds all figures as JSON.
"""

import contextlib
import json
import random
import time
from functools import partial
from statistics import median

from common import interleave, make_parser, model_folder, random_prompts, spread
from llama import CONFIGS
from timing import run_batch

from headlong import LLM

SHAPES = CONFIGS | {
    "135m": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 49_152,
        "max_position_embeddings": 8192,
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    }
}
LENGTH = 512  # the most tokens in a sequence


def decode(llm: LLM, draw: random.Random, batch: int, tokens: int) -> float:
    prompts = random_prompts(draw, batch, 16)
    first, whole = (run_batch(llm, prompts, [count] * batch)[0] for count in (1, 1 + tokens))
    return batch * tokens / (whole - first)


def prefill(llm: LLM, draw: random.Random, batch: int) -> float:
    return batch * 256 / run_batch(llm, random_prompts(draw, batch, 256), [1] * batch)[0]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--model", help=f"a Llama's folder or Hugging Face id, or a shape: {', '.join(SHAPES)}")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args, draw = parser.parse_args(), random.Random(1)
    on_cpu = args.device == "cpu"
    name = args.model or ("135m" if on_cpu else "8b")
    options = {
        "device": args.device,
        "load_format": "dummy" if name in SHAPES else "auto",
        "max_model_len": LENGTH,
        "max_num_seqs": args.batch,
        "kv_cache_tokens": args.batch * LENGTH,
        "enable_prefix_caching": False,
        "speculate": "off",
        "numa_shards": 1,
    }
    figures: dict[str, object] = {"model": name, "batch": args.batch}
    with contextlib.ExitStack() as stack:
        model, engines = stack.enter_context(model_folder(SHAPES[name])) if name in SHAPES else name, []
        for impl in ("native", "transformers"):
            began = time.monotonic()
            engines.append(stack.enter_context(LLM(model, model_impl=impl, **options)))
            figures[f"start_{impl}_s"] = round(time.monotonic() - began, 1)
        figures["hardware"] = engines[0].info.hardware
        workloads = {"decode": partial(decode, tokens=64 if on_cpu else 256), "prefill": prefill}
        for workload, measure in workloads.items():
            runs = [partial(measure, llm, draw, args.batch) for llm in engines]
            interleave(*runs, 1)  # to warm up
            native, fallback, ratios = interleave(*runs, args.rounds, swap=True)
            print(f"{workload:8} native {spread(native, 0)}, fallback {spread(fallback, 0)}: {spread(ratios, 2)}")
            medians = (round(median(values), 3) for values in (native, fallback, ratios))
            figures[workload] = dict(zip(("native", "fallback", "ratio"), medians, strict=True))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

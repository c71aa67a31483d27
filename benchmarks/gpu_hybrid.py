"""Measures Headlong or vLLM on a GPU, with random bfloat16 weights in the shape of Qwen3.5-9B.

  batch_N, mixed, prefill_8192   as in gpu_throughput.py
  agents     output tokens/s for 64 conversations that share 4,000 tokens, over 6 turns of 300 in and 100 out
  verify_8   the time of a step with a tree of 8 draft tokens, over that of a plain step; not for vLLM

Requests sample at a temperature of 1. Prefix caching is on, which only `agents` gains from.
The last line holds all figures as JSON.
"""

import json
import random
from functools import partial
from pathlib import Path

from common import make_parser, model_folder, random_prompts
from gpu_speculation import time_steps
from gpu_throughput import sampled, tokens_per_s, warm_up
from timing import run_batch
from vllm_peer import Vllm

from headlong import LLM

TEXT_CONFIG = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
CONFIG = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "dtype": "bfloat16",
    "text_config": TEXT_CONFIG,
    "vision_config": {"out_hidden_size": 4096},
}
OPTIONS = {"load_format": "dummy", "max_model_len": 8448, "max_num_seqs": 256, "enable_prefix_caching": True}
OPTIONS |= {"language_model_only": True}
WINDOW = (3, 4, 0)  # lookahead with no guesses: a tree of 8 nodes in every step, less those that coincide


def agents(llm: LLM | Vllm, draw: random.Random) -> float:
    run = llm.run_batch if isinstance(llm, Vllm) else partial(run_batch, llm)
    histories, total = random_prompts(draw, 1, 4000) * 64, 0.0
    for _ in range(6):
        histories = [old + new for old, new in zip(histories, random_prompts(draw, 64, 300), strict=True)]
        seconds, outputs = run(histories, [100] * 64, temperature=1)
        histories, total = [old + new for old, new in zip(histories, outputs, strict=True)], total + seconds
    return 6 * 64 * 100 / total


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--vllm", type=Path, metavar="DIR", help="measures the vLLM that is in this folder instead")
    args, draw, figures = parser.parse_args(), random.Random(1), dict[str, object]()

    with model_folder(CONFIG) as folder:
        with (
            Vllm(args.vllm, str(folder), gdn_prefill_backend="triton", **OPTIONS)
            if args.vllm
            else LLM(folder, device="cuda", speculate="off", **OPTIONS)
        ) as llm:
            figures |= {"engine": llm.name} if args.vllm else {"engine": "Headlong", "hardware": llm.info.hardware}
            warm_up(llm, draw)
            for name in ("batch_1", "batch_64", "prefill_8192", "mixed", "agents"):
                figures[name] = round(agents(llm, draw) if name == "agents" else tokens_per_s(llm, sampled(name), draw))
                print(f"{name:14}{figures[name]:>9,} tokens/s", flush=True)
        if not args.vllm:
            with LLM(folder, device="cuda", speculate="lookahead", num_speculative_tokens=8, **OPTIONS) as llm:
                plain, tree = time_steps(llm, draw, speculate="off"), time_steps(llm, draw, lookahead_config=WINDOW)
            figures |= {"plain_step": plain, "tree_step": tree, "verify_8": round(tree["ms"] / plain["ms"], 3)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

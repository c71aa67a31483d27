"""Measures Headlong or vLLM on a GPU, with random weights in the shape of gpt-oss-20b (MXFP4) or Gemma 4 26B-A4B.

The workloads are those of gpu_throughput.py. The first run writes a checkpoint to FOLDER (14 or 51 GB), and later runs
read it, so that both engines route alike. Requests sample at a temperature of 1, and so spread over the experts.
The last line holds all figures as JSON.
"""

import json
import multiprocessing
import random
from pathlib import Path
from typing import Any

import torch
from common import make_parser, write_config
from gpu_throughput import sampled, tokens_per_s, warm_up
from safetensors.torch import save_file
from vllm_peer import Vllm

from headlong import LLM

_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 131_072, "bos_token_id": 1, "eos_token_id": 2}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_FULL_HEADS = {"global_head_dim": 512, "num_global_key_value_heads": 2}
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": _COMMON
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "tie_word_embeddings": False,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "rope_parameters": _YARN | {"rope_theta": 150_000.0, "beta_fast": 32.0, "beta_slow": 1.0},
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    },
    "gemma-4-26b-a4b": _COMMON
    | _FULL_HEADS
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 262_144,
        "tie_word_embeddings": True,
        "final_logit_softcapping": 30.0,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
        "sliding_window": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "attention_k_eq_v": True,
        "per_layer_config": None,  # or transformers would hide the sizes of the full layers' heads from vLLM
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
}
OPTIONS = {"max_model_len": 8448, "max_num_seqs": 256, "enable_prefix_caching": False}
# vLLM's default for Gemma 4 is FlashAttention 4, which needs CUTLASS's DSL. Triton's is its choice without that.
VLLM_OPTIONS = {"gemma-4-26b-a4b": {"hf_overrides": _FULL_HEADS, "attention_backend": "TRITON_ATTN"}}


def normal(*shape: int, deviation: float = 0.02) -> torch.Tensor:
    return (torch.randn(shape) * deviation).bfloat16()


def experts(count: int, first: torch.Tensor) -> torch.Tensor:
    """Each is the first with its outputs rotated, which is much quicker than drawing them all."""
    return torch.stack([first.roll(2 * expert, 0) for expert in range(count)])


def gpt_oss_layer(config: dict[str, Any]) -> dict[str, torch.Tensor]:
    hidden, width, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    queries, keys = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    tensors = {f"{name}_layernorm.weight": torch.ones(hidden).bfloat16() for name in ("input", "post_attention")}
    tensors["self_attn.sinks"] = normal(config["num_attention_heads"])
    for name, shape in {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.router": (count, hidden),
    }.items():
        tensors[f"{name}.weight"] = normal(*shape, deviation=0.002 if "o_proj" in name else 0.02)
        tensors[f"{name}.bias"] = normal(shape[0], deviation=0.002)
    for name, outputs, inputs, exponent in ("gate_up", 2 * width, hidden, 119), ("down", hidden, width, 116):
        stem, blocks = f"mlp.experts.{name}_proj", (outputs, inputs // 32)
        tensors[f"{stem}_blocks"] = experts(count, torch.randint(256, (*blocks, 16), dtype=torch.uint8))
        tensors[f"{stem}_scales"] = experts(count, torch.randint(exponent, exponent + 2, blocks, dtype=torch.uint8))
        tensors[f"{stem}_bias"] = normal(count, outputs, deviation=0.002)
    return tensors


def gemma_layer(config: dict[str, Any], *, slides: bool) -> dict[str, torch.Tensor]:
    hidden, width, count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    dim, shared = (config["head_dim"], config["num_key_value_heads"]) if slides else _FULL_HEADS.values()
    queries, dense = config["num_attention_heads"] * dim, config["intermediate_size"]
    norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    ones = {f"{name}_layernorm.weight": hidden for name in norms}
    ones |= {f"{name}.weight": hidden for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1")}
    ones |= {"post_feedforward_layernorm_2.weight": hidden, "self_attn.q_norm.weight": dim}
    ones |= {"layer_scalar": 1, "router.scale": hidden, "router.per_expert_scale": count}
    shapes = {f"self_attn.{name}_proj": (shared * dim, hidden) for name in ("kv" if slides else "k")}
    shapes |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    shapes |= {"mlp.gate_proj": (dense, hidden), "mlp.up_proj": (dense, hidden), "mlp.down_proj": (hidden, dense)}
    return {
        **{name: torch.ones(size).bfloat16() for name, size in ones.items()},
        **{f"{name}.weight": normal(*shape) for name, shape in shapes.items()},
        "self_attn.k_norm.weight": torch.full((dim,), dim**-0.5).bfloat16(),  # this family does not scale its scores
        "router.proj.weight": normal(count, hidden, deviation=1.0),
        "experts.gate_up_proj": experts(count, normal(2 * width, hidden)),
        "experts.down_proj": experts(count, normal(hidden, width)),
    }


def write_shard(folder: Path, config: dict[str, Any], layer: int) -> dict[str, str]:
    """Layer -1 is all but the layers. Embeddings outweigh the layers' outputs, so each token has its own experts."""
    torch.set_num_threads(1)
    torch.manual_seed(layer + 1)
    if layer < 0:
        table = config["vocab_size"], config["hidden_size"]
        tensors = {"model.embed_tokens.weight": normal(*table, deviation=1.0)}
        tensors["model.norm.weight"] = torch.ones(table[1]).bfloat16()
        tensors |= {} if config["tie_word_embeddings"] else {"lm_head.weight": normal(*table)}
    else:
        slides = config["layer_types"][layer] == "sliding_attention"
        own = gpt_oss_layer(config) if config["model_type"] == "gpt_oss" else gemma_layer(config, slides=slides)
        tensors = {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    save_file(tensors, folder / (file := f"model-{layer + 1:05}.safetensors"), {"format": "pt"})
    return dict.fromkeys(tensors, file)


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    with multiprocessing.Pool(min(8, multiprocessing.cpu_count())) as pool:
        layers = range(-1, config["num_hidden_layers"])
        shards = pool.starmap(write_shard, [(folder, config, layer) for layer in layers], 1)
    index = {"metadata": {}, "weight_map": {name: file for shard in shards for name, file in shard.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write_config(folder, config)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vllm", type=Path, metavar="DIR", help="measures the vLLM that is in this folder instead")
    args, draw = parser.parse_args(), random.Random(1)
    if not (args.folder / "config.json").exists():
        write_checkpoint(args.folder, CONFIGS[args.shape])
    with (
        Vllm(args.vllm, str(args.folder), **OPTIONS | VLLM_OPTIONS.get(args.shape, {}))
        if args.vllm
        else LLM(args.folder, device="cuda", speculate="off", **OPTIONS)
    ) as llm:
        figures = {"engine": llm.name} if args.vllm else {"engine": "Headlong", "hardware": llm.info.hardware}
        warm_up(llm, draw)
        for name in ("batch_1", "prefill_8192", "mixed"):
            figures[name] = round(tokens_per_s(llm, sampled(name), draw))
            print(f"{name:14}{figures[name]:>9,} tokens/s", flush=True)
    print(json.dumps({"shape": args.shape, **figures}))


if __name__ == "__main__":
    main()

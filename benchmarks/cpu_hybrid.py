"""Compares Headlong with llama.cpp on this CPU, in tokens/s on an eighth of Qwen3.5-9B, with random weights in Q4_K_M.

An eighth is 4 of its 32 layers and as much of its vocabulary, so that the head keeps its share of a step. The workloads
and the method are those of cpu_vs_llama_cpp.py. DIR is a llama.cpp build folder, with llama-bench and llama-quantize in
bin/. The first run has the latter write the file that both engines read there. The last line holds all medians as JSON.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from common import make_parser
from cpu_vs_llama_cpp import compare
from tokenizers.pre_tokenizers import ByteLevel

from headlong import LLM
from headlong.runner.machine import usable_cores

LAYERS, VOCAB, HIDDEN, WIDTH = 4, 31_040, 4096, 12_288
SETTINGS = {
    "block_count": LAYERS,
    "context_length": 8192,
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDTH,
    "full_attention_interval": 4,
    "attention.head_count": 16,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
_MLP = {"ffn_gate": (WIDTH, HIDDEN), "ffn_up": (WIDTH, HIDDEN), "ffn_down": (HIDDEN, WIDTH)}
_MLP |= {"attn_norm": (HIDDEN,), "post_attention_norm": (HIDDEN,)}
_DELTA = {"attn_qkv": (8192, HIDDEN), "attn_gate": (4096, HIDDEN), "ssm_out": (HIDDEN, 4096), "ssm_norm": (128,)}
_DELTA |= {"ssm_alpha": (32, HIDDEN), "ssm_beta": (32, HIDDEN), "ssm_conv1d": (8192, 4)}
_ATTENTION = {"attn_q": (8192, HIDDEN), "attn_k": (1024, HIDDEN), "attn_v": (1024, HIDDEN)}
_ATTENTION |= {"attn_output": (HIDDEN, 4096), "attn_q_norm": (256,), "attn_k_norm": (256,)}


def write_floats(path: Path) -> None:
    writer, draw = gguf.GGUFWriter(path, "qwen35"), np.random.default_rng(0)
    for key, value in SETTINGS.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(ByteLevel.alphabet()) + [f"a{number}" for number in range(VOCAB - 256)])
    writer.add_token_merges(["a 0"])

    shapes = {"token_embd": (VOCAB, HIDDEN), "output": (VOCAB, HIDDEN), "output_norm": (HIDDEN,)}
    for layer in range(LAYERS):
        mixer = _ATTENTION if layer % 4 == 3 else _DELTA
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in (mixer | _MLP).items()}
        if mixer is _DELTA:
            writer.add_tensor(f"blk.{layer}.ssm_a", np.full(32, -0.1, np.float32))
            writer.add_tensor(f"blk.{layer}.ssm_dt.bias", np.zeros(32, np.float32))
    for name, shape in shapes.items():
        values = np.ones(shape, np.float32) if "norm" in name else draw.standard_normal(shape, np.float32) / 50
        writer.add_tensor(f"{name}.weight", values if "norm" in name or "conv" in name else values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    if not (file := args.folder / "Qwen3.5-9B-eighth-Q4_K_M.gguf").exists():
        with tempfile.TemporaryDirectory(dir=args.folder) as work:
            write_floats(floats := Path(work, "floats.gguf"))
            command = [args.folder / "bin/llama-quantize", floats, Path(work, file.name), "Q4_K_M"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            Path(work, file.name).rename(file)
    with LLM(file, device="cpu", speculate="off", threads=args.threads) as llm:
        print(json.dumps(compare(llm, file, ["decode", "prompt"], args.rounds, args.threads)))


if __name__ == "__main__":
    main()

"""Compares Headlong with llama.cpp on this CPU, in tokens/s on SmolLM2-360M-Instruct.

Workloads: decode is 64 tokens for one request, prompt is one prompt of 512, and batch is 16 tokens for each of 16
requests. Both engines get the same threads, with no speculation or prefix reuse. Headlong's times include scheduling
and sampling, which llama.cpp's tools leave out. A shared machine's speed drifts, so the engines alternate, and the
figure to trust is the median of the rounds' ratios. The last line holds those as JSON.

DIR is a llama.cpp build folder with two converted models in it:

  bin/llama-bench, bin/llama-batched-bench   CMake targets of a Release build with GGML_NATIVE=ON. A generic
                                             binary may lack this CPU's instructions, and is no fair peer.
  SmolLM2-360M-Instruct-F16.gguf             from the model's folder, by convert_hf_to_gguf.py --outtype f16
  SmolLM2-360M-Instruct-Q8_0.gguf            from that file, by llama-quantize
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from timing import time_batch

from headlong import LLM
from headlong.runner.machine import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DECODE_TOKENS = 64
PROMPT_TOKENS = 512
BATCH_REQUESTS = 16
BATCH_TOKENS = 16


class Format(NamedTuple):
    gguf_type: str
    quantization: str | None


class Speeds(NamedTuple):
    decode: float
    prompt: float
    batch: float


FORMATS = {"16bit": Format("F16", None), "int8": Format("Q8_0", "int8")}


def measure_llama_cpp(folder: Path, format: Format, threads: int) -> Speeds:
    common = ["-m", folder / f"{Path(MODEL).name}-{format.gguf_type}.gguf", "-t", threads]
    single = ["-p", PROMPT_TOKENS, "-n", DECODE_TOKENS, "-r", 1, "-o", "jsonl"]
    batched = ["-tb", threads, "-c", 4096, "-npp", 4, "-ntg", BATCH_TOKENS, "-npl", BATCH_REQUESTS]
    prompt, decode = run_tool(folder / "bin/llama-bench", [*common, *single], "avg_ts")
    [batch] = run_tool(folder / "bin/llama-batched-bench", [*common, *batched, "--output-format", "jsonl"], "speed_tg")
    return Speeds(decode, prompt, batch)


def run_tool(tool: Path, arguments: list[Any], key: str) -> list[float]:
    """The value of `key` in each JSON row, which these tools print among their logs, on either stream."""
    if not tool.exists():
        sys.exit(f"{tool} is missing; --help says what the folder must hold")
    done = subprocess.run([tool, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    lines = [*done.stdout.splitlines(), *done.stderr.splitlines()]
    if done.returncode:
        sys.exit("\n".join([f"{tool} failed with status {done.returncode}:", *lines[-5:]]))
    return [json.loads(line[line.find("{") :])[key] for line in lines if f'"{key}"' in line]


def measure_headlong(format: Format, threads: int) -> Speeds:
    draw = random.Random(0)
    options = {"quantization": format.quantization, "threads": threads}
    with LLM(MODEL, device="cpu", speculate="off", enable_prefix_caching=False, **options) as llm:

        def seconds(requests: int, input_len: int, output_len: int) -> float:
            prompts = [draw.choices(range(100, 40_000), k=input_len) for _ in range(requests)]
            return time_batch(llm, prompts, [output_len] * requests)

        seconds(BATCH_REQUESTS, 4, 4)  # two warm-ups, as llama.cpp's tools have theirs
        seconds(1, PROMPT_TOKENS, 4)
        return Speeds(
            decode=DECODE_TOKENS / seconds(1, 1, DECODE_TOKENS),
            prompt=PROMPT_TOKENS / seconds(1, PROMPT_TOKENS, 1),
            batch=BATCH_REQUESTS * BATCH_TOKENS / seconds(BATCH_REQUESTS, 1, BATCH_TOKENS),
        )


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    summary = {}
    for name in args.formats:
        peer_rounds, our_rounds = [], []
        for _ in range(args.rounds):
            peer_rounds.append(measure_llama_cpp(args.folder, FORMATS[name], args.threads))
            our_rounds.append(measure_headlong(FORMATS[name], args.threads))
        print(f"{name:10}{'llama.cpp':26}{'Headlong':26}ratio")
        for index, workload in enumerate(Speeds._fields):
            peer, ours = [speeds[index] for speeds in peer_rounds], [speeds[index] for speeds in our_rounds]
            ratios = [our_speed / peer_speed for our_speed, peer_speed in zip(ours, peer, strict=True)]
            summary[f"{name} {workload}"] = round(median(ratios), 2)
            print(f"  {workload:8}{spread(peer, 1):26}{spread(ours, 1):26}{spread(ratios, 2)}", flush=True)
    print(json.dumps(summary))


if __name__ == "__main__":
    main()

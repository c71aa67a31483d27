"""Compares Headlong with llama.cpp on this CPU, in tokens/s on SmolLM2-360M-Instruct.

  decode   64 tokens for one request
  prompt   one prompt of 512
  batch    16 tokens for each of 16 requests
  long     64 tokens for one request after 4,096 others, which are not timed

Both engines get the same threads, with no speculation, and nothing that is timed reuses a prefix. Headlong's times
include scheduling and sampling, which llama.cpp's tools leave out. A shared machine's speed drifts, so the engines
alternate, and the figure to trust is the median of the rounds' ratios. The last line holds all medians as JSON.
"""

import json
import random
from functools import partial
from pathlib import Path
from statistics import median

from common import interleave, make_parser, spread
from llama_cpp import FOLDER_HELP, FORMATS, figures, run_tool
from timing import decoding_speed, time_batch

from headlong import LLM
from headlong.runner.machine import usable_cores

DECODE_TOKENS, PROMPT_TOKENS, LONG_CONTEXT = 64, 512, 4096
BATCH_REQUESTS, BATCH_TOKENS = 16, 16
TOKENS = range(100, 30_000)
WORKLOADS = ["decode", "prompt", "batch", "long"]


def measure_llama_cpp(file: Path, workload: str, threads: int) -> float:
    if workload == "batch":
        sizes = "-c", 4096, "-npp", 4, "-ntg", BATCH_TOKENS, "-npl", BATCH_REQUESTS, "--output-format", "jsonl"
        return figures(run_tool("llama-batched-bench", file, "-t", threads, "-tb", threads, *sizes), "speed_tg")[0]
    counts = ("-p", PROMPT_TOKENS, "-n", 0) if workload == "prompt" else ("-p", 0, "-n", DECODE_TOKENS)
    depth = ("-d", LONG_CONTEXT, "-fa", 0) if workload == "long" else ()  # its flash attention is slower only there
    rest = *depth, "-t", threads, "-r", 1, "-o", "jsonl"
    return figures(run_tool("llama-bench", file, *counts, *rest), "avg_ts")[0]


def measure_headlong(llm: LLM, workload: str) -> float:
    if workload == "long":  # the same context each time, so that it is computed once
        return decoding_speed(llm, [random.Random(0).choices(TOKENS, k=LONG_CONTEXT)], DECODE_TOKENS + 1)
    requests, input_len, output_len = {
        "decode": (1, 1, DECODE_TOKENS),
        "prompt": (1, PROMPT_TOKENS, 1),
        "batch": (BATCH_REQUESTS, 1, BATCH_TOKENS),
    }[workload]
    prompts = [random.choices(TOKENS, k=input_len) for _ in range(requests)]
    return requests * max(input_len, output_len) / time_batch(llm, prompts, [output_len] * requests)


def compare(llm: LLM, file: Path, workloads: list[str], rounds: int, threads: int) -> dict[str, list[float]]:
    """For each workload, the medians of llama.cpp's speeds on `file`, of ours, and of the ratios."""
    summary = {}
    print(f"{'':10}{'llama.cpp':26}{'Headlong':26}ratio")
    for workload in workloads:
        measure_headlong(llm, workload)  # a warm-up, as llama.cpp's tools have theirs
        measure_peer = partial(measure_llama_cpp, file, workload, threads)
        peer, ours, ratios = interleave(measure_peer, partial(measure_headlong, llm, workload), rounds)
        summary[workload] = [round(median(values), 2) for values in (peer, ours, ratios)]
        print(f"  {workload:8}{spread(peer, 1):26}{spread(ours, 1):26}{spread(ratios, 2)}", flush=True)
    return summary


def main() -> None:
    parser = make_parser(__doc__ + FOLDER_HELP)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    summary = {}
    for name in args.formats:
        print(name)
        with FORMATS[name].start(args.folder, threads=args.threads) as llm:
            medians = compare(llm, FORMATS[name].file(args.folder), args.workloads, args.rounds, args.threads)
        summary |= {f"{name} {workload}": values for workload, values in medians.items()}
    print(json.dumps(summary))


if __name__ == "__main__":
    main()

"""Measures each drafter on this CPU, on SmolLM2-360M-Instruct with natural prompts and greedy decoding.

Each source and workload gets a fresh engine, so nothing has been learned beforehand. Every prompt runs on it and on an
engine without speculation, in turn, and the two must give the same tokens. Answers that loop would flatter any drafter,
and are left out. With a batch above 1, that many prompts of the workload run together, each with a prefix of its own.

  tokens/step   for a sequence, after its first token
  speed-up      in wall time from the first token to the last, over all of the workload's prompts
"""

import argparse
import itertools
from collections import Counter
from typing import Any

from prompts import WORKLOADS

from headlong import LLM, RequestOutput, SamplingParams

MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCES: dict[str, dict[str, Any]] = {
    "auto": {"speculate": "auto"},
    "suffix": {"speculate": "suffix"},
    "lookahead": {"speculate": "lookahead"},
    "draft": {"speculate": "draft", "draft_model": DRAFT_MODEL},
    "auto+draft": {"speculate": "auto", "draft_model": DRAFT_MODEL},
    "off": {"speculate": "off"},  # against itself, to show the noise
}


def loops(tokens: list[int]) -> bool:
    return any(count > 2 for count in Counter(zip(*(tokens[i:] for i in range(12)), strict=False)).values())


def decoding_seconds(outputs: list[RequestOutput]) -> float:
    return max(out.metrics.finished_time for out in outputs) - min(out.metrics.first_token_time for out in outputs)


def compare(plain: LLM, drafting: LLM, batches: list[list[str]], params: SamplingParams) -> str:
    seconds, tokens, accepted, num_looping = {plain: 0.0, drafting: 0.0}, 0, 0, 0
    for turn, texts in enumerate(batches):
        chats, before = [[{"role": "user", "content": text}] for text in texts], drafting.stats().accepted_tokens
        runs = {llm: llm.chat(chats, params, use_tqdm=False) for llm in [plain, drafting][:: 1 if turn % 2 else -1]}
        answers = [output.outputs[0].token_ids for output in runs[plain]]
        if answers != [output.outputs[0].token_ids for output in runs[drafting]]:
            raise RuntimeError("speculation changed an answer")
        if any(map(loops, answers)):
            num_looping += 1
            continue
        for llm, outputs in runs.items():
            seconds[llm] += decoding_seconds(outputs)
        tokens += sum(len(answer) - 1 for answer in answers)
        accepted += drafting.stats().accepted_tokens - before
    if not tokens:
        return "every answer loops"
    figures = f"{tokens / (tokens - accepted):11.2f}{seconds[plain] / seconds[drafting]:10.2f}"
    return figures + (f"   ({num_looping} of {len(batches)} left out)" if num_looping else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()

    options, params = (
        {"device": "cpu", "quantization": args.quantization},
        SamplingParams(max_tokens=args.max_tokens, temperature=0),
    )
    print(f"{'':24}tokens/step  speed-up")
    options["enable_prefix_caching"] = False  # the plain engine sees each prompt many times
    with LLM(MODEL, speculate="off", **options) as plain:
        plain.generate("Hello", SamplingParams(max_tokens=2))
        for source, workload in itertools.product(args.sources, args.workloads):
            texts = WORKLOADS[workload]
            numbered = [f"Task {i + 1}. {texts[i % len(texts)]}" for i in range(args.batch)]
            batches = [[text] for text in texts] if args.batch == 1 else [numbered]
            with LLM(MODEL, **options, **SOURCES[source]) as drafting:
                print(f"{source:12}{workload:12}{compare(plain, drafting, batches, params)}", flush=True)


if __name__ == "__main__":
    main()

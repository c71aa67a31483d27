"""Compares beam search with transformers' on this CPU, in float32, on SmolLM2-135M-Instruct.

Each round times one request of 64 tokens in and 64 out with EOS ignored, through each library's own `generate`, with
the same threads and no prefix caching. The two alternate, and must give the same tokens. The figure to trust is the
median of the rounds' ratios.
"""

import argparse
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from headlong import LLM, SamplingParams
from headlong.runner.machine import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper climbed the stairs each evening, trimmed the wick and wrote the weather in her log. " * 4
TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    params = SamplingParams(max_tokens=TOKENS, beam_width=args.width, ignore_eos=True)
    rounds = []
    with LLM(MODEL, device="cpu", dtype="float32", threads=args.threads, enable_prefix_caching=False) as llm:
        prompt = llm.get_tokenizer().encode(TEXT)[:TOKENS]
        for _ in range(1 + args.rounds):  # the first warms up
            began = time.perf_counter()
            theirs = peer.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, num_beams=args.width, do_sample=False)
            between = time.perf_counter()
            [ours] = llm.generate(prompt, params, use_tqdm=False)
            rounds.append((between - began, time.perf_counter() - between))
            if ours.outputs[0].token_ids != theirs[0, len(prompt) :].tolist():
                raise RuntimeError("the two searches differ")
    peer_seconds, our_seconds = (median(times) for times in zip(*rounds[1:], strict=True))
    ratios = [theirs / ours for theirs, ours in rounds[1:]]
    print(f"transformers {TOKENS / peer_seconds:.1f} tokens/s, Headlong {TOKENS / our_seconds:.1f} tokens/s")
    print(f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()

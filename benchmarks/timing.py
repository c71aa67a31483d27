"""What the benchmark scripts share."""

import time
from collections.abc import Sequence

from headlong import LLM, SamplingParams


def time_batch(llm: LLM, prompts: Sequence[list[int]], output_lens: Sequence[int]) -> float:
    """Seconds to submit these prompts together and get exactly so many greedy tokens for each."""
    params = [SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for length in output_lens]
    began = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    for result, wanted in zip(results, output_lens, strict=True):
        if (got := len(result.outputs[0].token_ids)) != wanted:
            raise RuntimeError(f"a request gave {got} tokens of {wanted}: {result.error or 'the context is too short'}")
    return seconds

"""What the benchmark scripts share."""

import time
from collections.abc import Sequence
from typing import Any

from headlong import LLM, LoRA, SamplingParams


def time_batch(
    llm: LLM, prompts: Sequence[list[int]], output_lens: Sequence[int], loras: Sequence[LoRA] = (), **sampling: Any
) -> float:
    """Seconds to submit these prompts together and get exactly so many tokens for each, by default greedily.

    The requests take the `loras` in turn.
    """
    params = [
        SamplingParams(max_tokens=length, ignore_eos=True, **{"temperature": 0} | sampling) for length in output_lens
    ]
    adapters = [loras[index % len(loras)] for index in range(len(prompts))] if loras else None
    began = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
    seconds = time.perf_counter() - began
    for result, wanted in zip(results, output_lens, strict=True):
        if (got := len(result.outputs[0].token_ids)) != wanted:
            raise RuntimeError(f"a request gave {got} tokens of {wanted}: {result.error or 'the context is too short'}")
    return seconds


def decoding_speed(llm: LLM, prompt: list[int], tokens: int) -> float:
    """Tokens a second of one greedy request, after its first."""
    [result] = llm.generate([prompt], SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0), use_tqdm=False)
    if len(result.outputs[0].token_ids) != tokens:
        raise RuntimeError(result.error or "the context is too short")
    return (tokens - 1) / (result.metrics.finished_time - result.metrics.first_token_time)

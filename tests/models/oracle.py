"""Compares the engine's greedy output with what transformers computes from the same files."""

import torch
from transformers import AutoModelForCausalLM

from headlong import LLM, SamplingParams


def generate(folder, prompts, max_tokens=12, **options):
    params = SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=20, ignore_eos=True)
    with LLM(folder, **{"device": "cpu", "dtype": "float32", "threads": 1} | options) as llm:
        return llm.generate(prompts, params)


def compare(folder, outputs):
    """Returns whether transformers would have chosen every token, and the largest gap between two log-probs."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    same_tokens, gaps = True, []
    for output in outputs:
        prompt, [completion] = output.prompt_token_ids, output.outputs
        with torch.no_grad():
            logits = model(torch.tensor([prompt + completion.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        same_tokens &= logits.argmax(-1).tolist() == completion.token_ids
        for ours, theirs in zip(completion.logprobs, logits.log_softmax(-1), strict=True):
            gaps += [entry.logprob - theirs[id].item() for id, entry in ours.items()]
    return same_tokens, torch.tensor(gaps).abs().max().item()

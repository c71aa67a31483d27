"""Compares the engine's greedy output with what transformers computes from the same files."""

import pytest
import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from headlong import LLM, ModelError, SamplingParams
from tests.tiny import random_prompt

PROMPTS = [random_prompt(length, seed=length) for length in (1, 21, 150)]
TOLERANCE = 3e-3  # between two float32 logits


def load(folder):
    """Only eager attention applies soft caps, and only eager experts take any size."""
    is_listed = type(config := AutoConfig.from_pretrained(folder)) in MODEL_FOR_CAUSAL_LM_MAPPING
    kind = AutoModelForCausalLM if is_listed else getattr(transformers, config.architectures[0])
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)


def generate(folder, prompts, max_tokens=12, *, logits=False, **options):
    wanted = {"return_context_logits": True, "return_generation_logits": True} if logits else {"logprobs": 20}
    params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **wanted)
    with LLM(folder, **{"device": "cpu", "dtype": "float32", "threads": 1} | options) as llm:
        return llm.generate(prompts, params)


def compare(folder, outputs):
    """Returns whether transformers would have chosen every token, and the largest gap between two log-probs."""
    model = load(folder)
    same_tokens, gaps = True, []
    for output in outputs:
        prompt, [completion] = output.prompt_token_ids, output.outputs
        with torch.no_grad():
            logits = model(torch.tensor([prompt + completion.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        same_tokens &= logits.argmax(-1).tolist() == completion.token_ids
        for ours, theirs in zip(completion.logprobs, logits.log_softmax(-1), strict=True):
            gaps += [entry.logprob - theirs[id].item() for id, entry in ours.items()]
    return same_tokens, torch.tensor(gaps).abs().max().item()


@torch.no_grad()
def compare_logits(model, outputs, length=0):
    """Returns whether `model` would have chosen every token, and the largest gap in each row of logits.

    `model` sees its input padded to `length`, from which some rotary scalings take their frequencies.
    """
    same_tokens, gaps = True, []
    for output in outputs:
        prompt, [completion] = output.prompt_token_ids, output.outputs
        tokens = prompt + completion.token_ids[:-1]
        logits = model(torch.tensor([tokens + [0] * (length - len(tokens))])).logits[0, : len(tokens)]
        context, generation = logits[: len(prompt)], logits[len(prompt) - 1 :]
        same_tokens &= generation.argmax(-1).tolist() == completion.token_ids
        gaps += [output.context_logits - context, completion.generation_logits - generation]
    return same_tokens, torch.cat(gaps).abs().amax(-1)


def assert_same_logits(folder, prompts=PROMPTS, *, model=None, length=0, tolerance=TOLERANCE, **options):
    """Prompts are cut into chunks that line up with neither pages nor windows. `model` is by default the folder's."""
    outputs = generate(folder, prompts, logits=True, **{"max_num_batched_tokens": 37} | options)
    same_tokens, gaps = compare_logits(model or load(folder), outputs, length)
    assert gaps.max() < tolerance
    assert same_tokens


def assert_refused(folder, *causes):
    with pytest.raises(ModelError) as refusal:
        generate(folder, [[1]], 1)
    message = str(refusal.value).replace(str(folder), "")  # which is named after the test
    assert all(cause in message for cause in causes), message
    assert "\n" not in message

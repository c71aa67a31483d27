"""A request of every kind, for the tiny models."""

import dataclasses
import re

import safetensors.torch
import torch

from headlong import LoRA, Request, SamplingParams
from tests.encoder_decoders import TIMED, UNTIMED, random_features
from tests.tiny import LLAMA, random_prompt

VOCAB, HIDDEN, WIDTH = LLAMA["vocab_size"], LLAMA["hidden_size"], LLAMA["intermediate_size"]
LLAMA_TARGETS = {
    f"model.layers.{layer}.{module}": shape
    for layer in range(LLAMA["num_hidden_layers"])
    for module, shape in [
        ("self_attn.q_proj", (HIDDEN, HIDDEN)),
        ("self_attn.v_proj", (HIDDEN // 2, HIDDEN)),
        ("mlp.up_proj", (WIDTH, HIDDEN)),
    ]
}


def lora_targets(folder):
    """The shapes of a checkpoint's projections by name, with those of routed experts that are not fused."""
    return {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in sorted(safetensors.torch.load_file(folder / "model.safetensors").items())
        if re.search(r"_proj|Attention\.[qkvo]\.|DenseReluDense", name) and tensor.ndim == 2 and "bias" not in name
    }


def random_lora(seed, rank, targets, *, dora=False):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (out, width) in targets.items():
        if dora and (name.endswith("kv_b_proj") or ".experts." in name):  # which take no DoRA
            continue
        tensors[f"{name}.lora_A.weight"] = torch.randn(rank, width, generator=generator) / 8
        tensors[f"{name}.lora_B.weight"] = torch.randn(out, rank, generator=generator) / 4
        if dora:
            tensors[f"{name}.lora_magnitude_vector"] = 1 + torch.rand(out, generator=generator)
    return LoRA(seed, tensors, {"r": rank, "use_dora": dora})


def table_loras(targets):
    """A DoRA on the embeddings and the head, with added tokens; and saved modules, with fewer tokens than the model."""
    generator, size, is_decoder = torch.Generator().manual_seed(4), VOCAB + 7, "model.layers.0" in min(targets)

    def random(*shape):
        return torch.randn(shape, generator=generator) / 4

    low = {"lm_head.lora_A.weight": random(3, HIDDEN), "lm_head.lora_B.weight": random(size, 3)}
    low["lm_head.lora_magnitude_vector"] = 1.5 + random(size) + 2 * (torch.arange(size) >= VOCAB)
    saved = {"lm_head.weight": random(VOCAB - 20 * is_decoder, HIDDEN)}
    if is_decoder:
        low["model.embed_tokens.lora_embedding_A"] = random(3, size)
        low["model.embed_tokens.lora_embedding_B"] = random(HIDDEN, 3)
        low["model.embed_tokens.lora_magnitude_vector"] = 3 + random(HIDDEN)
        saved["model.embed_tokens.weight"] = random(VOCAB - 20, HIDDEN)
        saved["model.layers.1.input_layernorm.weight"] = 1 + random(HIDDEN)
    modules = [name.removesuffix(".weight") for name in saved]
    return LoRA(4, low, {"r": 3, "use_dora": True}), LoRA(5, saved, {"modules_to_save": modules})


def favour_odd_ids(request_id, logits, tokens, client_id):
    logits[1::2] += 1 + tokens[-1] % 3


def negate(request_ids, logits, tokens, client_ids):
    return [-row for row in logits]


def every_kind(targets=LLAMA_TARGETS):
    """The prompts share a long start, so a prefix that is wrongly reused shows. The engine must be given `negate`."""
    generator = torch.Generator().manual_seed(0)
    start, table = random_prompt(130), torch.randn(5, HIDDEN, generator=generator)
    soft = [*start[:20], *range(VOCAB, VOCAB + 5), *start[25:]]
    first, second = random_lora(1, 4, targets), random_lora(2, 20, targets)
    third = random_lora(3, 8, targets, dora=True)
    larger, smaller = table_loras(targets)
    added, few = [*start[:125], VOCAB + 6, VOCAB], [token % 256 for token in start]
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, "b"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    kinds = [
        ({"temperature": 0}, {}),
        ({"top_k": 30, "top_p": 0.9, "logprobs": 3}, {}),
        ({"min_p": 0.05, "typical_p": 0.7}, {}),
        ({"top_p": 0.9, "top_p_decay": 0.8, "top_p_min": 0.2, "top_p_reset_id": 7, "logit_bias": {7: 4}}, {}),
        ({"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2}, {}),
        ({"embedding_bias": torch.randn(VOCAB, generator=generator), "bad_words": [[1], [2, 3], "a"]}, {}),
        ({"end_id": 9, "logit_bias": {9: 50}, "min_tokens": 5}, {}),
        ({"logit_bias": {5: 8, 6: 8}, "stop_words": [[5, 6, 6]], "stop": ["'&&&"]}, {}),
        ({"prompt_logprobs": 2, "return_context_logits": True, "return_generation_logits": True}, {}),
        (
            {
                "logprobs_mode": "processed",
                "top_k": 9,
                "logprobs": 2,
                "return_context_logits": True,
                "logits_processor": favour_odd_ids,
            },
            {},
        ),
        ({"frequency_penalty": 2, "relative_frequency_penalty": True, "logit_bias": {1: 7, 2: 7, 3: 7}}, {}),
        ({"regex": "(ab|cd|e){30}", "stop_token_ids": [0]}, {}),
        (
            {"regex": "[a-z&]{30}"},
            {"prompt": [*soft, 64, VOCAB + 99, 65, VOCAB + 98], "prompt_embedding_table": table.repeat(20, 1)},
        ),
        ({"grammar": "start: x\nx[max_tokens=30]: /[a-c]*/"}, {"prompt": "abcabbacbcaabacc"}),  # it cannot roll back
        ({"n": 3}, {}),
        ({"n": 2, "best_of": 4, "frequency_penalty": 1}, {"lora": second}),
        ({"beam_width": 4, "n": 2, "logprobs": 1}, {}),
        ({"beam_width": 3, "regex": "[a-f]{2,9}", "end_id": 300, "beam_search_diversity_rate": 0.2}, {"lora": first}),
        (
            {"beam_width": 2, "logits_processor": favour_odd_ids, "top_k": 5},
            {"prompt": soft, "prompt_embedding_table": table},
        ),
        ({"logits_processor": favour_odd_ids}, {}),
        ({"apply_batched_logits_processor": True}, {}),
        ({"json_schema": schema}, {}),
        ({"choices": ["yes", "no", "perhaps"], "n": 2}, {}),
        ({}, {"lora": first}),
        ({"prompt_logprobs": 0}, {"lora": third}),
        ({"n": 2}, {"prompt": soft, "prompt_embedding_table": -table}),
        ({}, {"position_ids": [*range(40), *range(100, 190)], "input_token_extra_ids": [3] * 130}),
        (
            {"logit_bias": {VOCAB + 1: 3}, "top_p": 0.9, "prompt_logprobs": 1, "return_generation_logits": True},
            {"lora": larger, "prompt": added},
        ),
        ({"beam_width": 2, "logits_processor": favour_odd_ids, "repetition_penalty": 1.3}, {"lora": larger}),
        ({"regex": "[a-z]{20}", "logprobs": 2, "return_context_logits": True}, {"lora": smaller, "prompt": few}),
    ]
    return [
        Request(params=SamplingParams(max_tokens=20 + 2 * seed, seed=seed, **params), **{"prompt": start} | fields)
        for seed, (params, fields) in enumerate(kinds)
    ]


def every_encoder_kind(folder, *, speech):
    """Sources repeat, with and without the same decoder prompt, so an encoding or a prefix that is mixed up shows."""
    requests = []
    for index, request in enumerate(every_kind(lora_targets(folder))):
        params, start = request.params, random_prompt([0, 3, 40, 40][index % 4], seed=7)
        is_soft = request.prompt_embedding_table is not None
        if request.position_ids or (speech and is_soft):
            continue
        params.return_encoder_output = index % 5 == 0
        if speech:
            prompt = [*UNTIMED, *(token % 256 for token in start)]
            if not any((params.regex, params.grammar, params.json_schema, params.choices)):
                prompt = {1: TIMED, 4: []}.get(index % 8, prompt)
            fields = {"prompt": prompt, "encoder_features": random_features(index % 3)}
        else:
            length = None if is_soft else [130, 17, 64][index % 3]
            fields = {"prompt": request.prompt[:length], "decoder_prompt": start or None}
        requests.append(dataclasses.replace(request, **fields))
    return requests


def digest(output):
    """What was chosen, and then all the numbers."""
    assert output.error is None
    choices = [(each.token_ids, each.text, each.finish_reason, each.stop_reason) for each in output.outputs]
    tables = [
        *(output.prompt_logprobs or [None])[1:],
        *(table for each in output.outputs for table in each.logprobs or []),
    ]
    logits = [output.context_logits, output.encoder_output, *(each.generation_logits for each in output.outputs)]
    numbers = [each.cumulative_logprob / len(each.token_ids) for each in output.outputs]
    numbers += [entry.logprob for table in tables for entry in table.values()]
    return choices, numbers + [
        value for rows in logits if rows is not None for value in rows[:, ::50].flatten().tolist()
    ]

"""What transformers and PEFT compute, and short ways to ask the engine for the same."""

import torch
from transformers import AutoModelForCausalLM

from headlong import Request, SamplingParams

EXACT = {"device": "cpu", "dtype": "float32", "threads": 1}
TINY_GAP, SMOL_GAP = 1e-4, 2e-3  # what rounding may leave between two float32 logits


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def greedy(max_tokens=8, **params):
    return SamplingParams(max_tokens=max_tokens, temperature=0, **params)


def complete(llm, prompt, params, **fields):
    [output] = llm.generate(Request(prompt, params, **fields))
    assert output.error is None
    return output.outputs


def pull_to_end(executor, id):
    updates = []
    while not updates or not updates[-1].finished:
        more = executor.pull(id, timeout=60)
        assert more, "the request hangs"
        updates += more
    return updates


def ask(llm, question):
    return llm.get_tokenizer().encode_chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    )


def generate(model, prompt, max_tokens, **settings):
    """The outputs of transformers' search, each up to its EOS."""
    eos, ids = settings.get("eos_token_id", model.generation_config.eos_token_id), torch.tensor([prompt])
    rows = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, pad_token_id=0, **settings
    )
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows[:, len(prompt) :].tolist()]


@torch.no_grad()
def logits_of(model, tokens, *, table=None, positions=None):
    """[tokens, vocab]. Ids beyond the vocabulary select rows of `table`, and `positions` go on from their last."""
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if table is not None:
        inputs["inputs_embeds"] = torch.cat([model.get_input_embeddings().weight, table])[inputs.pop("input_ids")]
    if positions is not None:
        later = range(positions[-1] + 1, positions[-1] + 1 + len(tokens) - len(positions))
        inputs["position_ids"] = torch.tensor([[*positions, *later]])
    return model(**inputs).logits[0]


def gap_to(model, prompt, completion, **inputs):
    """The largest difference between a completion's `generation_logits` and the model's."""
    expected = logits_of(model, prompt + completion.token_ids[:-1], **inputs)[-len(completion.token_ids) :]
    return (completion.generation_logits - expected).abs().max().item()

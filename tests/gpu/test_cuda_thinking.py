"""Thinking budgets where steps overlap, and where the device drafts by itself until a budget's end is near."""

from headlong import LLM, Request, SamplingParams
from headlong.types.requests import Markup
from tests.gpu.test_cuda_learned import OPTIONS, prompt
from tests.learned import save_pair
from tests.tiny import save_byte_tokenizer

THOUGHT = Markup("<GO>", "<END>", leading=True, opened=True, ending="<END>")  # within the target's few tokens
BUDGETS = (0, 5, 19, 47)


def run(llm, source):
    requests = []
    for seed, budget in enumerate(BUDGETS):
        params = SamplingParams(max_tokens=70, seed=seed, thinking_token_budget=budget, speculate=source)
        neighbour = SamplingParams(max_tokens=3 + 9 * seed, regex="[AB]+")  # which leaves masks in the sampler's rows
        requests += [Request(prompt(9, seed), params, markup=[THOUGHT]), Request(prompt(5), neighbour)]
    return [output.outputs[0].token_ids for output in llm.generate(requests)[::2]]


def test_budgets_are_exact_under_device_drafts(tmp_path):
    _, options = save_pair(tmp_path, "eagle3")
    save_byte_tokenizer(options["model"])
    with LLM(**options, **OPTIONS, num_speculative_tokens=8) as llm:
        plain, drafted, ending = run(llm, "off"), run(llm, "draft"), llm.get_tokenizer().encode(THOUGHT.ending)
        assert llm.stats().accepted_tokens
    assert [tokens[at : at + len(ending)] for tokens, at in zip(drafted, BUDGETS, strict=True)] == [ending] * 4
    assert drafted == plain

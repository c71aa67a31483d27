"""Batches that run to the end."""

import numpy as np
import pytest
from openai.types.chat import ChatCompletionMessage

from headlong import LLM, EngineError, OptionError, Request, SamplingParams
from tests.text.templates import TEMPLATES, UNREADABLE
from tests.tiny import random_prompt

GREEDY = SamplingParams(max_tokens=6, temperature=0)


def test_every_form_of_a_prompt_means_the_same(llm):
    ids = llm.get_tokenizer().encode("Hello")
    forms = ["Hello", ids, np.array(ids), {"prompt": "Hello"}, {"prompt_token_ids": ids}]
    forms.append(Request("Hello", GREEDY, streaming=True))
    outputs = llm.generate(forms, GREEDY) + [output for form in forms for output in llm.generate(form, GREEDY)]
    assert [(output.prompt_token_ids, output.outputs) for output in outputs] == [(ids, outputs[0].outputs)] * 12
    assert llm.generate([]) == []


def test_a_batch_larger_than_the_queue_comes_back_in_order(tiny_model):
    lengths = [9, 1, 7, 2, 8, 3, 1, 5]
    with LLM(tiny_model, device="cpu", threads=1, max_num_seqs=2, max_queued_requests=1) as llm:
        outputs = llm.generate([[n] for n in lengths], [SamplingParams(max_tokens=n) for n in lengths])
    assert [(o.prompt_token_ids, len(o.outputs[0].token_ids)) for o in outputs] == [([n], n) for n in lengths]


def test_chat_applies_the_template_to_one_conversation_or_several(llm):
    first, second = ([{"role": "user", "content": content}] for content in ("Hi", "Bye"))
    outputs = llm.chat(first, GREEDY) + llm.chat([first, second], GREEDY, add_generation_prompt=False)
    prompts = [llm.get_tokenizer().decode(output.prompt_token_ids) for output in outputs]
    assert prompts == ["u:Hi;a:", "u:Hi;", "u:Bye;"]


def test_a_given_chat_template_prompts_and_parses_a_tool_loop(tiny_model, tmp_path):
    (path := tmp_path / "xml.jinja").write_text(TEMPLATES["xml"], encoding="utf-8-sig")
    tools = [{"name": "f", "parameters": {"properties": {"id": {"const": 7}}, "required": ["id"]}}]
    messages = [{"role": "user", "content": "Hi"}]
    params = SamplingParams(max_tokens=100, n=2, exclude_input_from_output=False, thinking_token_budget=0)
    with LLM(tiny_model, device="cpu", threads=1, chat_template=path, max_model_len=512) as llm:
        [result] = llm.chat(messages, params, tools=tools, tool_choice="f")
        for output in result.outputs:
            message = ChatCompletionMessage.model_validate(output.message)
            assert (message.content, [call.function.arguments for call in message.tool_calls]) == (None, ['{"id": 7}'])
        tokenizer = llm.get_tokenizer()
        prompt = tokenizer.decode(result.prompt_token_ids)
        parsed = tokenizer.parse_response(output.text.removeprefix(prompt), prefix=prompt, tools=tools)
        assert parsed["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {"id": 7}}}]
        again = llm.chat_request([*messages, output.message, {"role": "tool", "content": "Found"}], tools=tools)
        assert "<parameter=id>\n7\n</parameter>" in tokenizer.decode(again.prompt)


def test_a_format_that_cannot_be_read_is_said_at_start_up(tiny_model, caplog):
    with LLM(tiny_model, device="cpu", threads=1, chat_template=UNREADABLE):
        assert "Requests with tools will be refused" in caplog.text


@pytest.mark.parametrize(("template", "cause"), [("missing.jinja", "neither a template nor"), ("{% if %}", "line 1")])
def test_a_bad_chat_template_stops_the_start(tiny_model, template, cause):
    with pytest.raises(OptionError, match=f"^chat_template .*{cause}"):
        LLM(tiny_model, chat_template=template)


def test_samples_differ_unless_their_seeds_agree(llm):
    outputs = llm.generate(["a"] * 5, [SamplingParams(max_tokens=20, seed=s) for s in (1, 1, 2**64 - 1, None, None)])
    assert outputs[0].outputs == outputs[1].outputs
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 4


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-300}], ids=str)
def test_the_narrowest_sampling_is_greedy(llm, narrow):
    sampled, greedy = llm.generate(["a", "a"], [SamplingParams(max_tokens=6, seed=0, **narrow), GREEDY])
    assert sampled.outputs == greedy.outputs


def test_logprobs_hold_the_chosen_token_and_then_the_likeliest(llm):
    [completion] = llm.generate("a", SamplingParams(max_tokens=30, seed=0, logprobs=3))[0].outputs
    chosen = [entries[token] for token, entries in zip(completion.token_ids, completion.logprobs, strict=True)]
    assert completion.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
    assert {entry.rank > 3 for entry in chosen} == {True, False}
    for own, entries in zip(chosen, completion.logprobs, strict=True):
        assert [entry.rank for entry in entries.values()] == list(dict.fromkeys([own.rank, 1, 2, 3]))
        by_rank = [entry.logprob for entry in sorted(entries.values(), key=lambda entry: entry.rank)]
        assert by_rank == sorted(by_rank, reverse=True)


def test_counters_and_metrics(tiny_model):
    with LLM(tiny_model, device="cpu", threads=1, speculate="off") as llm:
        cold, warm = (llm.generate(random_prompt(40), GREEDY)[0] for _ in range(2))
        stats = llm.stats()
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 32)
    assert (stats.steps, stats.generated_tokens, stats.prefix_hit_tokens, stats.preemptions) == (12, 12, 32, 0)
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)
    moments = cold.metrics
    assert moments.arrival_time <= moments.first_scheduled_time <= moments.first_token_time <= moments.finished_time


def test_start_up_says_how_many_tokens_fit(tiny_model, capsys):
    LLM(tiny_model, device="cpu", kv_cache_tokens=1024).close()
    assert "1,024 tokens fit" in capsys.readouterr().err


def test_a_closed_engine_refuses(tiny_model):
    with LLM(tiny_model, device="cpu") as llm:
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            llm.generate("a")

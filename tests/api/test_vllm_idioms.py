"""Programs written for vLLM, with only the package's name changed in their imports."""

import asyncio
import json
import re

import pytest
import torch

from headlong import LLM, AsyncEngineArgs, EngineArgs, LLMEngine, Request, RequestError, SamplingParams
from headlong.engine import arg_utils
from headlong.inputs import TextPrompt, TokensPrompt
from headlong.lora.request import LoRARequest
from headlong.outputs import RequestOutput
from headlong.sampling_params import BeamSearchParams, RequestOutputKind, StructuredOutputsParams
from headlong.utils.argparse_utils import FlexibleArgumentParser
from headlong.v1.engine.async_llm import AsyncLLM
from headlong.v1.metrics.reader import Counter, Gauge
from tests.cli.adapters import save_adapter
from tests.features.oracle import generate, greedy, load
from tests.tiny import LLAMA

OPTIONS = {"device": "cpu", "threads": 1, "max_num_seqs": 4, "speculate": "off"}
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def engine(tiny_model):
    engine = AsyncLLM.from_engine_args(arg_utils.AsyncEngineArgs(model=tiny_model, **OPTIONS))
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return load(tiny_model)


def collect(updates):
    async def read():
        return [update async for update in updates]

    return asyncio.run(asyncio.wait_for(read(), 60))  # the limit only turns a hang into a failure


def test_an_output_repeats_its_prompt_and_adapter(llm, tmp_path):
    ids, lora = (
        llm.get_tokenizer().encode("Hi"),
        LoRARequest("a", 1, save_adapter(tmp_path / "a", LLAMA["hidden_size"])),
    )
    prompts = ["Hi", TextPrompt(prompt="Hi"), TokensPrompt(prompt_token_ids=ids, prompt="Hi")]
    outputs = llm.generate([*prompts, TokensPrompt(prompt_token_ids=ids)], greedy(2), lora_request=lora)
    assert [(output.prompt, output.prompt_token_ids) for output in outputs] == [("Hi", ids)] * 3 + [(None, ids)]
    assert isinstance(outputs[0], RequestOutput) and outputs[0].lora_request is lora
    assert llm.chat(HELLO, greedy(1))[0].prompt == "u:Hi;a:"


def test_a_prompts_salt_keeps_it_apart(llm):
    prompts = [TokensPrompt(prompt_token_ids=[9] * 40, cache_salt=salt) for salt in "aba"]
    assert [llm.generate(prompt, greedy(1))[0].num_cached_tokens for prompt in prompts] == [0, 0, 32]
    with pytest.raises(RequestError, match="multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}})


def test_logprobs_name_their_tokens(llm):
    [output] = llm.generate("abc", greedy(3, logprobs=2, prompt_logprobs=0, regex="xyz"))
    [completion] = output.outputs
    assert [entry.decoded_token for entries in output.prompt_logprobs[1:] for entry in entries.values()] == ["b", "c"]
    assert "".join(next(iter(entries.values())).decoded_token for entries in completion.logprobs) == "xyz"
    assert completion.finished()


def test_without_detokenizing_there_is_no_text(llm):
    [[plain], [bare]] = (llm.generate("a", greedy(regex="xy", detokenize=flag))[0].outputs for flag in (True, False))
    assert (plain.text, bare.text, bare.token_ids) == ("xy", "", plain.token_ids)
    with pytest.raises(RequestError, match="detokenize"):
        llm.generate("a", greedy(stop="x", detokenize=False))


def test_allowed_token_ids_agree_with_transformers(llm, oracle):
    allowed, prompt = [3, 77, 140, 299], [5, 6, 7]
    settings = {"prefix_allowed_tokens_fn": lambda *_: allowed, "sequence_bias": [[[77], 1.5], [[78], 50.0]]}
    params = greedy(12, allowed_token_ids=allowed, logit_bias={77: 1.5, 78: 50})
    limited, free = llm.generate([prompt, prompt], [params, greedy(12)])
    assert [limited.outputs[0].token_ids] == generate(oracle, prompt, 12, **settings)
    assert [free.outputs[0].token_ids] == generate(oracle, prompt, 12)
    assert len(set(limited.outputs[0].token_ids)) > 1


SEVEN = {"type": "json_schema", "json_schema": {"enum": [7]}}
TAG = {"type": "structural_tag", "format": {"type": "tag", "begin": "<", "content": SEVEN, "end": ">"}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"json": {"enum": ["a"]}}, '"a"'),
        ({"json_object": True}, "(?s){.*"),
        ({"grammar": 'root ::= "ab"'}, "ab"),
        ({"structural_tag": json.dumps(TAG)}, "<7>"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_structured_outputs_hold_for_prompts_and_chats(llm, fields, pattern):
    params = greedy(structured_outputs=StructuredOutputsParams(**fields))
    thinks = "{{ messages[0].content }}<think>"
    [thought] = llm.chat(HELLO, greedy(20, thinking_token_budget=0, structured_outputs=fields), chat_template=thinks)
    for output in (*llm.generate("a", params), *llm.chat(HELLO, params)):
        assert re.fullmatch(pattern, output.outputs[0].text)
    assert thought.prompt == "Hi<think>" and re.fullmatch(pattern, thought.outputs[0].message["content"])


def test_two_constraints_are_refused(llm):
    with pytest.raises(RequestError, match="choices cannot be combined with regex"):
        llm.generate("a", greedy(regex="a", structured_outputs=StructuredOutputsParams(choice=["a"])))


@pytest.mark.parametrize("width", [1, 3])
def test_beam_search_agrees_with_transformers(llm, oracle, width):
    [output] = llm.beam_search([{"prompt": "Hi"}], BeamSearchParams(beam_width=width, max_tokens=5))
    prompt = llm.get_tokenizer().encode("Hi")
    expected = generate(oracle, prompt, 5, num_beams=width, num_return_sequences=width)
    assert [beam.tokens for beam in output.sequences] == [prompt + tokens for tokens in expected]
    for beam, tokens in zip(output.sequences, expected, strict=True):
        scores = [entries[token].logprob for token, entries in zip(tokens, beam.logprobs, strict=True)]
        assert beam.text.startswith("Hi") and beam.cum_logprob == pytest.approx(sum(scores))


def test_a_lower_priority_goes_first(tiny_model):
    with LLM(tiny_model, **OPTIONS | {"max_num_seqs": 1}) as llm:
        outputs = llm.generate(["a"] * 3, greedy(2), priority=[5, -1, 0])
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert sorted(range(3), key=lambda index: outputs[index].metrics.finished_time) == [1, 2, 0]
    generated, running = metrics["vllm:generation_tokens"], metrics["vllm:num_requests_running"]
    assert (type(generated), generated.value, type(running), running.value) == (Counter, 6, Gauge, 0)


def test_a_clone_shares_only_its_processors():
    params = SamplingParams(stop=["a"], logits_processor=[torch.nn.Identity()])
    clone = params.clone()
    assert clone == params and clone.stop is not params.stop


def test_a_bare_prompt_streams_as_its_output_kind_says(engine, llm):
    params = SamplingParams(max_tokens=6, seed=1, n=2, logprobs=1, prompt_logprobs=0, return_generation_logits=True)
    [whole] = llm.generate("abc", params)
    updates = collect(engine.generate("abc", params, "mine"))
    assert {(update.request_id, update.prompt) for update in updates} == {("mine", "abc")}
    assert updates[-1].prompt_logprobs == whole.prompt_logprobs and len(updates) >= 6
    for update in updates:
        for part in update.outputs:
            final, count = whole.outputs[part.index], len(part.token_ids)
            assert (part.token_ids, part.logprobs) == (final.token_ids[:count], final.logprobs[:count])
            assert final.text.startswith(part.text)
            assert torch.equal(part.generation_logits, final.generation_logits[:count])
    assert [part.text for part in updates[-1].outputs] == [part.text for part in whole.outputs]

    for kind, counts in ((RequestOutputKind.DELTA, [1, 1, 1]), (RequestOutputKind.FINAL_ONLY, [3])):
        updates = collect(engine.generate(request_id="r", prompt="a", sampling_params=greedy(3, output_kind=kind)))
        assert [len(update.outputs[0].token_ids) for update in updates] == counts


def test_a_request_keeps_its_own_settings(engine):
    with pytest.raises(RequestError, match="belong in it"):
        collect(engine.generate(Request("a"), greedy()))


def test_abort_ends_a_request_even_before_it_is_queued(engine):
    async def last_of(request_id):
        updates = engine.generate({"prompt": "a"}, greedy(500), request_id)  # a dict is checked in a thread
        return [update async for update in updates][-1].outputs[0].finish_reason

    async def main():
        tasks = [asyncio.create_task(last_of(name)) for name in ("doomed", "spared", "doomed")]
        await asyncio.sleep(0)
        await engine.abort("doomed")
        await engine.abort(["unknown"])
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == ["cancelled", "length", "cancelled"]


def test_an_engine_is_stepped_until_its_requests_are_done(tiny_model, llm):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = parser.parse_args(["--model", str(tiny_model), "--device", "cpu", "--threads", "1", "--max_model_len=64"])
    assert EngineArgs.from_cli_args(args) == AsyncEngineArgs(**vars(args))
    with LLMEngine.from_engine_args(EngineArgs.from_cli_args(args)) as engine:
        for name in "abc":
            engine.add_request(name, name * 2, greedy(4))
        engine.abort_request(["b"])
        assert engine.get_num_unfinished_requests() == 2
        finished = {}
        while engine.has_unfinished_requests():
            finished |= {output.request_id: output.outputs for output in engine.step() if output.finished}
        assert engine.step() == []
    assert finished == {name: llm.generate(name * 2, greedy(4))[0].outputs for name in "ac"}

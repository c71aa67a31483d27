"""Programs written for vLLM, with only the package's name changed in their imports."""

import asyncio
import json
import re

import pytest
import torch

from headlong import LLM, AsyncEngineArgs, EngineArgs, LLMEngine, Request, RequestError, SamplingParams
from headlong.distributed import cleanup_dist_env_and_memory
from headlong.engine import arg_utils
from headlong.engine.async_llm_engine import AsyncLLMEngine
from headlong.entrypoints.chat_utils import load_chat_template
from headlong.inputs import EmbedsPrompt, TextPrompt, TokensPrompt
from headlong.logprobs import Logprob
from headlong.lora.request import LoRARequest
from headlong.outputs import RequestOutput
from headlong.sampling_params import BeamSearchParams, RequestOutputKind, StructuredOutputsParams
from headlong.utils import random_uuid
from headlong.utils.argparse_utils import FlexibleArgumentParser
from headlong.v1.engine.async_llm import AsyncLLM
from headlong.v1.metrics.reader import Counter, Gauge, Vector
from tests.cli.adapters import save_adapter
from tests.features.oracle import generate, greedy, load
from tests.tiny import LLAMA

OPTIONS = {"device": "cpu", "threads": 1, "max_num_seqs": 4, "speculate": "off"}
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def engine(tiny_model):
    assert AsyncLLMEngine is AsyncLLM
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


def test_a_reset_forgets_every_prefix(engine, llm):
    prompts = [TokensPrompt(prompt_token_ids=[8] * 40, cache_salt=salt) for salt in (None, None, "a", "a")]
    for _ in range(2):
        assert [llm.generate(prompt, greedy(1))[0].num_cached_tokens for prompt in prompts] == [0, 32, 0, 32]
        assert llm.reset_prefix_cache()
    for _ in range(2):
        outputs = [collect(engine.generate(prompt, greedy(1), random_uuid()))[-1] for prompt in prompts[:2]]
        assert [output.num_cached_tokens for output in outputs] == [0, 32]
        assert asyncio.run(engine.reset_prefix_cache())


def test_embeddings_stand_for_their_tokens(llm, oracle):
    ids, others = [5, 6, 7, 8], [5, 60, 7, 80]
    rows = oracle.get_input_embeddings()(torch.tensor(ids))
    mixed = {"prompt_embeds": rows, "prompt_token_ids": others}
    prompts = [EmbedsPrompt(prompt_embeds=rows)]
    prompts += [mixed | {"prompt_is_token_ids": keeps} for keeps in ([True, True, True, False], [True] * 4)]
    for output, same in zip(llm.generate(prompts, greedy(6)), [ids, [5, 60, 7, 8], others], strict=True):
        assert [output.outputs[0].token_ids] == generate(oracle, same, 6)
    with pytest.raises(RequestError, match="every row"):
        llm.generate(mixed | {"prompt_is_token_ids": [True]})
    with pytest.raises(RequestError, match="prompt_embeds must have the shape"):
        llm.generate({"prompt_embeds": rows.T})


def test_tokenization_kwargs_truncate(llm):
    ids, context = llm.get_tokenizer().encode("abcd"), llm.info.limits.max_model_len
    outputs = llm.generate(["abcd", ids], greedy(1), tokenization_kwargs={"truncate_prompt_tokens": 3})
    assert [(output.prompt, output.prompt_token_ids) for output in outputs] == [("abcd", ids[1:]), (None, ids[1:])]
    [output] = llm.generate("a" * 2 * context, greedy(4), tokenization_kwargs={"truncate_prompt_tokens": -1})
    assert (len(output.prompt_token_ids), len(output.outputs[0].token_ids)) == (context - 4, 4)
    for bad in ({"truncate_prompt_tokens": 0}, {"padding": True}, {"add_special_tokens": "no"}):
        with pytest.raises(RequestError):
            llm.generate("a", tokenization_kwargs=bad)


def test_minus_one_is_no_seed_and_true_is_one_alternative(llm):
    first, second = llm.generate(["a"] * 2, SamplingParams(seed=-1, temperature=50, logprobs=True, max_tokens=12))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids
    assert {len(entries) for entries in first.outputs[0].logprobs} - {1} == {2}
    assert isinstance(next(iter(first.outputs[0].logprobs[0].values())), Logprob)


def test_a_seed_may_be_signed(llm):
    signed, unsigned = (llm.generate("a", SamplingParams(seed=seed, max_tokens=8))[0] for seed in (-5, 2**64 - 5))
    assert signed.outputs == unsigned.outputs


def test_a_chat_template_comes_from_a_file(llm, tmp_path):
    (path := tmp_path / "own.jinja").write_text("<{{ messages[0].content }}>", encoding="utf-8-sig")
    assert llm.chat(HELLO, greedy(1), chat_template=load_chat_template(chat_template=path))[0].prompt == "<Hi>"


def test_drafts_are_counted_by_position_and_a_dropped_engine_is_closed(tiny_model):
    drafts = {"method": "draft_model", "model": str(tiny_model), "num_speculative_tokens": 3}
    llm = LLM(tiny_model, device="cpu", threads=1, speculative_config=drafts, enable_prompt_embeds=True)
    llm.generate("abc", greedy(12))
    metrics, client = (
        {metric.name.removeprefix("vllm:spec_decode_"): metric for metric in llm.get_metrics()},
        llm._client,
    )
    assert isinstance(vector := metrics["num_accepted_tokens_per_pos"], Vector) and len(vector.values) == 3
    assert sum(vector.values) == metrics["num_accepted_tokens"].value > vector.values[0] > 0
    assert vector.values == sorted(vector.values, reverse=True)
    llm.itself = llm  # so that only a collection frees it
    del llm
    cleanup_dist_env_and_memory()
    assert client.failure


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

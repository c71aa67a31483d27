"""The options that change a model's files from outside, and those in other engines' forms."""

import json
import logging

import pytest
import torch
import transformers

from headlong import LLM, OptionError, SamplingParams
from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.loader.overrides import read_raw_config
from headlong.loader.resolve import resolve
from headlong.types.options import EngineOptions
from tests.tiny import edit_json, random_prompt, save_byte_tokenizer

SMALL = {"device": "cpu", "threads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def test_vllms_keywords_are_honoured_or_listed(tiny_model, capsys):
    keywords = {"max_model_len": "0.1k", "dtype": torch.float16, "enforce_eager": True, "kv_cache_memory_bytes": "1M"}
    keywords |= {"chat_template": "chatml", "enable_prefix_caching": None}
    with LLM(tiny_model, **SMALL, **keywords, swap_space=4, quantization="gptq", enable_lora=None) as llm:
        prompt = llm.get_tokenizer().decode(llm.chat_request([{"role": "user", "content": "a"}]).prompt)
        assert prompt == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
        assert (llm.info.limits.max_model_len, llm.info.weights_dtype) == (100, "float16")
        assert 100 <= llm.info.limits.cache_tokens < 64 * 100
    assert "no effect here: swap_space, quantization=gptq\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [
        ({"data_parallel_size": 2}, "data_parallel_size cannot be honoured"),
        ({"hf_overrides": lambda config: config}, "hf_overrides"),
        ({"hf_overrides": {"a": object()}}, "only what JSON can"),
        ({"speculative_config": "mtp"}, "must be an object"),
        ({"generation_config": "/absent"}, "a folder with a generation_config.json"),
        ({"override_generation_config": {"temprature": 1}}, "did you mean temperature"),
        ({"override_generation_config": {"top_p": 7}}, "override_generation_config: top_p"),
        ({"kv_cache_memory_bytes": 1}, "kv_cache_memory_bytes=1 leaves no memory"),
    ],
)
def test_a_bad_one_stops_the_start(tiny_model, keywords, problem):
    with pytest.raises(OptionError, match=problem):
        LLM(tiny_model, **SMALL, **keywords)


def test_a_given_rope_scaling_keeps_the_models_theta_and_matches_transformers(tiny_copy):
    edit_json(tiny_copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    prompt = random_prompt(40)
    with LLM(tiny_copy, **SMALL, dtype="float32", rope_scaling=YARN) as llm:
        [result] = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = torch.tensor([each[id].logprob for id, each in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)])

    def theirs(**changes):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_copy, **changes)
        return model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(39), prompt[1:]]

    torch.testing.assert_close(ours, theirs(rope_parameters=YARN | {"rope_theta": 77.0}), atol=1e-3, rtol=0)
    assert not torch.allclose(ours, theirs(), atol=1e-2)


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1}
PLAIN = {"rope_type": "default", "rope_theta": 5}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ({"rope_scaling": LLAMA3}, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ({"rope_scaling": LLAMA3}, {"rope_parameters": {"factor": 2}}, {"rope_scaling": LLAMA3 | {"factor": 2}}),
        ({"rope_parameters": PLAIN | YARN}, {"rope_scaling": None}, {"rope_parameters": PLAIN}),
        (
            {"rope_parameters": PLAIN},
            {"rope_theta": 9},
            {"rope_parameters": PLAIN | {"rope_theta": 9}, "rope_theta": 9},
        ),
        (
            {"rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN}},
            {"rope_scaling": YARN},
            {"rope_parameters": {"full_attention": PLAIN | YARN, "sliding_attention": PLAIN}},
        ),
        (
            {"max_position_embeddings": 8},
            {"rope_scaling": {"type": "linear", "factor": 2}},
            {"max_position_embeddings": 16, "rope_scaling": {"type": "linear", "factor": 2}},
        ),
    ],
)
def test_overrides_reach_the_settings_that_the_model_reads(tmp_path, config, overrides, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_raw_config(tmp_path, overrides) == expected
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))
    assert read_raw_config(tmp_path, overrides)["text_config"] == expected
    assert read_raw_config(tmp_path, {"text_config": overrides})["text_config"] == expected


def test_sampling_defaults_come_from_where_the_options_say(tiny_copy, tmp_path):
    (tiny_copy / "generation_config.json").write_text('{"do_sample": false, "top_k": 5, "eos_token_id": 7}')
    (tmp_path / "generation_config.json").write_text('{"top_k": 9}')
    for keywords, expected in [
        (
            {"override_generation_config": {"temperature": 0.5, "max_tokens": 3}},
            {"temperature": 0.5, "top_k": 5, "max_tokens": 3},
        ),
        ({"generation_config": tmp_path}, {"top_k": 9}),
        ({"generation_config": "vllm"}, {}),
    ]:
        with LLM(tiny_copy, **SMALL, **keywords) as llm:
            assert llm.sampling_defaults() == expected
            [result] = llm.generate("a", SamplingParams(logit_bias={7: 100}, max_tokens=2))
            assert result.outputs[0].finish_reason == "stop"  # the model's EOS always counts


def test_an_engines_seed_repeats_a_run_but_not_a_request(tiny_model):
    def run(seed):
        with LLM(tiny_model, **SMALL, seed=seed) as llm:
            params = [SamplingParams(max_tokens=12, temperature=5, seed=own) for own in (None, None, 3)]
            return [result.outputs[0].token_ids for result in llm.generate(["a"] * 3, params)]

    first, again, other = run(0), run(0), run(1)
    assert first == again and first[0] != first[1]
    assert other[0] != first[0] and other[2] == first[2]


def test_another_tokenizer_and_template_variables(tiny_copy, tmp_path):
    (tiny_copy / "tokenizer.json").unlink()
    (folder := tmp_path / "tokenizer").mkdir()
    (save_byte_tokenizer(folder) / "chat_template.jinja").write_text("{{ mood }} {{ messages[0].content }}")
    chat = [{"role": "user", "content": "a"}]
    with LLM(tiny_copy, **SMALL, tokenizer=folder, default_chat_template_kwargs={"mood": "calm"}) as llm:
        assert llm.get_tokenizer().decode(llm.chat_request(chat).prompt) == "calm a"
        assert llm.get_tokenizer().decode(llm.chat_request(chat, chat_template_kwargs={"mood": "b"}).prompt) == "b a"


@pytest.mark.parametrize(
    ("asked", "variables"),
    [
        ({}, {"enable_thinking": False}),
        ({"reasoning_effort": "high"}, {}),
        ({"chat_template_kwargs": {"thinking": True}}, {"thinking": True}),
    ],
)
def test_a_request_that_asks_for_thought_outranks_a_default_against_it(asked, variables):
    assert ChatOptions(**asked).with_defaults({"enable_thinking": False}).chat_template_kwargs == variables


def test_a_start_logs_its_stages(tiny_model, caplog):
    with caplog.at_level(logging.INFO, "headlong"), LLM(tiny_model, **SMALL):
        *stages, last = [record.getMessage().removeprefix(f"{tiny_model}: ") for record in caplog.records]
    assert stages == ["Starting the engine", "Loading the weights", "Sizing the KV cache", "Warming up"]
    assert last.startswith("Loaded")


def test_a_checkpoint_in_fp8_is_not_rounded_again(tiny_copy):
    assert resolve(tiny_copy, options := EngineOptions(quantization="fp8"))[1].quantization == "fp8"
    edit_json(tiny_copy / "config.json", quantization_config={"quant_method": "fp8"})
    assert resolve(tiny_copy, options)[1].quantization is None

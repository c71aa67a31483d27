"""What cannot be honoured is refused at submit, by name, and the engine goes on."""

import math
import shutil

import numpy as np
import pytest
import torch

from headlong import LLM, LoRA, LoRARequest, OptionError, Request, RequestError, SamplingParams
from tests.features.oracle import EXACT, complete, greedy
from tests.tiny import edit_json, save_lora, save_soft_prompt

PROJECTIONS = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]
BAD_PARAMS = {
    "min_tokens": [-1, 1.5, None, 9],
    "stop_words": [[1], [[]], [[301]], "ab", [["a"]]],
    "end_id": [-1, 301, [1]],
    "pad_id": [-1, 301],
    "logits_processor": [1, [None], lambda tokens, logits: logits],
    "apply_batched_logits_processor": [1, True],
    "logit_bias": [{301: 1}, {-1: 1}, {"a": 1}, {1.5: 1}, {1: math.nan}, {1: math.inf}, {1: "1"}, [1]],
    "embedding_bias": [[0] * 300, torch.zeros(2, 301), [math.nan] * 301, [math.inf] * 301, "a", [[1], []], 1],
    "allowed_token_ids": [[], [301], [-1], "a", 1],
    "structured_outputs": ["a", {}, {"jsn": {}}],
    "structural_tag": ["a", 5, {}, {"format": {"type": "regex", "pattern": "("}}],
    "output_kind": ["delta", 1],
    "detokenize": [0],
    "repetition_penalty": [0, -1, math.inf],
    "presence_penalty": [math.nan, "1"],
    "frequency_penalty": [-math.inf, None, np.float32("inf")],
    "no_repeat_ngram_size": [-1, 2.0],
    "bad_words": ["ab", [""], [1], [[]], [[301]], ["\ud800"], [[1] * 20000]],
    "json_schema": ["{", "", 5, {"type": "word"}, {"type": "string", "pattern": "("}, {"$ref": "#/a"}, {"const": {1}}],
    "regex": ["(", 5, r"(a)\1", "\ud800"],
    "grammar": ["", "start: missing", "root ::= missing", 'root ::= "a', "start: <nope>", ["a"]],
    "choices": [[], "ab", [1], ["\ud800"]],
    "top_p_decay": [0, 1.1],
    "top_p_min": [0, 1.1],
    "top_p_reset_id": [-1, 301],
    "min_p": [-0.1, 1.1, math.nan],
    "typical_p": [0, 1.1],
    "n": [0, 1025, True],
    "best_of": [0, 1025],
    "beam_width": [0, 129, 2.0],
    "length_penalty": [math.nan, 1e9],
    "early_stopping": ["always", 1, None, np.zeros(2)],
    "beam_search_diversity_rate": [-1, math.inf],
    "prompt_logprobs": [-1, 21, False],
    "return_context_logits": [1],
    "return_generation_logits": [None],
    "exclude_input_from_output": ["no"],
}
BAD_FIELDS = {
    "timeout": [0, -1, math.nan, "1"],
    "lora": ["nope", "", "a\0", "a" * 5000, 5, LoRA(404), LoRA(-1), LoRA(1, [[0.0]]), LoRARequest("a", 1, "nope")],
    "prompt_embedding_table": [
        *(torch.zeros(shape) for shape in [(64,), (1, 63), (0, 64), (2, 1, 64), (1, 64)]),
        torch.full((1, 64), math.nan),
        "nope",
        {},
    ],
    "input_token_extra_ids": [[0], [0, -1], [0, 2**64], 5],
    "position_ids": [[], [0, 1, 2], [0, -1], [0, 512], [0, 1.0], [[0], [1]]],
}


def assert_refused(llm, request, field, *causes):
    with pytest.raises(RequestError) as refusal:
        llm.generate(request)
    message = str(refusal.value)
    assert refusal.value.field.startswith(field) and all(cause in message for cause in causes), message
    assert len(message) < 400 and "\n" not in message
    complete(llm, [1], greedy(1))


@pytest.fixture(scope="module")
def lora(oracle, tmp_path_factory):
    save_lora(oracle, folder := tmp_path_factory.mktemp("lora"))
    return folder


@pytest.fixture
def lora_copy(lora, tmp_path):
    return shutil.copytree(lora, tmp_path / "lora")


@pytest.mark.parametrize("field", BAD_PARAMS)
def test_a_bad_sampling_parameter(llm, field):
    for value in BAD_PARAMS[field]:
        assert_refused(llm, Request("a", greedy(**{field: value})), field)


@pytest.mark.parametrize("field", BAD_FIELDS)
def test_a_bad_request_field(llm, field):
    for value in BAD_FIELDS[field]:
        assert_refused(llm, Request([1, 2], greedy(), **{field: value}), field)


@pytest.mark.parametrize(
    ("params", "field", "cause"),
    [
        ({"n": 3, "best_of": 2}, "best_of", "from 3"),
        ({"n": 3, "beam_width": 2}, "n", "beam_width=2"),
        ({"best_of": 3, "beam_width": 2}, "best_of", "beam_width=2"),
        ({"regex": "a", "choices": ["a"]}, "choices", "regex"),
        ({"stop_token_ids": [301], "min_tokens": 2}, "stop_token_ids", "301"),
    ],
)
def test_parameters_at_odds(llm, params, field, cause):
    assert_refused(llm, Request("a", SamplingParams(**params)), field, cause)


def test_a_prompt_beyond_its_table(llm):
    assert_refused(llm, Request([303], prompt_embedding_table=torch.zeros(2, 64)), "prompt", "303", "2 rows")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"use_something_new": True}, "use_something_new"),
        ({"target_modules": ["k_proj"]}, "q_proj, which target_modules"),
        ({"target_modules": ".*self_attn.*"}, "which target_modules"),
        ({"target_modules": "("}, "target_modules"),
        ({"exclude_modules": ["1.mlp.up_proj"]}, "1.mlp.up_proj, which exclude_modules"),
        (
            {"target_modules": PROJECTIONS, "layers_to_transform": 0},
            "layers.1.self_attn.q_proj, which layers_to_transform",
        ),
        (
            {"target_modules": PROJECTIONS, "layers_to_transform": [0, 1], "layers_pattern": "h"},
            "which layers_to_transform",
        ),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"lora_alpha": math.nan}, "lora_alpha"),
        ({"alpha_pattern": {"q_proj": math.inf}}, "alpha_pattern"),
        ({"r": 5}, "[5, 64]"),
        ({"use_dora": True}, "lora_magnitude_vector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_setting(llm, lora_copy, changes, cause):
    edit_json(lora_copy / "adapter_config.json", **changes)
    assert_refused(llm, Request("a", lora=lora_copy), "lora", cause)


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_or_missing_file(llm, lora_copy, file):
    (lora_copy / file).write_bytes((lora_copy / file).read_bytes()[:-9])
    assert_refused(llm, Request("a", lora=lora_copy), "lora", file)
    (lora_copy / file).unlink()
    assert_refused(llm, Request("a", lora=lora_copy), "lora", file, "missing")


@pytest.mark.parametrize(
    ("weights", "config", "cause"),
    [
        (torch.ones(1, 127), [[1, 0, 1]], "128 weights"),
        (torch.ones(1, 129), [[1, 0, 1]], "only zeros"),
        (torch.ones(1, 128), [[1, 0, 0]], "rank 0"),
        (torch.ones(1, 128), [[1, 2, 1]], "layer 2"),
        (torch.ones(1, 128), [[9, 0, 1]], "module 9"),
        (torch.ones(2, 128), [[1, 0, 1]], "[2, 3]"),
        (torch.ones(1, 128), [[1.0, 0, 1]], "integers"),
        (torch.ones(128), [[1, 0, 1]], "two dimensions"),
        (torch.full((1, 128), math.inf), [[1, 0, 1]], "infinity"),
        (torch.ones(1, 128 * 257), [[1, 0, 257]], "max_lora_rank=256"),
        ("weights", [[1, 0, 1]], "numbers"),
        ({}, {}, "no weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays(llm, weights, config, cause):
    assert_refused(llm, Request("a", lora=LoRA(9, weights, config)), "lora", cause)
    assert_refused(llm, Request("a", lora=LoRA(9)), "lora", "task id 9")


def test_folders_in_the_wrong_place(llm, oracle, lora, tmp_path):
    field = "prompt_embedding_table"
    save_soft_prompt(oracle, tmp_path)
    assert_refused(llm, Request("a", prompt_embedding_table=lora), field, "belongs in lora")
    assert_refused(llm, Request("a", lora=tmp_path, prompt_embedding_table=tmp_path), field, "combined")
    edit_json(tmp_path / "adapter_config.json", num_virtual_tokens=6)
    assert_refused(llm, Request("a", lora=tmp_path), "lora", "[6, 64]")


def test_a_soft_prompts_unknown_setting(llm, oracle, tmp_path):
    save_soft_prompt(oracle, tmp_path)
    edit_json(tmp_path / "adapter_config.json", use_something_new=True)
    assert_refused(llm, Request("a", lora=tmp_path), "lora", "use_something_new")


def test_loading_a_bad_name_or_path(llm, lora):
    for name, path, field in [
        ("", lora, "name"),
        (5, lora, "name"),
        *(("x", p, "path") for p in (5, "nope", "a\0", "a" * 5000, "~no-one/a")),
    ]:
        with pytest.raises(RequestError) as refusal:
            llm.load_lora(name, path)
        assert refusal.value.field == field
    assert llm.list_loras() == []


def test_bad_engine_options(tiny_model, lora):
    for options, message in [
        ({"lora_modules": {"x": "nope"}}, r"lora_modules\['x'\]"),
        ({"lora_modules": {"x": lora}, "max_lora_rank": 2}, "max_lora_rank=2"),
        ({"max_loras": 0}, "max_loras"),
        ({"max_cpu_loras": 0}, "max_cpu_loras"),
        ({"batched_logits_processor": lambda logits: None}, "batched_logits_processor"),
    ]:
        with pytest.raises(OptionError, match=message):
            LLM(tiny_model, **options, **EXACT)


def test_top_p_cannot_decay_to_a_minimum_above_it(llm):
    with pytest.raises(RequestError, match="top_p_min"):
        complete(llm, [1], greedy(top_p=0.5, top_p_decay=0.9, top_p_min=0.6))
    complete(llm, [1], greedy(top_p=0.5, top_p_decay=0.9, top_p_min=0.5))

"""Tiny encoder-decoders against transformers and PEFT."""

import dataclasses

import pytest
import torch

from headlong import LLM, Request, SamplingParams
from tests.encoder_decoders import (
    CASES,
    ENGLISH,
    EOS,
    GERMAN,
    NO_TIMESTAMPS,
    START,
    TIMED,
    TRANSCRIBE,
    TRANSLATE,
    UNTIMED,
    encoder_inputs,
    largest_gap,
    load,
    make_request,
    random_features,
    save_case,
    save_overflowing_t5,
    scored,
    search,
    timestamp_rules,
    tokens_of,
)
from tests.features.oracle import EXACT, greedy
from tests.models.oracle import TOLERANCE
from tests.tiny import LLAMA, edit_json, edited_weights, random_prompt, save_lora, save_soft_prompt

VOCAB = LLAMA["vocab_size"]
SHAPES = [(1, 0), (21, 70), (64, 0), (150, 3)]  # of the source and the decoder's prompt


def assert_same_logits(folder, name, model=None):
    """Decoder prompts are cut into chunks that do not line up with pages, and most sources exceed the budget."""
    model, requests = model or load(folder), [make_request(name, scored(), *shape) for shape in SHAPES]
    with LLM(folder, max_num_batched_tokens=37, **EXACT) as llm:
        outputs = llm.generate(requests)
    for request, output in zip(requests, outputs, strict=True):
        assert largest_gap(model, request, output) < TOLERANCE
    assert tokens_of(outputs[-1]) == search(model, requests[-1])


def assert_same_search(folder, requests, settings=lambda model: {}, **options):
    model = load(folder)
    with LLM(folder, **EXACT | options) as llm:
        outputs = llm.generate(requests)
    assert [tokens_of(output) for output in outputs] == [search(model, each, **settings(model)) for each in requests]
    return outputs


@pytest.mark.parametrize("case", CASES)
def test_logits_encoder_states_and_greedy_tokens(folder_of, case):
    assert_same_logits(folder_of(case), case)


@pytest.mark.parametrize("case", ["t5", "t5 with relu, tied"])
def test_t5_as_transformers_4_saves_it(tmp_path, case):
    """There, only `tie_word_embeddings` says whether the decoder's output is scaled."""
    model = load(save_case(tmp_path, case))
    drop = ["scale_decoder_outputs", "tie_word_embeddings", "dense_act_fn", "is_gated_act"]
    edit_json(tmp_path / "config.json", drop, **({"tie_word_embeddings": False} if case == "t5" else {}))
    with edited_weights(tmp_path) as tensors:
        tensors |= {
            f"{stack}.embed_tokens.weight": tensors["shared.weight"].clone() for stack in ("encoder", "decoder")
        }
    assert_same_logits(tmp_path, case, model)


def test_t5_beyond_the_range_of_float16(tmp_path):
    assert_same_logits(save_overflowing_t5(tmp_path), "t5")


def test_a_16_bit_cache_stays_close(folder, name):
    request = make_request(name, scored(), 150, 3)
    with LLM(folder, **EXACT | {"dtype": "auto"}) as llm:
        [output] = llm.generate(request)
    assert largest_gap(load(folder), request, output) < 0.5


@pytest.mark.parametrize("rules", [{}, {"length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2}])
def test_beams(folder, name, rules):
    """Some of the biases make beams end early, and some do not."""
    reasons, model = set(), load(folder)
    with LLM(folder, **EXACT) as llm:
        for bias, shape in zip((0.0, 2.0, 4.0, 6.0), SHAPES, strict=True):
            params = SamplingParams(max_tokens=16, beam_width=4, n=3, logit_bias={EOS: bias}, **rules)
            [output] = llm.generate(request := make_request(name, params, *shape))
            assert tokens_of(output) == search(model, request, sequence_bias=[[[EOS], bias]], **rules)
            reasons |= {beam.finish_reason for beam in output.outputs}
    assert reasons == {"stop", "length"}


def test_penalties_count_the_decoders_tokens_and_not_the_source(folder_of):
    rules = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    assert_same_search(folder_of("bart"), [make_request("bart", greedy(30, **rules), 400, 9)], lambda _: rules)


@pytest.mark.parametrize(
    "rules",
    [
        {"forced_bos_token_id": 7, "forced_eos_token_id": EOS},
        {"suppress_tokens": list(range(0, 256, 2)), "begin_suppress_tokens": list(range(1, 290, 2))},
        {"forced_bos_token_id": 7, "begin_suppress_tokens": list(range(8, 290))},
    ],
    ids=["forced", "suppressed", "both"],
)
@pytest.mark.parametrize("options", [{}, {"speculate": "lookahead", "num_speculative_tokens": 12}], ids=["", "drafts"])
def test_forced_and_suppressed_tokens(tmp_path, rules, options):
    edit_json(save_case(tmp_path, "bart") / "generation_config.json", drop=["_from_model_config"], **rules)
    searches = [greedy(1), greedy(2), greedy(40), greedy(9, beam_width=3, n=3)]
    requests = [make_request("bart", params, *shape) for params in searches for shape in SHAPES[1:3]]
    outputs = assert_same_search(tmp_path, requests, **options)
    assert {each.finish_reason for output in outputs for each in output.outputs} == {"length"}


def test_what_overrides_forced_tokens(tmp_path):
    edit_json(save_case(tmp_path, "bart") / "generation_config.json", forced_bos_token_id=290, forced_eos_token_id=EOS)
    with LLM(tmp_path, **EXACT) as llm:
        endless, matched = llm.generate([[1, 2, 3]] * 2, [greedy(5, ignore_eos=True), greedy(5, regex="[a-c]{9}")])
    assert tokens_of(endless) == search(load(tmp_path), Request([1, 2, 3], greedy(5)), forced_eos_token_id=None)
    assert (endless.decoder_prompt_token_ids, matched.decoder_prompt_token_ids) == ([START], [START, 290])
    assert len(matched.outputs[0].text) == 5 and set(matched.outputs[0].text) <= set("abc")


def test_forced_decoder_ids_with_a_gap(tmp_path):
    edit_json(save_case(tmp_path, "t5") / "generation_config.json", forced_decoder_ids=[[1, 5], [3, 6]])
    with LLM(tmp_path, **EXACT) as llm:
        [[tokens]] = map(tokens_of, llm.generate([1, 2, 3], greedy(8)))
    model = load(tmp_path)
    [[free]] = search(model, Request([1, 2, 3], greedy(1), decoder_prompt=[5]))
    [rest] = search(model, Request([1, 2, 3], greedy(5), decoder_prompt=[5, free, 6]))
    assert tokens == [5, free, 6, *rest]


@pytest.mark.parametrize("options", [{}, {"speculate": "lookahead", "num_speculative_tokens": 12}], ids=["", "drafts"])
def test_whispers_timestamp_rules(folder_of, options):
    early = {id: 5 - 0.4 * (id - NO_TIMESTAMPS) for id in range(NO_TIMESTAMPS + 1, VOCAB)}  # so that they last
    searches = [greedy(40, logit_bias=early), greedy(20, logit_bias=early, beam_width=3, n=2)]
    requests = [Request(TIMED, params, encoder_features=random_features(i)) for i in range(3) for params in searches]

    def settings(model):
        return timestamp_rules(model, TIMED) | {"sequence_bias": [[[id], bias] for id, bias in early.items()]}

    outputs = assert_same_search(folder_of("whisper"), requests, settings, **options)
    assert max(sum(token > NO_TIMESTAMPS for token in tokens_of(output)[0]) for output in outputs[::2]) >= 5


def test_whisper_with_no_prompt_follows_its_forced_ids(tmp_path):
    path = save_case(tmp_path, "whisper") / "generation_config.json"
    edit_json(path, forced_decoder_ids=[[1, GERMAN], [2, TRANSCRIBE]])
    with LLM(tmp_path, **EXACT) as llm:
        [output] = llm.generate(Request([], greedy(20), encoder_features=random_features()))
    [tokens] = tokens_of(output)
    whole = output.decoder_prompt_token_ids + tokens
    assert [whole[4:]] == search(
        load(tmp_path), Request(UNTIMED, greedy(len(whole) - 4), encoder_features=random_features())
    )
    assert whole[:4] == UNTIMED


@pytest.mark.parametrize(
    ("drop", "settings", "markers"),
    [
        (["lang_to_id", "task_to_id"], {"is_multilingual": False, "forced_decoder_ids": [[1, NO_TIMESTAMPS]]}, []),
        (["forced_decoder_ids"], {"language": "german"}, [GERMAN, TRANSCRIBE]),
        ([], {"language": "<|de|>", "task": "translate"}, [GERMAN, TRANSLATE]),
        (["forced_decoder_ids"], {"task": "translate"}, [ENGLISH, TRANSLATE]),
        (["forced_decoder_ids"], {}, [ENGLISH]),
    ],
    ids=["English only", "language", "language and task", "task", "neither"],
)
def test_whisper_with_no_prompt_starts_as_in_transformers(tmp_path, drop, settings, markers):
    edit_json(save_case(tmp_path, "whisper") / "generation_config.json", drop, **settings)
    request = Request([], greedy(4, logit_bias={ENGLISH: 100}), encoder_features=random_features())
    with LLM(tmp_path, **EXACT) as llm:
        [output] = llm.generate(request)
    start = [START, *markers, NO_TIMESTAMPS]
    assert (output.decoder_prompt_token_ids + tokens_of(output)[0])[: len(start)] == start
    theirs = load(tmp_path).generate(**encoder_inputs(request), max_new_tokens=1, return_dict_in_generate=True)
    assert theirs.sequences[0, :-1].tolist() in (start, [GERMAN if id == ENGLISH else id for id in start])


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_adapters_of_every_layer_equal_peft(folder, name, tmp_path, settings):
    model, plain = load(folder), make_request(name, scored(8), 70, 3)
    tuned = save_lora(model, tmp_path, task_type=None, deviation=0.05, **settings)
    with LLM(folder, **EXACT) as llm:
        adapted, unadapted = llm.generate([dataclasses.replace(plain, lora=tmp_path), plain])
    assert largest_gap(tuned, plain, adapted) < TOLERANCE
    assert largest_gap(model, plain, unadapted) < TOLERANCE < largest_gap(tuned, plain, unadapted) / 30


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("t5", ["q", "v"]),
        ("t5", r".*EncDecAttention\.k"),
        ("bart", r".*encoder_attn\.v_proj"),
        ("bart", r".*\.encoder\..*fc1"),
    ],
)
def test_an_adapter_of_a_few_layers_gets_no_cached_work_of_the_base_model(folder_of, tmp_path, case, targets):
    model, request = load(folder_of(case)), make_request(case, scored(8), 70, 40)
    tuned = save_lora(model, tmp_path, task_type="SEQ_2_SEQ_LM", target_modules=targets)
    plain = dataclasses.replace(request, params=greedy(8, return_generation_logits=True))
    with LLM(folder_of(case), **EXACT) as llm:
        [base], [after] = llm.generate(plain), llm.generate(dataclasses.replace(plain, lora=tmp_path))
        [adapted] = llm.generate(dataclasses.replace(request, lora=tmp_path))
    assert largest_gap(tuned, request, adapted) < TOLERANCE
    assert torch.equal(after.outputs[0].generation_logits, adapted.outputs[0].generation_logits)
    assert not torch.equal(after.outputs[0].generation_logits, base.outputs[0].generation_logits)


@pytest.mark.parametrize("case", ["t5", "bart of odd sizes, scaled, with relu"])
@pytest.mark.parametrize("stacks", [None, 1], ids=["peft's default", "encoder only"])
def test_prompt_tuning_equals_peft(folder_of, tmp_path, case, stacks):
    """By default PEFT saves rows for the decoder too, which its `generate` never uses."""
    settings = {"task_type": "SEQ_2_SEQ_LM", "num_transformer_submodules": stacks}
    tuned = save_soft_prompt(load(folder_of(case)), tmp_path, deviation=1.0, **settings)
    request = make_request(case, greedy(12, return_generation_logits=True), 9, prompt_embedding_table=tmp_path)
    with LLM(folder_of(case), **EXACT) as llm:
        [output] = llm.generate(request)
    wanted = {"max_new_tokens": 12, "use_cache": False, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.cat(tuned.generate(**encoder_inputs(request), **wanted).logits)
    assert (output.outputs[0].generation_logits - expected).abs().max() < TOLERANCE


def test_rows_of_a_table_in_the_source(folder_of):
    model, table = load(folder_of("t5")), torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    request = Request([*random_prompt(9), VOCAB + 2, VOCAB, 4], scored(8), prompt_embedding_table=table)
    with LLM(folder_of("t5"), **EXACT) as llm:
        [output] = llm.generate(request)
    rows = torch.cat([model.shared.weight, table])[request.prompt]
    assert largest_gap(model, request, output, {"inputs_embeds": rows[None]}) < TOLERANCE

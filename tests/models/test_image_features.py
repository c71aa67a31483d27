"""Images with the engine's other features. Whatever only changes speed must leave the same bits."""

import dataclasses

import pytest
import torch

from headlong import LLM, Request, RequestError, SamplingParams
from tests import learned
from tests.learned import QwenMTP
from tests.models.oracle import TOLERANCE
from tests.models.test_images import CHATS, GREEDY, SCORED, SMALL, TALL, WIDE, answers
from tests.tiny import LLAMA, edited_weights, save_llama, save_lora, save_tuned
from tests.vision import ask, family_of, load, logits_of, noise, reference_logits, save_vision_model

LISTED = SamplingParams(**GREEDY | {"max_tokens": 40}, logprobs=3)


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_vl_moe", "gemma3", "gemma4", "mistral3", "idefics3"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp(name), name)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **SMALL, max_loras=2) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(folder):
    return bits(answers(folder, LISTED, max_num_seqs=1, enable_prefix_caching=False, speculate="off"))


def bits(outputs):
    return [[(each.token_ids, each.logprobs) for each in output.outputs] for output in outputs]


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 13, "max_num_seqs": 3},
        {"max_num_batched_tokens": 29, "chunking_policy": "equal_progress", "speculate": "suffix"},
        {"speculate": "lookahead", "enforce_eager": True},
    ],
    ids=["chunks", "suffix", "lookahead"],
)
def test_speed_options_change_no_bit(folder, alone, options):
    assert bits(answers(folder, LISTED, **options)) == alone


def test_a_draft_model_changes_no_bit(folder, alone, tmp_path):
    for draft in (save_llama(tmp_path), folder):
        with LLM(folder, **SMALL, draft_model=draft, num_speculative_tokens=3) as llm:
            assert bits(llm.chat([messages for messages, _ in CHATS], LISTED)) == alone
            assert llm.stats().draft_tokens


def test_an_mtp_layer_changes_no_bit(tmp_path):
    alone = bits(answers(own := save_vision_model(tmp_path, "qwen3_5"), LISTED, speculate="off"))
    with edited_weights(own) as tensors:
        layer = next(name for name in tensors if name.endswith("self_attn.q_proj.weight")).partition("self_attn")[0]
        tensors |= {name.replace(layer, "mtp.layers.0."): x.clone() for name, x in tensors.items() if layer in name}
        tensors |= {f"mtp.{name}.weight": torch.zeros(64) for name in ("norm", *QwenMTP.NORMS)}
        tensors["mtp.fc.weight"] = torch.eye(64).repeat(1, 2)
    with LLM(own, **SMALL, speculate="draft", num_speculative_tokens=3, max_num_batched_tokens=37) as llm:
        assert bits(llm.chat([messages for messages, _ in CHATS], LISTED)) == alone
        assert llm.stats().draft_tokens


def test_learned_drafters_change_no_bit(tmp_path, monkeypatch):
    folder, target = save_vision_model(tmp_path / "model", "qwen3_vl"), save_llama(tmp_path / "llama")
    alone = bits(answers(folder, LISTED, speculate="off"))
    monkeypatch.setattr(learned, "VOCAB", LLAMA["vocab_size"])
    for kind in (learned.Medusa, learned.ReDrafter, learned.Eagle, learned.Eagle3):
        draft = kind(target).save(tmp_path / kind.__name__)
        with LLM(folder, **SMALL, draft_model=draft, num_speculative_tokens=3, max_num_batched_tokens=37) as llm:
            assert bits(llm.chat([messages for messages, _ in CHATS], LISTED)) == alone
            assert llm.stats().draft_tokens


def test_soft_rows_around_an_image_stand_for_the_tokens_that_they_copy(folder, name, llm):
    first, *others, last = ids = llm.get_tokenizer().encode(f"abc{family_of(name)[1]}def")
    table, soft = load(folder).get_input_embeddings()(torch.tensor([first, last])), llm.info.vocab_size
    data = {"multi_modal_data": {"image": WIDE}}
    requests = (
        Request(ids, SCORED, **data),
        Request([soft, *others, soft + 1], SCORED, **data, prompt_embedding_table=table),
    )
    assert torch.equal(*map(logits_of, llm.generate(list(requests))))


def test_preemption_changes_no_bit(folder):
    params = dataclasses.replace(LISTED, max_tokens=200)
    with LLM(folder, **SMALL | {"kv_cache_tokens": 512}, enable_prefix_caching=False) as llm:
        together = llm.chat([messages for messages, _ in CHATS * 2], params)
        assert llm.stats().preemptions
    assert bits(together) == bits(answers(folder, params)) * 2


def test_a_follow_up_reuses_its_images_and_another_image_does_not(folder, llm):
    first = [ask("Some words that fill a page or two, before", WIDE, "and some that come after it, as well.")]
    second = [*first, {"role": "assistant", "content": "Yes"}, ask(TALL, "And now?")]
    changed = WIDE.copy()
    changed.putpixel((0, 0), (0, 0, 0))
    other = [ask(first[0]["content"][0]["text"], changed, first[0]["content"][2]["text"])]
    outputs = [llm.chat(messages, LISTED)[0] for messages in (first, second, other)]
    assert outputs[1].num_cached_tokens > len(outputs[0].prompt_token_ids) - 32
    assert outputs[2].num_cached_tokens <= 48
    chats = [(messages, None) for messages in (first, second, other)]
    assert bits(outputs) == bits(answers(folder, LISTED, chats, enable_prefix_caching=False))


def test_pages_on_disk_change_no_bit(folder, alone, tmp_path):
    answers(folder, LISTED, kv_cache_dir=tmp_path)
    again = answers(folder, LISTED, kv_cache_dir=tmp_path)
    assert again[0].num_cached_tokens and bits(again) == alone


def test_samples_beams_and_grammars_get_transformers_log_probs(folder, name, llm):
    (messages, images), model = CHATS[0], load(folder)
    text = {"max_tokens": 5, "logprobs": 0, "ignore_eos": True, "bad_words": [[299], [300]], "prompt_logprobs": 0}
    for own in ({"n": 3, "seed": 1}, {"beam_width": 3, "n": 3}, {"regex": "[a-f]{9}"}):
        [output] = llm.chat(messages, SamplingParams(**text | own))
        for each in output.outputs:
            wanted = reference_logits(model, name, dataclasses.replace(output, outputs=[each]), images).log_softmax(-1)
            ids, listed = output.prompt_token_ids[1:] + each.token_ids, output.prompt_logprobs[1:] + each.logprobs
            ours = torch.tensor([entries[id].logprob for id, entries in zip(ids, listed, strict=True)])
            assert (ours - wanted[range(len(ids)), ids]).abs().max() < TOLERANCE


def test_quantized_weights_stay_close_and_keep_their_bits(folder, name):
    """Close means far closer than the model's own logits for images of the same sizes."""
    (_, images), model = CHATS[0], load(folder)
    [output] = answers(folder, chats=CHATS[:1], quantization="int8")
    others = [noise(image.height, image.width, seed=9) for image in images]
    own, other = (logits_of(output) - reference_logits(model, name, output, each) for each in (images, others))
    assert 0 < own.abs().median() < other.abs().median() / 4
    whole, chunked = (answers(folder, LISTED, quantization="int8", max_num_batched_tokens=n) for n in (512, 21))
    assert bits(whole) == bits(chunked)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_an_adapter_of_all_linear_layers_equals_peft(folder, name, llm, tmp_path, settings):
    model = load(folder)
    linear = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [path for path in linear if path != "lm_head"]
    tuned = save_lora(model, tmp_path, target_modules=targets, task_type=None, **settings)
    messages, images = CHATS[0]
    outputs = llm.chat([messages] * 2, SCORED, lora_request=[tmp_path, None])
    for output, reference in zip(outputs, (tuned, model), strict=True):
        assert (logits_of(output) - reference_logits(reference, name, output, images)).abs().max() < TOLERANCE


def test_an_adapter_whose_tower_cannot_be_applied_serves_only_text(folder, llm, tmp_path):
    model = load(folder)
    embedder = next(
        path
        for path, _ in model.named_modules()
        if path.endswith(("patch_embed", "patch_embedder", "patch_conv", "patch_embedding"))
    )
    tuned = save_tuned(
        model,
        tmp_path,
        target_modules=r".*(language|text)_model.*q_proj",
        modules_to_save=[embedder],
        save_embedding_layers=False,
    )
    [output] = llm.chat([ask("Only words")], SCORED, lora_request=tmp_path)
    wanted = tuned(input_ids=torch.tensor([output.prompt_token_ids])).logits[0]
    assert (output.context_logits - wanted).abs().max() < TOLERANCE
    with pytest.raises(RequestError, match=r"cannot be used with this adapter.*patch_"):
        llm.chat(CHATS[0][0], SCORED, lora_request=tmp_path)

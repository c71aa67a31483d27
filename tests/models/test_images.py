"""Every vision family, from a chat's image files to its logits, against transformers on random weights."""

import functools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from headlong import LLM, LoRA, ModelError, RequestError, SamplingParams
from tests.models.oracle import TOLERANCE
from tests.tiny import edited_weights
from tests.vision import (
    IMAGE,
    MODELS,
    VIDEO,
    ask,
    family_of,
    image_processor,
    load,
    logits_of,
    noise,
    reference_logits,
    save_vision_model,
)

SMALL = {"device": "cpu", "dtype": "float32", "threads": 1, "kv_cache_tokens": 4096, "max_num_seqs": 8}
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logit_bias": {IMAGE: -100, VIDEO: -100}}
SCORED = SamplingParams(**GREEDY, return_context_logits=True, return_generation_logits=True)
WIDE, TALL, TINY = noise(45, 70), noise(101, 37, seed=1), noise(9, 11, seed=2)
CHATS = [
    ([ask("Compare this one", WIDE, " with", TALL, "in a few words.")], [WIDE, TALL]),
    ([ask(TINY, "And this?")], [TINY]),
    ([ask(WIDE, WIDE)], [WIDE, WIDE]),
]


def gaps_to_transformers(folder, name, **options):
    """The largest gap in each row of logits, for a batch whose chunks line up with neither pages nor images."""
    with LLM(folder, **SMALL | {"max_num_batched_tokens": 37} | options) as llm:
        outputs = llm.chat([messages for messages, _ in CHATS], SCORED)
    model = load(folder)
    wanted = [reference_logits(model, name, output, images) for output, (_, images) in zip(outputs, CHATS, strict=True)]
    return (torch.cat([logits_of(output) for output in outputs]) - torch.cat(wanted)).abs().amax(-1)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))


def answers(folder, params=SCORED, chats=CHATS, **options):
    with LLM(folder, **SMALL | options) as llm:
        return llm.chat([messages for messages, _ in chats], params)


@pytest.mark.parametrize("name", MODELS)
def test_logits(folder_of, name):
    assert gaps_to_transformers(folder_of(name), name).max() < TOLERANCE


def write_out(name, inputs):
    """The text that transformers' processor puts in the place of one image's placeholder."""
    if name == "mistral3":  # whose processor cannot be imported without torchvision
        rows, columns = (int(side) // 8 for side in inputs["image_sizes"][0])
        return (("[IMG]" * columns + "[IMG_BREAK]") * rows).removesuffix("[IMG_BREAK]") + "[IMG_END]"
    token, second, opener, closer, *_ = family_of(name)[2]
    own = SimpleNamespace(
        image_token=token,
        boi_token=opener,
        eoi_token=closer,
        full_image_sequence=f"\n\n{opener}{token * 36}{closer}\n\n",
        image_processor=image_processor(name),
        fake_image_token=second,
        global_image_tag=opener,
        image_seq_len=16,
    )
    kind = getattr(transformers, {"qwen3_vl": "Qwen3VL"}.get(name, name.title()) + "Processor")
    return kind.replace_image_token(own, inputs, 0)


_PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
SETTINGS = {
    "qwen3_vl": [{"size": {"shortest_edge": 1000, "longest_edge": 1500}}],
    "gemma3": [_PAN | {"pan_and_scan_min_ratio_to_activate": 1.2}],
    "gemma4": [{"max_soft_tokens": 140}],
    "mistral3": [{"size": {"longest_edge": 30}}],
    "idefics3": [{"do_image_splitting": False}, {"size": {"longest_edge": 96}}, {"size": {"longest_edge": 32}}],
}


@pytest.mark.parametrize("name", SETTINGS)
def test_every_shape_gets_transformers_tokens_and_pixels(folder_of, name):
    model, tokenizer = load(folder_of(name)), transformers.AutoTokenizer.from_pretrained(folder_of(name))
    placeholder, extra = family_of(name)[1], {"return_row_col_info": True} if name == "idefics3" else {}
    token = "<|image_pad|>" if name == "qwen3_vl" else placeholder
    with LLM(folder_of(name), **SMALL) as llm:
        for settings in ({}, *SETTINGS[name]):
            for size in [(5, 9), (32, 32), (33, 64), (200, 131), (12, 300), (190, 11), (60, 84)]:
                image, text = noise(*size), f"Look:\n{placeholder}\nWell?"
                given = {"multi_modal_data": {"image": image}, "mm_processor_kwargs": settings}
                [output] = llm.generate({"prompt": text} | given, SCORED)
                written = write_out(name, image_processor(name, **settings)([image], **extra))
                assert output.prompt_token_ids == tokenizer.encode(text.replace(token, written)), (size, settings)
                wanted = reference_logits(model, name, output, [image], **settings)
                assert (logits_of(output) - wanted).abs().max() < TOLERANCE, (size, settings)


@pytest.mark.parametrize("name", SETTINGS)
def test_token_ids_may_hold_a_placeholder_or_all_of_an_images_tokens(folder_of, name):
    with LLM(folder_of(name), **SMALL) as llm:
        for image in (WIDE, noise(3, 3)):
            text, data = f"a{family_of(name)[1]}b", {"multi_modal_data": {"image": [image]}}
            [first] = llm.generate({"prompt": text} | data, SCORED)
            for ids in (llm.get_tokenizer().encode(text), first.prompt_token_ids):
                [output] = llm.generate({"prompt_token_ids": ids} | data, SCORED)
                assert torch.equal(logits_of(output), logits_of(first))
            [output] = llm.generate({"prompt": text} | data, SCORED, tokenization_kwargs={"add_special_tokens": False})
            assert torch.equal(logits_of(output), logits_of(first))
        for prompt in ({"prompt": "a"}, {"prompt": text * 2}, {"prompt_token_ids": [1, 2]}):
            with pytest.raises(RequestError, match="needs one for each image: 1"):
                llm.generate(prompt | data)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_thinnest_images_are_taken(folder_of, name):
    chats = [([ask(noise(*size), "?")], None) for size in [(1, 1), (1, 9000), (9000, 1)]]
    assert all(len(output.outputs[0].token_ids) == 6 for output in answers(folder_of(name), chats=chats))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "mistral3"])
def test_max_image_tokens_scales_an_image_down(folder_of, name):
    [output] = answers(folder_of(name), chats=[([ask(noise(200, 300), "?")], None)], max_image_tokens=12)
    assert 6 <= output.prompt_token_ids.count(IMAGE) <= 12


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_a_video_beside_an_image(folder_of, tmp_path, name):
    folder = shutil.copytree(folder_of(name), tmp_path / "model")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    settings["size"]["longest_edge"] = 6 * 24 * 32
    (folder / "video_preprocessor_config.json").write_text(json.dumps(settings))
    frames, video = [noise(48, 64, seed) for seed in range(5)], "<|vision_start|><|video_pad|><|vision_end|>"
    data = {"image": TINY, "video": (np.stack(frames), {"fps": 10, "frames_indices": [0, 4, 8, 12, 16]})}
    with LLM(folder, **SMALL, max_num_batched_tokens=37) as llm:
        [output] = llm.generate({"prompt": f"a{video}b{family_of(name)[1]}c", "multi_modal_data": data}, SCORED)
        text = llm.get_tokenizer().decode(output.prompt_token_ids, skip_special_tokens=False)
        part = {"type": "video", "video": frames, "fps": 2.5}
        [chat] = llm.chat([{"role": "user", "content": [part]}], SCORED)
    tokens = video.replace("<|video_pad|>", "<|video_pad|>" * 12)
    written = "".join(f"<{time} seconds>{tokens}" for time in (0.2, 1.0, 1.6))
    assert text.startswith(f"a{written}b")
    assert llm.get_tokenizer().decode(chat.prompt_token_ids, skip_special_tokens=False) == f"u:\n{written};a:"

    processor, ids = image_processor(name), torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])
    small = [frame.resize((32, 24), Image.Resampling.BICUBIC) for frame in (*frames, frames[-1])]
    patches = processor(small, return_tensors="pt")["pixel_values"].view(3, 2, 48, 3, 2, 16)[:, :, :, :, 0]
    wanted = load(folder)(
        input_ids=ids,
        **processor([TINY], return_tensors="pt"),
        pixel_values_videos=patches.permute(0, 2, 3, 1, 4).reshape(-1, 96),
        video_grid_thw=torch.tensor([[3, 6, 8]]),
        mm_token_type_ids=(ids == IMAGE).int() + 2 * (ids == VIDEO).int(),
    )
    assert (logits_of(output) - wanted.logits[0]).abs().max() < TOLERANCE


def without_tensors(folder, copy, part):
    with edited_weights(shutil.copytree(folder, copy)) as tensors:
        for name in [name for name in tensors if part in name]:
            del tensors[name]
    return copy


WORDS = [([ask("Only words")], None)]


@pytest.mark.parametrize("part", ["vision_tower", "multi_modal_projector"])
def test_a_checkpoint_without_its_encoder_or_its_projector_serves_text(folder_of, tmp_path, part):
    [whole] = answers(folder_of("gemma3"), chats=WORDS)
    with LLM(without_tensors(folder_of("gemma3"), tmp_path / "model", part), **SMALL) as llm:
        assert torch.equal(logits_of(llm.chat(WORDS[0][0], SCORED)[0]), logits_of(whole))
        with pytest.raises(RequestError, match="image"):
            llm.chat(CHATS[0][0], SCORED)


def test_a_damaged_tower_is_refused_with_the_way_to_serve_text(folder_of, tmp_path):
    folder = without_tensors(folder_of("gemma3"), tmp_path / "model", "layer_norm2")
    with pytest.raises(ModelError, match=r"layer_norm2.* is missing; language_model_only"):
        LLM(folder, **SMALL)
    assert answers(folder, chats=WORDS, language_model_only=True)[0].outputs[0].token_ids


def test_an_adapter_as_arrays_changes_the_language_model_and_not_the_tower(folder_of):
    config = load(folder_of("gemma3")).config.text_config
    size = config.hidden_size + config.num_attention_heads * config.head_dim
    lora = LoRA(1, np.random.default_rng(0).normal(size=(1, size)), [[1, 0, 1]])  # q_proj of layer 0, at rank 1
    logits = []
    for language_model_only in (False, True):
        with LLM(folder_of("gemma3"), **SMALL, language_model_only=language_model_only) as llm:
            logits.append(list(map(logits_of, llm.chat([WORDS[0][0]] * 2, SCORED, lora_request=[lora, None]))))
    assert torch.equal(logits[0][0], logits[1][0]) and not torch.equal(*logits[0])

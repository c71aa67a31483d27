"""Requests and checkpoints that encoder-decoders refuse."""

import shutil

import pytest
import torch

from headlong import LLM, ModelError, Request, RequestError
from headlong.types.errors import HeadlongError
from tests.encoder_decoders import BINS, FRAMES, UNTIMED, make_request, random_features, tokens_of
from tests.features.oracle import EXACT, greedy
from tests.tiny import edit_json, edited_weights

FEATURES = random_features()


@pytest.fixture(scope="module")
def engines(folder_of, tiny_model):
    with (
        LLM(folder_of("t5"), **EXACT) as t5,
        LLM(folder_of("bart"), **EXACT) as bart,
        LLM(folder_of("whisper"), **EXACT) as whisper,
        LLM(tiny_model, **EXACT) as llama,
    ):
        yield {"t5": t5, "bart": bart, "whisper": whisper, "llama": llama}


def with_one(value):
    features = FEATURES.clone()
    features[77, 3] = value
    return features


def test_what_each_model_says_that_it_takes(engines):
    assert engines["llama"].info.model.encoder is None
    assert engines["t5"].info.model.encoder.feature_shape is None
    assert tuple(engines["whisper"].info.model.encoder.feature_shape) == (FRAMES, BINS)
    assert [engines[name].info.limits.max_source_len for name in ("t5", "bart")] == [2048, 512]
    assert engines["llama"].generate([1], greedy(1))[0].decoder_prompt_token_ids is None


@pytest.mark.parametrize(
    ("case", "fields", "field", "cause"),
    [
        ("whisper", {"encoder_features": FEATURES.T}, "encoder_features", f"{FRAMES}, {BINS}"),
        ("whisper", {"encoder_features": FEATURES[:-2]}, "encoder_features", f"{FRAMES}, {BINS}"),
        ("whisper", {"encoder_features": FEATURES.flatten()}, "encoder_features", f"{FRAMES}, {BINS}"),
        ("whisper", {"encoder_features": with_one(torch.nan)}, "encoder_features", "NaN"),
        ("whisper", {"encoder_features": with_one(-torch.inf)}, "encoder_features", "inf"),
        ("whisper", {"encoder_features": "speech.wav"}, "encoder_features", ""),
        ("whisper", {}, "encoder_features", ""),
        ("whisper", {"encoder_features": FEATURES, "encoder_output_length": FRAMES}, "encoder_output_length", "70"),
        ("whisper", {"encoder_features": FEATURES, "prompt": UNTIMED * 50}, "prompt", "200"),
        ("t5", {"encoder_features": FEATURES}, "encoder_features", ""),
        ("t5", {"prompt": []}, "prompt", "empty"),
        ("t5", {"prompt": [1] * 2049}, "prompt", "2048"),
        ("t5", {"prompt": [301]}, "prompt", "301"),
        ("t5", {"position_ids": [0, 1, 2, 3]}, "position_ids", ""),
        ("t5", {"encoder_output_length": 5}, "encoder_output_length", "4"),
        ("t5", {"decoder_prompt": [301]}, "decoder_prompt", "301"),
        ("t5", {"decoder_prompt": 5}, "decoder_prompt", ""),
        ("t5", {"decoder_prompt": "\ud800"}, "decoder_prompt", "Unicode"),
        ("bart", {"prompt": [1] * 513}, "prompt", "512"),
        ("bart", {"prompt": [1] * 512, "decoder_prompt": [1] * 511}, "decoder_prompt", "512"),
        ("llama", {"decoder_prompt": "a"}, "decoder_prompt", ""),
        ("llama", {"encoder_features": FEATURES}, "encoder_features", ""),
        ("llama", {"encoder_output_length": 4}, "encoder_output_length", ""),
        ("llama", {"params": greedy(return_encoder_output=True)}, "return_encoder_output", ""),
    ],
)
def test_a_bad_request_is_refused_by_name(engines, case, fields, field, cause):
    with pytest.raises(RequestError, match=cause or None) as refusal:
        engines[case].generate(Request(**{"prompt": UNTIMED, "params": greedy()} | fields))
    assert refusal.value.field == field


@pytest.mark.parametrize(("case", "length"), [("bart", 512), ("whisper", FRAMES // 2)])
def test_the_longest_source_and_output_and_the_right_length_are_taken(engines, case, length):
    request = make_request(case, greedy(None, ignore_eos=True), length, encoder_output_length=length)
    [output] = engines[case].generate(request)
    assert len(output.decoder_prompt_token_ids + tokens_of(output)[0]) == {"bart": 512, "whisper": 200}[case]


@pytest.mark.parametrize(
    "convert", [torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.double, lambda x: x.T.contiguous().T]
)
def test_features_may_be_any_array(engines, convert):
    requests = [Request(UNTIMED, greedy(logprobs=0), encoder_features=x) for x in (FEATURES, convert(FEATURES))]
    first, second = engines["whisper"].generate(requests)
    assert first.outputs == second.outputs


def assert_refused(folder, cause):
    with pytest.raises(ModelError) as refusal:
        LLM(folder, **EXACT)
    assert cause in str(refusal.value).replace(str(folder), "")  # which is named after the test


@pytest.mark.parametrize(
    ("case", "file", "changes"),
    [
        ("t5", "config.json", {"feed_forward_proj": "gated-mish", "dense_act_fn": "mish"}),
        ("t5", "config.json", {"relative_attention_max_distance": 0}),
        ("t5", "config.json", {"num_heads": 0}),
        ("bart", "config.json", {"decoder_attention_heads": 5}),
        ("bart", "config.json", {"encoder_attention_heads": 2}),
        ("bart", "config.json", {"activation_function": "mish"}),
        ("whisper", "config.json", {"num_mel_bins": "many"}),
        ("whisper", "generation_config.json", {"suppress_tokens": "all"}),
        ("whisper", "generation_config.json", {"forced_decoder_ids": [1, 2]}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_setting_is_refused_by_name(folder_of, tmp_path, case, file, changes):
    edit_json(shutil.copytree(folder_of(case), tmp_path / "model") / file, **changes)
    [(setting, value), *_] = changes.items()
    assert_refused(tmp_path / "model", "mish" if "mish" in str(value) else setting)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("decoder_start_token_id", 301),
        ("forced_bos_token_id", 301),
        ("forced_eos_token_id", 301),
        ("forced_decoder_ids", [[1, None], [2, 301]]),
        ("lang_to_id", {"<|en|>": 301}),
        ("no_timestamps_token_id", 300),
    ],
)
def test_a_token_outside_the_vocabulary_is_refused_by_name(folder_of, tmp_path, setting, value):
    edit_json(shutil.copytree(folder_of("bart"), tmp_path / "model") / "generation_config.json", **{setting: value})
    assert_refused(tmp_path / "model", setting)


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("t5", "decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
        ("t5", "decoder.block.2.layer.1.EncDecAttention.k.weight"),
        ("bart", "model.encoder.embed_positions.weight"),
        ("whisper", "model.encoder.conv2.weight"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_bad_tensor_is_refused_by_name(folder_of, tmp_path, case, tensor, fault):
    with edited_weights(shutil.copytree(folder_of(case), tmp_path / "model")) as tensors:
        whole = tensors.pop(tensor)
        tensors |= {tensor: whole[1:].clone()} if fault == "misshapen" else {}
    assert_refused(tmp_path / "model", tensor.removeprefix("model."))


@pytest.mark.parametrize(("target", "draft"), [("t5", "llama"), ("llama", "t5"), ("whisper", "bart")])
def test_a_draft_model_must_take_the_same_input(folder_of, tiny_model, target, draft):
    model, draft_model = (tiny_model if name == "llama" else folder_of(name) for name in (target, draft))
    with pytest.raises(HeadlongError, match="draft"):
        LLM(model, draft_model=draft_model, **EXACT)

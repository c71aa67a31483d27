"""Tiny encoder-decoders, and what transformers and PEFT compute for any."""

import json
import re

import torch

from headlong import Request, SamplingParams
from tests.tiny import LLAMA, edit_json, edited_weights, random_prompt, save_byte_tokenizer, save_model

# Special tokens follow the 256 bytes, in Whisper's order. All that come after NO_TIMESTAMPS are its timestamps.
EOS, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = range(256, 265)
TIMED = [START, GERMAN, TRANSCRIBE]
UNTIMED = [*TIMED, NO_TIMESTAMPS]
FRAMES, BINS = 140, 10

_IDS = {"vocab_size": LLAMA["vocab_size"], "decoder_start_token_id": START, "eos_token_id": EOS, "pad_token_id": EOS}
_T5 = _IDS | {
    "architecture": "T5ForConditionalGeneration",
    "d_model": 64,
    "d_kv": 32,  # the heads together are wider than the model
    "d_ff": 112,
    "num_heads": 4,
    "num_layers": 2,
    "relative_attention_num_buckets": 16,
    "relative_attention_max_distance": 20,  # most distances are beyond it
}
_FLAN = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def _stacks(width, heads, inner, layers):
    sizes = {"attention_heads": heads, "ffn_dim": inner, "layers": layers}
    return {"d_model": width} | {
        f"{stack}_{name}": pair[index]
        for name, pair in sizes.items()
        for index, stack in enumerate(("encoder", "decoder"))
    }


_STACKS = _IDS | {"bos_token_id": EOS} | _stacks(64, heads=(4, 4), inner=(112, 96), layers=(2, 3))
_ODD_STACKS = _stacks(54, heads=(3, 3), inner=(75, 41), layers=(2, 1))
_BART = _STACKS | {
    "architecture": "BartForConditionalGeneration",
    "max_position_embeddings": 512,
    "forced_eos_token_id": None,
}
_WHISPER = _STACKS | {
    "architecture": "WhisperForConditionalGeneration",
    "num_mel_bins": BINS,
    "max_source_positions": FRAMES // 2,
    "max_target_positions": 200,
    "begin_suppress_tokens": None,
}
_WHISPER_RULES = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "prev_sot_token_id": PREVIOUS,
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "max_initial_timestamp_index": 4,
    "suppress_tokens": [*range(200, 240), START, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH],
    "begin_suppress_tokens": [*range(100, 200), EOS],
}

MAIN_CASES = {"t5": _FLAN | {"num_decoder_layers": 3}, "bart": _BART, "whisper": _WHISPER}
CASES = MAIN_CASES | {
    "t5 with relu, tied": _T5 | {"num_layers": 3, "num_decoder_layers": 1},
    "t5 of odd sizes, with a large epsilon": _FLAN
    | {"d_model": 54, "d_kv": 10, "d_ff": 75, "num_heads": 3, "layer_norm_epsilon": 0.1}
    | {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128},
    "bart of odd sizes, scaled, with relu": _BART
    | _ODD_STACKS
    | {"scale_embedding": True, "activation_function": "relu"},
    "whisper of odd sizes": _WHISPER | _ODD_STACKS,
}


def save_case(folder, name, **changes):
    """With a byte tokenizer. The weights are rescaled until outputs vary, and depend on the source."""
    config = CASES[name] | changes
    save_byte_tokenizer(save_model(folder, **config))
    generator = torch.Generator().manual_seed(1)
    with edited_weights(folder) as tensors:
        if name.startswith("t5"):
            _rescale(tensors, {"Attention.q.": 1.5 * config["d_kv"] ** -0.5, "relative_attention": 2, "shared": 6})
            if config.get("tie_word_embeddings") is False:  # transformers 5 makes no such head, but loads one
                tensors["lm_head.weight"] = torch.randn(tensors["shared.weight"].shape, generator=generator) / 5
        else:
            _rescale(tensors, {".bias": 0.3, "out_proj.weight": 0.5, "fc2.weight": 0.5, "q_proj.weight": 1.5})
        norms = [key for key in tensors if re.search(r"decoder\.(.*final_)?layer_norm.weight", key)]
        tensors[min(sorted(norms, reverse=True), key=len)][::2] *= -1  # or a tied head would echo its input
        if name.startswith("bart"):
            _rescale(tensors, {"shared": 2})
            tensors["final_logits_bias"].normal_(0, 0.3, generator=generator)
    if name.startswith("whisper"):
        edit_json(folder / "generation_config.json", drop=["_from_model_config"], **_WHISPER_RULES)
    return folder


def _rescale(tensors, factors):
    for part, factor in factors.items():
        for name in filter(lambda name: part in name, tensors):
            tensors[name] *= factor


def random_features(seed=0):
    return torch.randn(FRAMES, BINS, generator=torch.Generator().manual_seed(seed))


def make_request(name, params, length=21, start=0, seed=0, **fields):
    """A source of `length` tokens, or features; and `start` random tokens for the decoder to go on from."""
    tokens = [token % 256 for token in random_prompt(start, seed=1000 + start)]
    if name.startswith("whisper"):
        return Request([*UNTIMED, *tokens], params, encoder_features=random_features(length + seed), **fields)
    return Request(random_prompt(length, seed=length + seed), params, decoder_prompt=tokens or None, **fields)


def scored(max_tokens=30, **params):
    """Greedy, and returning all that `gaps` compares."""
    wanted = {"return_context_logits": True, "return_generation_logits": True, "return_encoder_output": True}
    return SamplingParams(max_tokens=max_tokens, temperature=0, **wanted | params)


def load(folder):
    import transformers  # takes seconds, and most tests do without it

    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def encoder_inputs(request):
    """For a request whose prompt is token ids."""
    if request.encoder_features is not None:
        return {"input_features": torch.as_tensor(request.encoder_features).T[None]}
    ids = torch.tensor([request.prompt])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def decoder_prompt(model, request):
    if request.encoder_features is not None:
        return request.prompt
    return [model.generation_config.decoder_start_token_id, *(request.decoder_prompt or [])]


@torch.no_grad()
def gaps(model, request, output, inputs=None):
    """The largest difference in each row of the encoder's output, and then in each row of logits."""
    prompt, [completion] = decoder_prompt(model, request), output.outputs
    tokens = torch.tensor([prompt + completion.token_ids[:-1]])
    expected = model(**inputs or encoder_inputs(request), decoder_input_ids=tokens, use_cache=False)
    pairs = [
        (output.encoder_output, expected.encoder_last_hidden_state[0]),
        (output.context_logits, expected.logits[0, : len(prompt)]),
        (completion.generation_logits, expected.logits[0, len(prompt) - 1 :]),
    ]
    assert all(ours.shape == theirs.shape and ours.dtype == torch.float32 for ours, theirs in pairs)
    return torch.cat([(ours - theirs).abs().amax(-1) for ours, theirs in pairs])


def largest_gap(model, request, output, inputs=None):
    return gaps(model, request, output, inputs).max().item()


def search(model, request, **settings):
    """The outputs of transformers' search, each up to its EOS. Whisper's own `generate` would cut and join segments."""
    from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin

    params, prompt = request.params, decoder_prompt(model, request)
    own = {"max_new_tokens": params.max_tokens, "num_beams": params.beam_width, "num_return_sequences": params.n}
    own["past_key_values"] = EncoderDecoderCache(DynamicCache(), DynamicCache())  # T5's own has the encoder's depth
    eos, settings = model.generation_config.eos_token_id, own | settings
    rows = GenerationMixin.generate(
        model, **encoder_inputs(request), decoder_input_ids=torch.tensor([prompt]), do_sample=False, **settings
    )
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows[:, len(prompt) :].tolist()]


def timestamp_rules(model, prompt):
    """Settings for `search`."""
    from transformers import WhisperTimeStampLogitsProcessor

    return {"logits_processor": [WhisperTimeStampLogitsProcessor(model.generation_config, begin_index=len(prompt))]}


def tokens_of(output):
    assert output.error is None
    return [completion.token_ids for completion in output.outputs]


def save_overflowing_t5(folder):
    """As in the large T5s, the feed-forward outputs, and so the residual stream, are far beyond float16's range."""
    with edited_weights(save_case(folder, "t5")) as tensors:
        _rescale(tensors, {"shared": 8e3, "Attention.o.": 3e4, "wi_1": 30, "DenseReluDense.wo": 1e3})
        assert max(tensor.abs().max() for tensor in tensors.values()) < 65504
    return folder

"""What soak.py serves and sends: a small random model with an adapter, good requests of every kind, and bad ones."""

import json
import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

COMPLETIONS, CHAT, GENERATE, GENERATE_STREAM = (
    "/v1/completions",
    "/v1/chat/completions",
    "/generate",
    "/generate_stream",
)
ADAPTER, CONTEXT, MAX_BODY = "tuned", 512, 2**16

_HIDDEN, _LAYERS, _EOS, _RANK = 64, 2, 256, 4
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}, "ok": {"type": "boolean"}}, "required": ["n"]}


class Call(NamedTuple):
    route: str
    body: bytes
    status: int = 200


def save_model(folder: Path) -> None:
    """A Llama whose tokens are the bytes and an EOS. Its weights are large enough for any wrong page to show."""
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int = _HIDDEN) -> np.ndarray:
        return rng.normal(0, 1.5 * columns**-0.5, (rows, columns)).astype(np.float32)

    gains, lora = np.ones(_HIDDEN, np.float32), {}
    weights = {"model.embed_tokens": matrix(_EOS + 1), "lm_head": matrix(_EOS + 1), "model.norm": gains}
    for layer in (f"model.layers.{index}" for index in range(_LAYERS)):
        weights |= {f"{layer}.{name}_layernorm": gains for name in ("input", "post_attention")}
        weights |= {f"{layer}.self_attn.{name}_proj": matrix(_HIDDEN) for name in "qkvo"}
        weights |= {f"{layer}.mlp.{name}_proj": matrix(_HIDDEN) for name in ("gate", "up", "down")}
        target = f"base_model.model.{layer}.self_attn.v_proj"
        lora |= {f"{target}.lora_A": matrix(_RANK), f"{target}.lora_B": matrix(_HIDDEN, _RANK)}
    (folder / ADAPTER).mkdir()
    for path, tensors in {"model": weights, f"{ADAPTER}/adapter_model": lora}.items():
        save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, folder / f"{path}.safetensors")

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _EOS + 1,
        "hidden_size": _HIDDEN,
        "intermediate_size": _HIDDEN,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": _EOS,
    }
    files = {
        "config": config,
        "tokenizer_config": {"chat_template": _TEMPLATE, "eos_token": "</s>"},
        f"{ADAPTER}/adapter_config": {"peft_type": "LORA", "r": _RANK, "lora_alpha": 4, "target_modules": ["v_proj"]},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def good_calls(draw: random.Random) -> Iterator[Call]:
    """Each has one right answer: it is greedy or seeded. Half open with one of a few shared prefixes."""
    prefixes = [_text(draw, length) for length in (70, 100, 140, 200)]
    while True:
        prompt = draw.choice(["", draw.choice(prefixes)]) + _text(draw, draw.randint(1, 80))
        route = draw.choice([COMPLETIONS, COMPLETIONS, CHAT, CHAT, GENERATE, GENERATE_STREAM, "/"])
        yield _call(route, (_openai if route.startswith("/v1") else _tgi)(route, prompt, draw))


def bad_calls() -> list[Call]:
    hello = {"prompt": "Hello"}
    return [
        Call(COMPLETIONS, b'{"prompt": "Hel', 400),
        Call(CHAT, b"\xff\xfe", 400),
        Call(GENERATE, b"{inputs}", 400),
        _call(COMPLETIONS, {}, 400),
        _call(COMPLETIONS, hello | {"max_tokens": "many"}, 400),
        _call(COMPLETIONS, hello | {"temperature": -1, "stream": True}, 400),
        _call(COMPLETIONS, hello | {"n": 10**6}, 400),
        _call(COMPLETIONS, hello | {"regex": "(unclosed", "model": ADAPTER}, 400),
        _call(COMPLETIONS, hello | {"model": "absent"}, 404),
        _call(COMPLETIONS, {"prompt": [1, 2, 10**6]}, 400),
        _call(COMPLETIONS, {"prompt": ["This one is queued before the next is refused.", "x" * CONTEXT]}, 400),
        _call(COMPLETIONS, {"prompt": "x" * MAX_BODY}, 413),
        _call(CHAT, {"messages": []}, 400),
        _call(CHAT, {"messages": [{"role": "user", "content": "Hello"}], "json_schema": {"type": "nothing"}}, 400),
        _call(GENERATE, {"inputs": ""}, 422),
        _call(GENERATE, {"inputs": "x" * 8 * CONTEXT}, 422),
        _call(GENERATE, {"inputs": "Hello", "parameters": {"top_p": 2}}, 422),
        _call(GENERATE, {"inputs": "Hello", "parameters": {"adapter_id": "absent"}}, 422),
        _call("/v1/absent", hello, 404),
    ]


def _openai(route: str, prompt: str, draw: random.Random) -> dict[str, Any]:
    chats = route == CHAT
    body = {"messages": [{"role": "user", "content": prompt}]} if chats else {"prompt": prompt}
    seeded = {"temperature": 0.9, "top_p": 0.95, "seed": draw.getrandbits(32)}
    ways = [{"temperature": 0}, seeded, seeded | {"n": 3}, {"beam_width": 3}]
    body |= {"max_tokens": draw.randint(1, 48)} | draw.choices(ways, [4, 4, 1, 1])[0]
    return body | _some(
        draw,
        (0.5, {"stream": True, "stream_options": {"include_usage": True}}),
        (0.2, {"model": ADAPTER}),
        (0.3, {"logprobs": True, "top_logprobs": 2} if chats else {"logprobs": 2}),
        (0.2, {"stop": draw.sample(string.ascii_letters, 4)}),
        (0.15, draw.choice([{"regex": _regex(draw)}, {"json_schema": _SCHEMA}])),
        (0.1, {"repetition_penalty": 1.3}),
        (0.1, {"priority": draw.randint(-5, 5)}),
        (0 if chats else 0.1, {"prompt": [prompt, prompt[::-1]]}),
    )


def _tgi(route: str, prompt: str, draw: random.Random) -> dict[str, Any]:
    grammars = [{"type": "regex", "value": _regex(draw)}, {"type": "json", "value": _SCHEMA}]
    parameters = {"max_new_tokens": draw.randint(1, 48)} | _some(
        draw,
        (0.5, {"do_sample": True, "top_k": 40, "seed": draw.getrandbits(32)}),
        (0.2, {"adapter_id": ADAPTER}),
        (0.4, {"details": True, "top_n_tokens": 2}),
        (0.2, {"stop": draw.sample(string.ascii_letters, 4)}),
        (0.15, {"grammar": draw.choice(grammars)}),
        (0 if route == GENERATE_STREAM else 0.1, {"decoder_input_details": True}),
    )
    return {"inputs": prompt, "parameters": parameters}


def _some(draw: random.Random, *options: tuple[float, dict[str, Any]]) -> dict[str, Any]:
    """Each group of fields by its chance."""
    return {name: value for chance, fields in options if draw.random() < chance for name, value in fields.items()}


def _regex(draw: random.Random) -> str:
    return f"[a-z]{{3,8}}( [0-9]{{1,4}}){{2}} {draw.getrandbits(20)}"


def _text(draw: random.Random, length: int) -> str:
    return "".join(draw.choices(string.ascii_lowercase + "     é", k=length))


def _call(route: str, body: dict[str, Any], status: int = 200) -> Call:
    return Call(route, json.dumps(body).encode(), status)

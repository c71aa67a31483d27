"""Tokenizes and checks a request's prompt, with its soft prompt embeddings and position ids."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headlong.api import checks
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import ContextLengthError, RequestError
from headlong.types.images import Pixels
from headlong.types.messages import ModelInfo
from headlong.types.requests import Request
from headlong.types.steps import PromptInputs


class CheckedPrompt(NamedTuple):
    tokens: list[int]
    room: int  # the most output tokens that fit
    inputs: PromptInputs | None
    extra_keys: dict[int, bytes]
    pixels: Mapping[bytes, Pixels] = {}


class SoftPrompt(NamedTuple):
    rows: NDArray[np.float32]
    leads: bool  # its ids are prepended to a prompt that contains none of them


def unpack_prompt(request: Request) -> Request:
    """Moves what a prompt's dict holds besides its text and ids to the request's own fields."""
    if not isinstance(request.prompt, Mapping):
        return request
    rest = {key: value for key, value in request.prompt.items() if value is not None}
    rest.pop("multi_modal_uuids", None)  # a hint for caches, which here go by content
    fields = ("cache_salt", "decoder_prompt", "multi_modal_data", "mm_processor_kwargs")
    moved = {key: rest.pop(key) for key in fields if key in rest}
    for field in moved:
        if getattr(request, field) is not None:
            raise RequestError(field, "is given both in the prompt and in the request")
    if rest.keys() == {"encoder_prompt"}:
        return unpack_prompt(dataclasses.replace(request, prompt=rest["encoder_prompt"], **moved))
    return dataclasses.replace(request, prompt=rest, **moved)


class PromptReader:
    def __init__(
        self, model: ModelInfo, vocab_size: int, max_model_len: int, require_tokenizer: Callable[[str], Tokenizer]
    ) -> None:
        """`vocab_size` may be an adapter's. Soft prompt ids start after both that vocabulary and the model's."""
        self._model = model
        self._vocab_size, self._first_soft_id = vocab_size, max(vocab_size, model.vocab_size)
        self._max_model_len = max_model_len
        self._require_tokenizer = require_tokenizer

    def unpack_embeds(self, request: Request, soft: SoftPrompt | None) -> tuple[Request, SoftPrompt | None]:
        """Turns an `EmbedsPrompt` into a soft prompt, and the ids that select its rows."""
        if not isinstance(request.prompt, Mapping) or "prompt_embeds" not in request.prompt:
            return request, soft
        if soft:
            raise RequestError("prompt_embeds", "cannot be combined with another soft prompt")
        rest, field = dict(request.prompt), "prompt_is_token_ids"
        rows = self.read_table("prompt_embeds", rest.pop("prompt_embeds"))
        ids = list(range(self._first_soft_id, self._first_soft_id + len(rows)))
        if field in rest:
            keeps = [checks.flag(field, each) for each in checks.items(field, rest.pop(field), "booleans")]
            given = checks.token_ids("prompt_token_ids", rest.get("prompt_token_ids"), self._vocab_size)
            if not len(keeps) == len(given) == len(rows):
                raise RequestError(field, "and prompt_token_ids must each have an entry for every row of prompt_embeds")
            ids = [token if is_kept else id for is_kept, token, id in zip(keeps, given, ids, strict=True)]
        soft = SoftPrompt(rows, leads=False) if max(ids) >= self._first_soft_id else None
        return dataclasses.replace(request, prompt=rest | {"prompt_token_ids": ids}), soft

    def read(self, request: Request, soft: SoftPrompt | None) -> CheckedPrompt:
        tokens = self.prepend_soft_ids(self.tokenize("prompt", request.prompt, soft), soft)
        return self.check("prompt", tokens, request, soft)

    def tokenize(
        self,
        field: str,
        prompt: Any,
        soft: SoftPrompt | None,
        *,
        add_special_tokens: bool = True,
        limit: int | None = None,
    ) -> list[int]:
        """Refuses more tokens than `limit`, by default the context's length, before it reads them all."""
        limit = limit or self._max_model_len
        if isinstance(prompt, Mapping):
            if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
                raise RequestError(field, f"must have the key prompt or prompt_token_ids, not {list(prompt)}")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if prompt is None:
            raise RequestError(field, "must be a list of token ids, not NoneType")
        if isinstance(prompt, str):
            # A tokenizer may add a BOS to nothing, which would hide the caller's mistake.
            if not prompt:
                return []
            tokenizer = self._require_tokenizer(field)
            prompt = tokenizer.encode(prompt, add_special_tokens=add_special_tokens, field=field, limit=limit)
        elif isinstance(prompt, list | tuple) and len(prompt) > limit:
            raise ContextLengthError.of(field, f"has {len(prompt)} tokens", limit)
        if not soft:
            return checks.token_ids(field, prompt, self._vocab_size)
        tokens = checks.token_ids(field, prompt, self._first_soft_id, len(soft.rows))
        checks.token_ids(field, [token for token in tokens if token < self._first_soft_id], self._vocab_size)
        return tokens

    def prepend_soft_ids(self, tokens: list[int], soft: SoftPrompt | None) -> list[int]:
        """Prepends a soft prompt's ids, unless the tokens already contain some."""
        first = self._first_soft_id
        if not tokens:
            raise RequestError("prompt", "is empty")
        if not soft or max(tokens) >= first:
            return tokens
        if not soft.leads:
            raise RequestError("prompt_embedding_table", f"is unused: the prompt has no id from {first} on")
        return [*range(first, first + len(soft.rows)), *tokens]

    def check(self, field: str, tokens: list[int], request: Request, soft: SoftPrompt | None) -> CheckedPrompt:
        if (room := self._max_model_len - len(tokens)) <= 0:
            problem = f"has {len(tokens)} tokens, which leaves no room for output"
            raise ContextLengthError.of(field, problem, self._max_model_len)
        if soft and self._model.fallback and not self._model.fallback.takes_soft_prompts:
            raise RequestError(field, "has embeddings, which this model's code cannot take in place of tokens")
        positions = _one_for_each("position_ids", request.position_ids, tokens, self._model.num_positions - 1)
        if positions:  # the last token of an output is never run, so it needs no position
            room = min(room, self._model.num_positions - positions[-1])
        inputs = PromptInputs(embeddings=soft.rows.tobytes() if soft else None, positions=positions)
        extras = self.cache_key_extras(tokens, request, soft, positions)
        return CheckedPrompt(tokens, room, inputs if soft or positions else None, extras)

    def read_table(self, field: str, value: Any) -> NDArray[np.float32]:
        rows, hidden = checks.float_array(field, value), self._model.hidden_size
        if rows.ndim == 3 and len(rows) == 1:
            rows = rows[0]
        if rows.ndim != 2 or rows.shape[1] != hidden or not len(rows):
            raise RequestError(field, f"must have the shape [rows, {hidden}], not {list(rows.shape)}")
        if not np.isfinite(rows).all():
            raise RequestError(field, "holds NaN or infinity")
        return rows

    def cache_key_extras(
        self, tokens: list[int], request: Request, soft: SoftPrompt | None, positions: list[int] | None = None
    ) -> dict[int, bytes]:
        """Extra prefix cache key data, by index. Positions count only where they jump, so plain text has none."""
        extra_ids = _one_for_each("input_token_extra_ids", request.input_token_extra_ids, tokens, 2**64 - 1)
        if not (soft or positions or extra_ids):
            return {}
        digests = [hashlib.sha256(row.tobytes()).digest() for row in soft.rows] if soft else []
        extra_keys = {}
        for index, token in enumerate(tokens):
            jump = positions[index] - (positions[index - 1] + 1 if index else 0) if positions else 0
            extra = extra_ids[index] if extra_ids else 0
            row = digests[token - self._first_soft_id] if token >= self._first_soft_id else b""
            if jump or extra or row:
                extra_keys[index] = f"{jump} {extra} ".encode() + row
        return extra_keys


def _one_for_each(field: str, values: Any, tokens: list[int], high: int) -> list[int] | None:
    if values is None:
        return None
    listed = checks.items(field, values, "integers")
    if len(listed) != len(tokens):
        raise RequestError(field, f"has {len(listed)} entries for a prompt of {len(tokens)} tokens")
    return [checks.integer(field, value, 0, high) for value in listed]

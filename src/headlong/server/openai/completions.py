"""What is particular to /v1/completions."""

import asyncio
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

import msgspec

from headlong.server.body import Fields, Json
from headlong.server.openai import logprobs
from headlong.server.openai.call import Call
from headlong.server.openai.reply import Reply, Update
from headlong.server.service import Service
from headlong.text.detokenizer import Detokenizer
from headlong.text.sources import continued_tokens, require_text_input
from headlong.types.errors import RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.sampling import MAX_LOGPROBS

_Prompt: TypeAlias = str | list[int]

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route only


async def start_completion(service: Service, fields: Fields) -> Reply:
    require_text_input(service.llm.info.model)
    prompts = _split_prompts(fields.require("prompt", str | list[Any]))
    add_special_tokens = fields.take("add_special_tokens", bool, True)
    decoder_prompt: _Prompt | None = fields.take("decoder_prompt", str | list[int])
    call = Call.parse(service, fields, decoder_prompt)
    params = call.params
    params.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)

    # Too many prompts are refused at the start, and are not worth tokenizing.
    if (call.keep_last is not None or not add_special_tokens) and len(prompts) <= service.options.max_prompts:
        prompts = await asyncio.to_thread(lambda: [_fit(service, call, p, add_special_tokens) for p in prompts])
    format = _CompletionFormat(service, call, prompts if decoder_prompt is None else [decoder_prompt] * len(prompts))
    if format.echoes and (params.get("logprobs") is not None or params["max_tokens"] == 0):
        # One count serves both. If either is out of range, the engine must still get to name it.
        wanted = min(max(params.get("logprobs") or 0, 0), MAX_LOGPROBS)
        if 0 <= params.get("prompt_logprobs", 0) <= wanted:
            params["prompt_logprobs"] = wanted
    return Reply(await call.start(service, prompts), format, call)


def _split_prompts(prompt: str | list[Any]) -> list[_Prompt]:
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
        return [prompt]
    try:
        prompts: list[_Prompt] = msgspec.convert(prompt, list[str | list[int]])
    except msgspec.ValidationError as error:
        raise RequestError("prompt", f"is not valid: {error}") from None
    return prompts


def _fit(service: Service, call: Call, prompt: _Prompt, add_special_tokens: bool) -> list[int]:
    if not isinstance(prompt, str):
        return call.truncate(prompt, service.llm.info, None)
    tokenizer = service.llm.get_tokenizer()
    tokens = tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if prompt else []
    return call.truncate(tokens, service.llm.info, tokenizer)


class _CompletionFormat:
    id_prefix: ClassVar[str] = "cmpl"
    object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(self, service: Service, call: Call, prompts: list[_Prompt]) -> None:
        self.echoes = call.echo or call.include_input
        self._prompts = prompts  # that the outputs continue
        self._logprobs: int | None = call.params.get("logprobs")
        self._prompt_logprobs: int | None = call.params.get("prompt_logprobs")
        self._skip_special_tokens: bool = call.params.get("skip_special_tokens", True)
        if self.echoes or self._logprobs is not None or self._prompt_logprobs is not None:
            self._tokenizer = service.llm.get_tokenizer()  # a model that lacks one can serve all other calls
        self._begun: set[int] = set()
        self._cursors: dict[int, _Cursor] = {}

    def preface(self, output: RequestOutput) -> Json:
        return {}

    def choice(self, update: Update) -> Json:
        index, completion = update.index, update.completion
        choice = {"index": index, "text": completion.text, "logprobs": None, "finish_reason": completion.finish_reason}
        if index not in self._begun:
            self._begun.add(index)
            choice |= self._begin(update)
        elif self._logprobs is not None:
            choice["logprobs"] = self._score(update, [], [])
        return choice

    def chunks(self, update: Update) -> Iterator[Json]:
        choice = self.choice(update)
        if choice["text"] or choice["finish_reason"] or update.completion.logprobs or "prompt_logprobs" in choice:
            yield choice

    def _begin(self, update: Update) -> Json:
        """The fields of a choice's first part, which also holds all that concerns the prompt."""
        output, tokens = update.first, continued_tokens(update.first)
        echoed = self._prompts[update.position] if self.echoes else ""
        if not isinstance(echoed, str):
            echoed = self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special_tokens)
        fields: Json = {"text": echoed + update.completion.text}
        if self._logprobs is not None:
            detokenizer = Detokenizer(self._tokenizer, tokens, skip_special_tokens=self._skip_special_tokens)
            self._cursors[update.index] = _Cursor(detokenizer, len(echoed))
            steps = logprobs.prompt_steps(output, self._logprobs) if self.echoes else []
            offsets = list(logprobs.prompt_offsets(self._tokenizer, tokens, echoed)) if self.echoes else []
            fields["logprobs"] = self._score(update, steps, offsets)
        if self._prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.for_prompt(self._tokenizer, output, self._prompt_logprobs)
        return fields

    def _score(self, update: Update, steps: list[logprobs.Step], offsets: list[int]) -> Json:
        """Adds the update's tokens to those given."""
        offsets = [*offsets, *map(self._cursors[update.index].advance, update.completion.token_ids)]
        return logprobs.for_completion(self._tokenizer, steps + logprobs.output_steps(update.completion), offsets)


class _Cursor:
    """Follows one choice, to know where in its text each token starts."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self._detokenizer = detokenizer
        self._offset = offset

    def advance(self, token_id: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.push(token_id))
        return start

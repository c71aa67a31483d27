"""What is particular to /v1/completions."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import msgspec

from headlong.api.threads import run_by_size
from headlong.inputs.text.detokenizer import Detokenizer
from headlong.inputs.text.sources import continued_tokens, require_text_input
from headlong.server.body import LARGE_BODY, Fields, Json
from headlong.server.limits import ReadBack, entries_per_token
from headlong.server.openai import logprobs
from headlong.server.openai.call import Call
from headlong.server.openai.reply import ChoiceUpdate, Reply
from headlong.server.pieces import LazyArray
from headlong.server.service import Service
from headlong.types.errors import RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.sampling import MAX_LOGPROBS

_Prompt: TypeAlias = str | list[int]

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route only


async def start_completion(service: Service, fields: Fields) -> Reply:
    require_text_input(service.llm.info.model)
    call, prompts, add_special_tokens = (
        _parse(service, fields) if fields.size < LARGE_BODY else await run_by_size(fields.size, _parse, service, fields)
    )
    params, decoder_prompt, shown = call.params, call.request_options["decoder_prompt"], prompts
    echoes, per_token = call.echo or call.include_input, _count_read_back(call)
    fit = functools.partial(call.fit, service=service, add_special_tokens=add_special_tokens)
    if len(prompts) > 1 and fields.size >= LARGE_BODY:  # refuse the longest before the others cost anything
        await run_by_size(fields.size, fit, max(prompts, key=len))

    # Too many prompts are refused at the start, and are not worth tokenizing.
    is_edited = call.keep_last is not None or not add_special_tokens
    if (is_edited or per_token.size or "logprobs" in params) and len(prompts) <= service.options.max_prompts:
        # One at a time, so that other large requests get their turns in between, and a client that leaves ends it.
        prompts = [await run_by_size(fields.size, fit, prompt) for prompt in prompts]
        shown = prompts if is_edited else shown
    if decoder_prompt is not None:
        shown = [decoder_prompt] * len(prompts)
    format = _CompletionFormat(service, call, shown)
    if echoes and (params.get("logprobs") is not None or params["max_tokens"] == 0):
        # One count serves `logprobs` and `prompt_logprobs`. If either is out of range, the engine must still see it.
        wanted = min(max(params.get("logprobs") or 0, 0), MAX_LOGPROBS)
        if 0 <= params.get("prompt_logprobs", 0) <= wanted:
            params["prompt_logprobs"] = wanted
    num_tokens = sum(map(len, prompts if decoder_prompt is None else shown))
    read_back = ReadBack(per_token.field, per_token.size * num_tokens)
    return Reply(await call.start(service, prompts, read_back=read_back), format, call)


def _parse(service: Service, fields: Fields) -> tuple[Call, list[_Prompt], bool]:
    prompts = _split_prompts(fields.require("prompt", str | list[Any]))
    add_special_tokens = fields.take("add_special_tokens", bool, True)
    logprobs = fields.take("logprobs", int | bool, False)
    if logprobs is True:
        raise RequestError("logprobs", "must be the number of alternatives, from 0; only a chat's is true or false")
    call = Call.parse(service, fields, fields.take("decoder_prompt", str | list[int]), max_tokens=_DEFAULT_MAX_TOKENS)
    if logprobs is not False:
        call.params["logprobs"] = logprobs
    return call, prompts, add_special_tokens


def _count_read_back(call: Call) -> ReadBack:
    """The entries that the reply holds for one prompt token, over all of that prompt's choices."""
    echoed = max(entries_per_token(call.params.get("logprobs")), 1) if call.echo or call.include_input else 0
    scored = entries_per_token(call.params.get("prompt_logprobs"))
    return ReadBack("echo" if echoed > scored else "prompt_logprobs", (echoed + scored) * call.choices_per_prompt)


def _split_prompts(prompt: str | list[Any]) -> list[_Prompt]:
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
        return [prompt]
    try:
        prompts: list[_Prompt] = msgspec.convert(prompt, list[str | list[int]])
    except msgspec.ValidationError as error:
        raise RequestError("prompt", f"is not valid: {error}") from None
    return prompts


@dataclass
class _Opening:
    """What each choice of one prompt begins with. It is made and encoded once."""

    text: str
    logprobs: dict[str, LazyArray] | None
    prompt_logprobs: LazyArray | None
    choices_left: int


class _CompletionFormat:
    id_prefix: ClassVar[str] = "cmpl"
    object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(self, service: Service, call: Call, prompts: list[_Prompt]) -> None:
        self._echoes = call.echo or call.include_input
        self._num_choices = call.choices_per_prompt
        self._prompts = prompts  # that the outputs continue
        self._logprobs: int | None = call.params.get("logprobs")
        self._prompt_logprobs: int | None = call.params.get("prompt_logprobs")
        self._skip_special_tokens: bool = call.params.get("skip_special_tokens", True)
        if self._echoes or self._logprobs is not None or self._prompt_logprobs is not None:
            self._tokenizer = service.llm.get_tokenizer(call.model.lora)  # a model without one serves other calls
        self._begun: set[int] = set()
        self._openings: dict[int, _Opening] = {}  # by prompt
        self._cursors: dict[int, _ChoiceCursor] = {}

    def preface(self, output: RequestOutput) -> Json:
        return {}

    def choice(self, update: ChoiceUpdate) -> Json:
        index, completion = update.index, update.completion
        choice = {"index": index, "text": completion.text, "logprobs": None, "finish_reason": completion.finish_reason}
        if index not in self._begun:
            self._begun.add(index)
            choice |= self._begin(update)
        elif self._logprobs is not None:
            choice["logprobs"] = self._score(update)
        return choice

    def chunks(self, update: ChoiceUpdate) -> Iterator[Json]:
        choice = self.choice(update)
        if choice["text"] or choice["finish_reason"] or update.completion.logprobs or "prompt_logprobs" in choice:
            yield choice

    def _begin(self, update: ChoiceUpdate) -> Json:
        """The fields of a choice's first part, which also holds all that concerns the prompt."""
        if (opening := self._openings.pop(update.position, None)) is None:
            opening = self._open(update.position, update.first)
        opening.choices_left -= 1
        if opening.choices_left:
            self._openings[update.position] = opening
        fields: Json = {"text": opening.text + update.completion.text}
        if self._logprobs is not None:
            tokens = continued_tokens(update.first)
            detokenizer = Detokenizer(self._tokenizer, tokens, skip_special_tokens=self._skip_special_tokens)
            self._cursors[update.index] = _ChoiceCursor(detokenizer, len(opening.text))
            fields["logprobs"] = self._score(update, opening.logprobs)
        if opening.prompt_logprobs:
            fields["prompt_logprobs"] = opening.prompt_logprobs
        return fields

    def _open(self, position: int, output: RequestOutput) -> _Opening:
        tokens, shared = continued_tokens(output), self._num_choices > 1
        text = self._prompts[position] if self._echoes else ""
        if not isinstance(text, str):
            text = self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special_tokens)
        opening = _Opening(text, None, None, self._num_choices)
        if self._echoes and self._logprobs is not None:
            steps = functools.partial(logprobs.prompt_steps, output, self._logprobs)
            offsets = logprobs.prompt_offsets(self._tokenizer, tokens, text)
            opening.logprobs = logprobs.for_completion(self._tokenizer, tokens, steps, offsets, shared=shared)
        if self._prompt_logprobs is not None:
            opening.prompt_logprobs = logprobs.for_prompt(self._tokenizer, output, self._prompt_logprobs, shared=shared)
        return opening

    def _score(self, update: ChoiceUpdate, start: dict[str, LazyArray] | None = None) -> Json:
        tokens, steps = update.completion.token_ids, functools.partial(logprobs.output_steps, update.completion)
        offsets = map(self._cursors[update.index].advance, tokens)
        return logprobs.for_completion(self._tokenizer, tokens, steps, offsets, start=start)


class _ChoiceCursor:
    """Follows one choice, to know where in its text each token starts."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self._detokenizer = detokenizer
        self._offset = offset

    def advance(self, token_id: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.push(token_id))
        return start

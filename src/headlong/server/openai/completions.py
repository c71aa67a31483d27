"""/v1/completions: its body, and its choices."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from fastapi import Response

from headlong.api.threads import run_by_size
from headlong.inputs.text.detokenizer import Detokenizer
from headlong.inputs.text.fields import convert
from headlong.inputs.text.fitting import context_length
from headlong.inputs.text.infill import Infill
from headlong.inputs.text.sources import continued_tokens, require_text_input
from headlong.server.body import Json, doc
from headlong.server.call import Call
from headlong.server.events import Delta
from headlong.server.limits import ReadBack, entries_per_token
from headlong.server.openai import logprobs
from headlong.server.openai.body import ChoicesBody
from headlong.server.openai.reply import Reply
from headlong.server.responses import LazyArray
from headlong.server.schemas import any_of
from headlong.server.service import LARGE_BODY, Service
from headlong.server.tracing import current_trace
from headlong.types.errors import RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.sampling import MAX_LOGPROBS

_Prompt: TypeAlias = str | list[int]

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route only


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: Annotated[str | Annotated[list[Any], any_of(list[int], list[_Prompt])], doc("Text or ids, or several")]
    suffix: Annotated[str, doc("What follows the output, for a model with fill-in-the-middle tokens")] = ""
    decoder_prompt: Annotated[_Prompt | None, doc("For an encoder-decoder, the start of the output")] = None
    logprobs: Annotated[int | bool, doc("The number of alternatives")] = False
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logprobs is True:
            raise RequestError("logprobs", "must be the number of alternatives, from 0; only a chat's is true or false")
        if self.suffix and self.echoes:
            raise RequestError("suffix", "cannot be combined with echo, as the model does not read the text in order")


async def complete(service: Service, body: CompletionBody) -> Response:
    require_text_input(service.llm.info.model)
    size = current_trace().body_size
    call, prompts = _prepare(service, body) if size < LARGE_BODY else await run_by_size(size, _prepare, service, body)
    params, shown = call.request.params, prompts
    fit: Callable[[_Prompt], list[int]] = functools.partial(call.fit, add_special_tokens=body.add_special_tokens)
    if body.suffix:
        fit = functools.partial(_fill_in, call, await run_by_size(0, call.set_infill, "suffix"), body.suffix)
    if len(prompts) > 1 and size >= LARGE_BODY:  # refuse the longest before the others cost anything
        await run_by_size(size, fit, max(prompts, key=len))

    # The entries that each choice holds for one prompt token.
    echoed, scored = body.echoes * max(entries_per_token(params.logprobs), 1), entries_per_token(params.prompt_logprobs)
    listed = int(body.return_token_ids)
    is_edited = call.keep_last is not None or not body.add_special_tokens or body.suffix
    needs_tokens = is_edited or echoed or scored or listed or params.logprobs is not None
    if needs_tokens and len(prompts) <= service.options.max_prompts:  # too many are refused at the start
        # One at a time, so that other large requests get their turns in between, and a client that leaves ends it.
        prompts = [await run_by_size(size, fit, prompt) for prompt in prompts]
        shown = prompts if is_edited else shown
    if body.decoder_prompt is not None:
        shown = [body.decoder_prompt] * len(prompts)
    reply = _CompletionReply(body, call, shown)
    if body.echoes and (params.logprobs is not None or params.max_tokens == 0):
        # One count serves `logprobs` and `prompt_logprobs`. If either is out of range, the engine must still see it.
        wanted = min(max(params.logprobs or 0, 0), MAX_LOGPROBS)
        if 0 <= (params.prompt_logprobs or 0) <= wanted:
            params.prompt_logprobs = wanted
    num_tokens = sum(map(len, prompts if body.decoder_prompt is None else shown))
    read_back = ReadBack.of(params.n * num_tokens, prompt_logprobs=scored, echo=echoed, return_token_ids=listed)
    return await reply.respond(await call.start(read_back, prompts))


def _prepare(service: Service, body: CompletionBody) -> tuple[Call, list[_Prompt]]:
    count = None if body.logprobs is False else body.logprobs
    call, prompt = body.to_call(service, count, body.decoder_prompt, max_tokens=_DEFAULT_MAX_TOKENS), body.prompt
    is_one = isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list)
    return call, [prompt] if is_one else convert("prompt", prompt, list[_Prompt])


def _fill_in(call: Call, infill: Infill, suffix: str, prefix: _Prompt) -> list[int]:
    context = context_length(call.service.llm.info)
    if (room := call.num_kept) is None or room > context:
        return infill.encode(prefix, suffix, context)
    return infill.fit(prefix, suffix, room)[0]


@dataclass
class _Opening:
    """What each choice of one prompt begins with. It is made and encoded once."""

    text: str
    logprobs: dict[str, LazyArray] | None
    prompt_logprobs: LazyArray | None
    choices_left: int


class _CompletionReply(Reply):
    id_prefix, object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, call: Call, prompts: list[_Prompt]) -> None:
        super().__init__(body, call)
        params = call.request.params
        self._echoes = body.echoes
        self._returns_ids, self._as_ids = body.return_token_ids, body.return_tokens_as_token_ids
        self._num_choices = params.n
        self._prompts = prompts  # that the outputs continue
        self._logprobs = params.logprobs
        self._prompt_logprobs = params.prompt_logprobs
        self._skip_special_tokens = params.skip_special_tokens
        if self._echoes or self._logprobs is not None or self._prompt_logprobs is not None:
            self._tokenizer = call.tokenizer  # a model without one serves other calls
        self._begun: set[int] = set()
        self._openings: dict[int, _Opening] = {}  # by prompt
        self._cursors: dict[int, _ChoiceCursor] = {}

    def choice(self, delta: Delta) -> Json:
        index, completion = delta.index, delta.completion
        choice = {"index": index, "text": completion.text, "logprobs": None, "finish_reason": completion.finish_reason}
        if completion.finish_reason:
            choice["stop_reason"] = completion.stop_reason
        if self._returns_ids:
            choice["token_ids"] = completion.token_ids
        if index not in self._begun:
            self._begun.add(index)
            choice |= self._begin(delta)
        elif self._logprobs is not None:
            choice["logprobs"] = self._score(delta)
        return choice

    def chunks(self, delta: Delta) -> Iterator[Json]:
        choice = self.choice(delta)
        has_more = delta.completion.logprobs or "prompt_logprobs" in choice or self._returns_ids
        if choice["text"] or choice["finish_reason"] or has_more:
            yield choice

    def _begin(self, delta: Delta) -> Json:
        """The fields of a choice's first part, which also holds all that concerns the prompt."""
        if (opening := self._openings.pop(delta.position, None)) is None:
            opening = self._open(delta.position, delta.first)
        opening.choices_left -= 1
        if opening.choices_left:
            self._openings[delta.position] = opening
        fields: Json = {"text": opening.text + delta.completion.text}
        if self._logprobs is not None:
            tokens = continued_tokens(delta.first)
            detokenizer = Detokenizer(self._tokenizer, tokens, skip_special_tokens=self._skip_special_tokens)
            self._cursors[delta.index] = _ChoiceCursor(detokenizer, len(opening.text))
            fields["logprobs"] = self._score(delta, opening.logprobs)
        if opening.prompt_logprobs:
            fields["prompt_logprobs"] = opening.prompt_logprobs
        if self._returns_ids:
            fields["prompt_token_ids"] = delta.first.prompt_token_ids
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
            opening.logprobs = logprobs.for_completion(
                self._tokenizer, tokens, steps, offsets, as_ids=self._as_ids, shared=shared
            )
        if self._prompt_logprobs is not None:
            opening.prompt_logprobs = logprobs.for_prompt(self._tokenizer, output, self._prompt_logprobs, shared=shared)
        return opening

    def _score(self, delta: Delta, start: dict[str, LazyArray] | None = None) -> Json:
        tokens, steps = delta.completion.token_ids, functools.partial(logprobs.output_steps, delta.completion)
        offsets = map(self._cursors[delta.index].advance, tokens)
        return logprobs.for_completion(self._tokenizer, tokens, steps, offsets, as_ids=self._as_ids, start=start)


class _ChoiceCursor:
    """Follows one choice, to know where in its text each token starts."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self._detokenizer = detokenizer
        self._offset = offset

    def advance(self, token_id: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.push(token_id))
        return start

"""Detokenizes the engine's updates into `RequestOutput`s. This runs in the caller's thread, off the step loop."""

import dataclasses
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec.structs import replace

from headlong.inputs.text.detokenizer import TextStream
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.messages import EngineRequest, OutputPart, Snapshot, Update
from headlong.types.outputs import CompletionOutput, Logprob, RequestOutput, RequestState, Tensor
from headlong.types.requests import Request, RequestOutputKind
from headlong.types.steps import Token

_UNSCORED = Token(-1, 0.0)
_Collect: TypeAlias = Callable[[Iterable[Token | None], Tokenizer | None], Sequence[Any]]


def make_text_stream(tokenizer: Tokenizer, engine_request: EngineRequest, *, include_stop: bool = False) -> TextStream:
    stops = engine_request.stops
    return TextStream(
        tokenizer,
        engine_request.prompt,
        stop=stops.strings,
        include_stop=include_stop,
        skip_special_tokens=stops.skip_special_tokens,
        min_tokens=stops.min_tokens,
        markup=stops.markup,
    )


def merge_updates(updates: list[Update]) -> Update:
    if len(updates) == 1:
        return updates[0]
    pieces = defaultdict(list)
    for update in updates:
        for part in update.parts:
            pieces[part.index].append(part)
    parts = [
        replace(own[-1], tokens=[token for part in own for token in part.tokens]) for _, own in sorted(pieces.items())
    ]
    return replace(
        updates[-1], parts=parts, prompt_scores=updates[0].prompt_scores, encoder_output=updates[0].encoder_output
    )


def make_state(snapshot: Snapshot) -> RequestState:
    return RequestState(
        state=snapshot.phase,
        priority=snapshot.priority,
        num_prompt_tokens=snapshot.prompt_length,
        num_computed_prompt_tokens=snapshot.num_computed,
        token_ids=[[token.id for token in output] for output in snapshot.outputs],
        logprobs=[[token.logprob for token in output] for output in snapshot.outputs],
    )


@dataclass
class _OutputState:
    text: TextStream | None
    cumulative_logprob: float = 0.0
    ended: bool = False


class OutputBuilder:
    """Holds what one request's outputs carry over from each update to the next."""

    def __init__(
        self,
        engine_request: EngineRequest,
        request: Request,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        finish_pooled: Callable[[bytes], list[float]] | None = None,
    ) -> None:
        self.engine_request, self._finish_pooled = engine_request, finish_pooled
        source, stops = engine_request.source, engine_request.stops
        # Copied, because the caller may change them while an engine in a thread reads the request's own lists.
        self._prompt = list(source.tokens if source and source.tokens else engine_request.prompt)
        self._decoder_prompt = list(engine_request.prompt) if source else None
        text = request.prompt.get("prompt") if isinstance(request.prompt, Mapping) else request.prompt
        self._prompt_text = text if isinstance(text, str) else None
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._vocab_size = vocab_size
        self._lora = request.lora
        self._client_id = request.client_id
        self._include_stop = request.params.include_stop_str_in_output
        self._echoes = not (request.params.exclude_input_from_output or engine_request.streaming)
        self._hidden_ids = frozenset() if self._include_stop else stops.eos_ids | stops.token_ids
        self._states: dict[int, _OutputState] = {}
        accumulates = engine_request.streaming and request.params.output_kind is RequestOutputKind.CUMULATIVE
        self._accumulator = _Accumulator() if accumulates else None

    def build(self, update: Update, *, packed: bool = False) -> RequestOutput:
        collect: _Collect = PackedLogprobs if packed else list_logprobs
        # An engine that has died or hangs sends no parts.
        parts = update.parts or [
            OutputPart(index, [], "error" if update.error else "timeout")
            for index in range(self.engine_request.num_outputs)
            if not self._state_of(index).ended
        ]
        output = RequestOutput(
            request_id=self.engine_request.id,
            client_id=self._client_id,
            prompt=self._prompt_text,
            prompt_token_ids=self._prompt,
            outputs=[self._completion(part, collect) for part in parts],
            num_cached_tokens=update.num_cached_tokens,
            finished=update.finished,
            error=update.error.message if update.error else None,
            fault=update.error.fault if update.error else None,
            metrics=update.metrics,
            decoder_prompt_token_ids=self._decoder_prompt,
            lora_request=self._lora,
        )
        if update.pooled and self._finish_pooled:
            output.pooled = self._finish_pooled(update.pooled)
        if update.encoder_output and self.engine_request.source:
            output.encoder_output = _as_tensor([update.encoder_output], self.engine_request.source.length, -1)
        if scores := update.prompt_scores:
            if self.engine_request.sampling.prompt_logprobs is not None:
                scored = zip(self.engine_request.prompt[1:], scores, strict=False)
                tokens = [None, *(token if id < self._vocab_size else None for id, token in scored)]
                output.prompt_logprobs = collect(tokens, self._tokenizer)
            if self.engine_request.sampling.returns_prompt_logits:
                output.context_logits = self._logits(scores)
        return self._accumulator.add(output) if self._accumulator else output

    def _completion(self, part: OutputPart, collect: _Collect) -> CompletionOutput:
        request, state, ids = self.engine_request, self._state_of(part.index), [token.id for token in part.tokens]
        state.ended = part.finish_reason is not None
        for token in part.tokens:  # one at a time, so that the sum does not depend on how updates are cut
            state.cumulative_logprob += token.logprob
        text = ""
        if state.text:
            text = "".join([state.text.push(id) for id in ids if id not in self._hidden_ids])
            text += state.text.flush() if state.ended else ""
            # Leading white space is searched for stop strings only once no reasoning can follow, maybe at the flush.
            is_late = state.text.matched is not None and part.stop_reason is None and request.grammar is None
            if is_late and part.finish_reason in ("stop", "length"):
                part = replace(part, finish_reason="stop", stop_reason=state.text.matched)
        if self._echoes:
            ids, skips = request.prompt + ids, request.stops.skip_special_tokens
            if self._tokenizer:
                text = self._tokenizer.decode(request.prompt, skip_special_tokens=skips) + text
        return CompletionOutput(
            index=part.index,
            text=text,
            token_ids=ids,
            logprobs=None if request.sampling.logprobs is None else collect(part.tokens, self._tokenizer),
            cumulative_logprob=state.cumulative_logprob,
            finish_reason=part.finish_reason,
            stop_reason=part.stop_reason,
            generation_logits=self._logits(part.tokens) if request.sampling.returns_logits else None,
        )

    def _state_of(self, index: int) -> _OutputState:
        if index not in self._states:
            tokenizer, keep = self._tokenizer, self._include_stop
            text = make_text_stream(tokenizer, self.engine_request, include_stop=keep) if tokenizer else None
            self._states[index] = _OutputState(text)
        return self._states[index]

    def _logits(self, tokens: list[Token]) -> Tensor:
        return _as_tensor([token.logits or b"" for token in tokens], len(tokens), self._vocab_size)


class _Accumulator:
    """Joins a stream's updates, so that each holds all of every output so far. Earlier ones stay as they were."""

    def __init__(self) -> None:
        self._first: RequestOutput | None = None
        self._completions: dict[int, CompletionOutput] = {}
        self._buffers: dict[int, Tensor] = {}  # the logits of each output, with room for more

    def add(self, update: RequestOutput) -> RequestOutput:
        first = self._first = self._first or update
        for new in update.outputs:
            self._completions[new.index] = self._join(old, new) if (old := self._completions.get(new.index)) else new
        return dataclasses.replace(
            update,
            outputs=[completion for _, completion in sorted(self._completions.items())],
            prompt_logprobs=first.prompt_logprobs,
            context_logits=first.context_logits,
            encoder_output=first.encoder_output,
        )

    def _join(self, old: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
        whole = dataclasses.replace(new, text=old.text + new.text, token_ids=old.token_ids + new.token_ids)
        if old.logprobs is not None and new.logprobs is not None:
            whole.logprobs = [*old.logprobs, *new.logprobs]
        if (held := old.generation_logits) is not None:
            start, stop = len(old.token_ids), len(whole.token_ids)
            buffer: Tensor = self._buffers.get(new.index, held)
            if len(buffer) < stop:
                buffer = self._buffers[new.index] = held.new_empty(2 * stop, held.shape[1])
                buffer[:start] = held
            buffer[start:stop] = new.generation_logits
            whole.generation_logits = buffer[:stop]
        return whole


def _as_tensor(pieces: list[bytes], *shape: int) -> Tensor:
    import torch  # which a server's own process never needs

    if not pieces:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.frombuffer(bytearray().join(pieces), dtype=torch.float32).view(shape)


def list_logprobs(tokens: Iterable[Token | None], tokenizer: Tokenizer | None) -> list[Any]:
    """None stands for a position that has no score."""
    return [token and _entries(token, tokenizer) for token in tokens]


class PackedLogprobs(Sequence[Any]):
    """Reads like `list_logprobs`, but makes each dict when it is read. An entry takes 8 bytes here, and 130 there."""

    def __init__(self, tokens: Iterable[Token | None], tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._ids, self._ranks, self._logprobs = array("i"), array("i"), array("d")
        self._drafted, self._tops, self._top_ends = bytearray(), bytearray(), array("q", [0])
        for token in (token or _UNSCORED for token in tokens):
            self._ids.append(token.id)
            self._ranks.append(token.rank)
            self._logprobs.append(token.logprob)
            self._drafted.append(token.drafted)
            self._tops += token.packed_top
            self._top_ends.append(len(self._tops))

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        return list(map(self._read, at)) if isinstance(at, range) else self._read(at)

    def _read(self, at: int) -> dict[int, Logprob] | None:
        if self._ids[at] == _UNSCORED.id:
            return None
        top = bytes(self._tops[self._top_ends[at] : self._top_ends[at + 1]])
        token = Token(self._ids[at], self._logprobs[at], self._ranks[at], top, drafted=bool(self._drafted[at]))
        return _entries(token, self._tokenizer)


def _entries(token: Token, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    text_of = tokenizer.token_text if tokenizer else lambda _: None
    entries = {token.id: Logprob(token.logprob, token.rank, text_of(token.id), token.drafted)}
    for rank, (token_id, logprob) in enumerate(token.top, start=1):
        entries.setdefault(token_id, Logprob(logprob, rank, text_of(token_id)))
    return entries

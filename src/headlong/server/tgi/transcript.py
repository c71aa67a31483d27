"""One output, token by token, as TGI reports it."""

import math
import statistics
from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from headlong.inputs.text.detokenizer import Detokenizer
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.outputs import CompletionOutput, Logprob
from headlong.types.requests import SamplingParams

FinishReason: TypeAlias = Literal["length", "eos_token", "stop_sequence"]


class TgiToken(Struct, gc=False):
    id: int
    text: str
    logprob: float
    special: bool


class TgiTranscript:
    """The text is made from the tokens' own pieces, so that a stream and a whole reply cannot disagree."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.tokens: list[TgiToken] = []
        self.finish_reason: FinishReason | None = None
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=False)
        self._params = params

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens if not token.special)

    @property
    def mean_logprob(self) -> float:
        return statistics.fmean(token.logprob for token in self.tokens) if self.tokens else 0.0

    def extend(self, update: CompletionOutput) -> None:
        for position, id in enumerate(update.token_ids):
            logprob = update.logprobs[position][id].logprob if update.logprobs else 0.0
            self.tokens.append(self._token(id, self._detokenizer.push(id), logprob))
        if update.finish_reason is None:
            return
        self.finish_reason = "eos_token"
        if isinstance(update.stop_reason, str):
            self.finish_reason = "stop_sequence"
            self._cut_after(update.stop_reason)
        if update.finish_reason == "length" or len(self.tokens) == self._params.max_tokens:
            self.finish_reason = "length"

    def top_tokens(self, update: CompletionOutput) -> Iterator[list[TgiToken]]:
        """The likeliest alternatives for each token of the update, if asked for. They are too many to store."""
        if count := self._params.logprobs:
            yield from (self._likeliest(entries, count) for entries in update.logprobs or ())

    def _cut_after(self, stop: str) -> None:
        """A stop string may end inside the last token."""
        _, _, excess = "".join(token.text for token in self.tokens).partition(stop)
        self.tokens[-1].text = self.tokens[-1].text.removesuffix(excess)

    def _likeliest(self, entries: dict[int, Logprob], count: int) -> list[TgiToken]:
        ranked = sorted(entries, key=lambda id: entries[id].rank)[:count]
        possible = [id for id in ranked if entries[id].logprob > -math.inf]
        return [self._token(id, spell(self._tokenizer, id), entries[id].logprob) for id in possible]

    def _token(self, id: int, text: str, logprob: float) -> TgiToken:
        return TgiToken(id, text, logprob, special=id in self._tokenizer.special_ids)


def spell(tokenizer: Tokenizer, token_id: int) -> str:
    return tokenizer.token_bytes(token_id).decode(errors="replace")

"""Turns the engine's updates into a caller's outputs. This runs in the caller's thread, off the step loop."""

from headlong.text.stream import TextStream
from headlong.text.tokenizer import Tokenizer
from headlong.types.messages import Job, Update
from headlong.types.outputs import CompletionOutput, Logprob, RequestOutput
from headlong.types.requests import Request
from headlong.types.steps import Token


def make_text_stream(tokenizer: Tokenizer, job: Job, *, include_stop: bool = False) -> TextStream:
    return TextStream(
        tokenizer, job.prompt, stop=job.stop, include_stop=include_stop, skip_special_tokens=job.skip_special_tokens
    )


class OutputBuilder:
    """Holds what one request's outputs carry over from each update to the next."""

    def __init__(self, job: Job, request: Request, tokenizer: Tokenizer | None) -> None:
        self.job = job
        self._prompt = list(job.prompt)  # the caller's to change: an engine in a thread reads the job's own
        self._client_id = request.client_id
        self._include_stop = request.params.include_stop_str_in_output
        self._text = make_text_stream(tokenizer, job, include_stop=self._include_stop) if tokenizer else None
        self._cumulative_logprob = 0.0

    def build(self, update: Update) -> RequestOutput:
        for token in update.tokens:  # one at a time, so that the sum does not depend on how updates are cut
            self._cumulative_logprob += token.logprob
        completion = CompletionOutput(
            index=0,
            text=self._new_text(update),
            token_ids=[token.id for token in update.tokens],
            logprobs=None if self.job.sampling.logprobs is None else [_logprobs(token) for token in update.tokens],
            cumulative_logprob=self._cumulative_logprob,
            finish_reason=update.finish_reason,
            stop_reason=update.stop_reason,
        )
        return RequestOutput(
            request_id=self.job.id,
            client_id=self._client_id,
            prompt_token_ids=self._prompt,
            outputs=[completion],
            num_cached_tokens=update.num_cached_tokens,
            finished=update.finish_reason is not None,
            error=update.error,
            metrics=update.metrics,
        )

    def _new_text(self, update: Update) -> str:
        if self._text is None:
            return ""
        ended_by_token = update.finish_reason == "stop" and not isinstance(update.stop_reason, str)
        tokens = update.tokens[:-1] if ended_by_token and not self._include_stop else update.tokens
        text = "".join([self._text.push(token.id) for token in tokens])
        return text + self._text.flush() if update.finish_reason else text


def _logprobs(token: Token) -> dict[int, Logprob]:
    entries = {token.id: Logprob(token.logprob, token.rank)}
    for rank, (token_id, logprob) in enumerate(token.top, start=1):
        entries.setdefault(token_id, Logprob(logprob, rank))
    return entries

"""Starts a call, and writes its result, whole or as an event for each token, and TGI's errors."""

import asyncio
import functools
import os
from collections.abc import Iterator
from typing import Self

from fastapi import Response
from starlette.exceptions import HTTPException

from headlong.api.async_llm import LONG_PROMPT
from headlong.api.threads import run_by_size
from headlong.inputs.text.sources import continued_tokens, require_text_input
from headlong.server.body import Json
from headlong.server.call import Call, naming_as_sent
from headlong.server.errors import DeadEndError, UnknownModelError, classify
from headlong.server.events import Delta
from headlong.server.generation import Generation
from headlong.server.limits import ReadBack
from headlong.server.responses import COMMENT, EventStream, LazyArray, event, respond_in_pieces
from headlong.server.service import Service
from headlong.server.tgi.body import GenerateBody
from headlong.server.tgi.limits import TgiLimits, Timings
from headlong.server.tgi.transcript import TgiToken, TgiTranscript, spell
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError, ModelError, RequestError
from headlong.types.outputs import CompletionOutput, RequestOutput
from headlong.types.requests import Request
from headlong.types.sampling import sample_seed

KEEP_ALIVE_SECONDS = 15.0
_LONG_OUTPUT = 256  # tokens; decoding more would hold up the event loop
_TGI_NAMES = {"prompt": "inputs", "json_schema": "grammar", "regex": "grammar", "logprobs": "top_n_tokens"}
_ERROR_TYPES = {400: "validation", 413: "validation", 401: "unauthorized", 403: "forbidden", 408: "timeout"}
# Only an event can end a stream, but a model without an EOS may find its grammar finished between two tokens.
_NO_TOKEN = TgiToken(id=0, text="", logprob=0.0, special=True)


class TgiReply:
    """One of `text`, `respond` and `stream` must be called, to close the generation."""

    def __init__(self, body: GenerateBody, call: Call, prompt: list[int], generation: Generation) -> None:
        engine, params = call.service.llm.info, call.request.params
        self._tokenizer = call.tokenizer
        self._body = body
        self._prompt = prompt
        self._generation = generation
        self._seed = params.seed if body.parameters.samples else None
        self._prefix = body.inputs if body.parameters.return_full_text else ""
        continued = prompt if engine.model.encoder is None else []
        self._transcripts = [TgiTranscript(self._tokenizer, continued, params) for _ in range(params.n)]
        self._best = self._transcripts[0]
        device = "gpu" if engine.device == "cuda" else "cpu"
        self._headers = {
            "x-compute-type": os.environ.get("COMPUTE_TYPE", f"{device}+optimized"),
            "x-compute-characters": str(len(body.inputs)),
        }

    @classmethod
    async def start(cls, service: Service, limits: TgiLimits, body: GenerateBody) -> Self:
        require_text_input(service.llm.info.model)
        body.check(limits)
        try:
            lora = service.find_lora(body.parameters.adapter_id, exact=True)
        except UnknownModelError as error:
            raise RequestError("adapter_id", f"is unknown: {error}") from None
        options, size = service.options, len(body.inputs)
        watermark = (options.watermark_gamma, options.watermark_delta) if body.parameters.watermark else None
        request = Request([], body.sampling_params(), streaming=body.stream, lora=lora, watermark=watermark)
        call = Call(service, request, body, _TGI_NAMES)
        fit = functools.partial(body.fit, call.tokenizer, service.llm.info, limits)
        with naming_as_sent(_TGI_NAMES):
            prompt = fit() if size < LONG_PROMPT else await run_by_size(size, fit)
        return cls(body, call, prompt, await call.start(_count_read_back(body, prompt), [prompt]))

    async def text(self) -> str:
        await self._finish()
        return self._prefix + self._best.text

    async def respond(self, *, in_list: bool = False) -> Response:
        output = await self._finish()
        result: Json = {"generated_text": self._prefix + self._best.text}
        if self._body.wants_details:
            prefill = LazyArray(self._prefill(output), shared=len(self._transcripts) > 1)
            details = {self._transcripts[each.index]: self._details(each, prefill) for each in output.outputs}
            result["details"] = details.pop(self._best)
            if details:
                others = ({"generated_text": self._prefix + other.text} | own for other, own in details.items())
                result["details"]["best_of_sequences"] = LazyArray(others, batch=1)
        return await respond_in_pieces([result] if in_list else result, self._result_headers())

    async def _finish(self) -> RequestOutput:
        output = next(await self._generation.collect()).first
        if self._generation.usage.completion < _LONG_OUTPUT:
            self._transcribe(output)
        else:
            await asyncio.to_thread(self._transcribe, output)
        return output

    def _transcribe(self, output: RequestOutput) -> None:
        for completion in output.outputs:
            self._transcripts[completion.index].extend(completion)
        self._best = max(self._transcripts, key=lambda transcript: transcript.mean_logprob)

    def _result_headers(self) -> dict[str, str]:
        trace = current_trace()
        times = Timings.of(trace, trace.outcomes[-1])
        names = ("x-total-time", "x-validation-time", "x-queue-time", "x-inference-time", "x-time-per-token")
        return self._headers | {
            "x-compute-time": f"{times.total:.6f}",
            "x-prompt-tokens": str(len(self._prompt)),
            "x-generated-tokens": str(len(self._best.tokens)),
            **{name: str(int(seconds * 1000)) for name, seconds in zip(names, times, strict=True)},
        }

    def stream(self) -> EventStream:
        events = self._generation.stream(self._events, KEEP_ALIVE_SECONDS, ping=lambda: COMMENT)
        response = EventStream(events, self._generation.aclose, write_error)
        response.headers.update(self._headers)
        return response

    def _events(self, deltas: Iterator[Delta]) -> Iterator[bytes]:
        return (event(data) for delta in deltas for data in self._token_events(delta.completion))

    def _token_events(self, completion: CompletionOutput) -> Iterator[Json]:
        transcript, num_sent = self._best, len(self._best.tokens)
        transcript.extend(completion)
        top_tokens = transcript.top_tokens(completion)
        tokens = transcript.tokens[num_sent:] or ([_NO_TOKEN] if transcript.finish_reason else [])
        for index, token in enumerate(tokens, start=num_sent + 1):
            data: Json = {"index": index, "token": token, "generated_text": None, "details": None}
            if (likeliest := next(top_tokens, None)) is not None:
                data["top_tokens"] = likeliest
            if transcript.finish_reason and token is tokens[-1]:
                data["generated_text"] = self._prefix + transcript.text
                if self._body.wants_details:
                    data["details"] = self._summary(transcript) | {"input_length": len(self._prompt)}
            yield data

    def _summary(self, transcript: TgiTranscript) -> Json:
        seed = None if self._seed is None else sample_seed(self._seed, self._transcripts.index(transcript))
        return {"finish_reason": transcript.finish_reason, "generated_tokens": len(transcript.tokens), "seed": seed}

    def _details(self, completion: CompletionOutput, prefill: LazyArray) -> Json:
        transcript = self._transcripts[completion.index]
        details = self._summary(transcript) | {"prefill": prefill, "tokens": LazyArray(transcript.tokens, batch=256)}
        if self._body.parameters.top_n_tokens and completion.token_ids:
            details["top_tokens"] = LazyArray(transcript.top_tokens(completion))
        return details

    def _prefill(self, output: RequestOutput) -> Iterator[Json]:
        for id, entries in zip(continued_tokens(output), output.prompt_logprobs or [], strict=False):
            yield {"id": id, "text": spell(self._tokenizer, id), "logprob": entries[id].logprob if entries else None}


def _count_read_back(body: GenerateBody, prompt: list[int]) -> ReadBack:
    """`return_full_text` repeats the inputs as they were before truncation, whose tokens are estimated."""
    p = body.parameters
    num_inputs = max(len(prompt), len(body.inputs) // 4) if p.truncate else len(prompt)
    echoed, scored = num_inputs * bool(p.return_full_text), len(prompt) * p.decoder_input_details
    field = "return_full_text" if echoed > scored else "decoder_input_details"
    return ReadBack(field, (echoed + scored) * (p.best_of if body.wants_details else 1))


def write_error(error: HeadlongError) -> bytes:
    return event(describe_error(error)[1])


def describe_error(error: Exception) -> tuple[int, Json]:
    """Clients choose their exception by `error_type`, and some also look at how the message begins."""
    status, _, message = classify(error)
    kind = "route" if isinstance(error, HTTPException) else _ERROR_TYPES.get(status, "incomplete_generation")
    if isinstance(error, RequestError | UnknownModelError | ModelError | DeadEndError):
        problem = f"`{error.field}` {error.problem}" if isinstance(error, RequestError) else message
        status, kind, message = 422, "validation", f"Input validation error: {problem}"
    elif status == 429:
        kind, message = "overloaded", "Model is overloaded"
    elif status == 500 and isinstance(error, HeadlongError):
        status, kind, message = 424, "generation", f"Request failed during generation: {error}"
    return status, {"error": message, "error_type": kind}

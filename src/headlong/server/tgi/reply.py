"""Starts a call, and writes its result: whole, or as an event for each token."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import AsyncGenerator, Iterator
from typing import Self

from fastapi import Response

from headlong.api.async_llm import LONG_PROMPT
from headlong.api.threads import run_by_size
from headlong.inputs.text.sources import continued_tokens, require_text_input
from headlong.server.body import Json
from headlong.server.errors import UnknownModelError
from headlong.server.generation import Generation
from headlong.server.limits import ReadBack
from headlong.server.pieces import LazyArray, in_blocks
from headlong.server.responses import EventStream, event, respond_in_pieces
from headlong.server.service import Service
from headlong.server.tgi.call import TgiCall
from headlong.server.tgi.errors import describe
from headlong.server.tgi.limits import TgiLimits
from headlong.server.tgi.timings import Timings
from headlong.server.tgi.transcript import TgiToken, TgiTranscript, spell
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError, RequestError
from headlong.types.outputs import CompletionOutput, RequestOutput
from headlong.types.requests import Request, SamplingParams
from headlong.types.sampling import sample_seed

KEEP_ALIVE_SECONDS = 15.0
_LONG_OUTPUT = 256  # tokens; spelling more would hold up the event loop
_TGI_NAMES = {"prompt": "inputs", "json_schema": "grammar", "regex": "grammar", "logprobs": "top_n_tokens"}
# Only an event can end a stream, but a model without an EOS may find its grammar finished between two tokens.
_NO_TOKEN = TgiToken(id=0, text="", logprob=0.0, special=True)


class TgiReply:
    """One of `text`, `respond` and `stream` must be called, to close the generation."""

    def __init__(
        self, service: Service, call: TgiCall, prompt: list[int], params: SamplingParams, generation: Generation
    ) -> None:
        self._tokenizer = service.llm.get_tokenizer(call.parameters.adapter_id or None)
        self._call = call
        self._prompt = prompt
        self._generation = generation
        self._seed = params.seed if call.parameters.samples else None
        self._prefix = call.inputs if call.parameters.return_full_text else ""
        continued = prompt if service.llm.info.model.encoder is None else []
        self._transcripts = [TgiTranscript(self._tokenizer, continued, params) for _ in range(params.n)]
        self._best = self._transcripts[0]
        device = "gpu" if service.llm.info.device == "cuda" else "cpu"
        self._headers = {
            "x-compute-type": os.environ.get("COMPUTE_TYPE", f"{device}+optimized"),
            "x-compute-characters": str(len(call.inputs)),
        }

    @classmethod
    async def start(cls, service: Service, limits: TgiLimits, call: TgiCall) -> Self:
        require_text_input(service.llm.info.model)
        call.check(limits)
        try:
            model = service.find_model(call.parameters.adapter_id or None)
        except UnknownModelError as error:
            raise RequestError("adapter_id", f"is unknown: {error}") from None
        tokenizer = service.llm.get_tokenizer(model.lora)
        params, size = call.sampling_params(), len(call.inputs)
        options = service.options
        watermark = (options.watermark_gamma, options.watermark_delta) if call.parameters.watermark else None
        try:
            fit = functools.partial(call.fit, tokenizer, service.llm.info, limits)
            prompt = fit() if size < LONG_PROMPT else await run_by_size(size, fit)
            request = Request(prompt, params, streaming=call.stream, lora=model.lora, watermark=watermark)
            generation = await service.start([request], call.sender, read_back=_count_read_back(call, prompt))
        except RequestError as error:
            raise type(error)(_TGI_NAMES.get(error.field, error.field), error.problem) from None
        return cls(service, call, prompt, params, generation)

    async def text(self) -> str:
        await self._finish()
        return self._prefix + self._best.text

    async def respond(self, *, in_list: bool = False) -> Response:
        output = await self._finish()
        result: Json = {"generated_text": self._prefix + self._best.text}
        if self._call.wants_details:
            prefill = LazyArray(self._prefill(output), shared=len(self._transcripts) > 1)
            details = {self._transcripts[each.index]: self._details(each, prefill) for each in output.outputs}
            result["details"] = details.pop(self._best)
            if details:
                others = ({"generated_text": self._prefix + other.text} | own for other, own in details.items())
                result["details"]["best_of_sequences"] = LazyArray(others, batch=1)
        return await respond_in_pieces([result] if in_list else result, self._result_headers())

    async def _finish(self) -> RequestOutput:
        async with contextlib.aclosing(self._generation):
            _, output = await anext(self._generation)
        if sum(len(completion.token_ids) for completion in output.outputs) < _LONG_OUTPUT:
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
        response = EventStream(self._events(), release=self._generation.aclose)
        response.headers.update(self._headers)
        return response

    async def _events(self) -> AsyncGenerator[bytes, None]:
        while self._best.finish_reason is None:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    _, output = await anext(self._generation)
            except TimeoutError:
                yield b":\n\n"
            except HeadlongError as error:
                yield error_event(error)
                return
            else:
                async for block in in_blocks(map(event, self._news(output))):
                    yield block

    def _news(self, output: RequestOutput) -> Iterator[Json]:
        transcript, num_sent = self._best, len(self._best.tokens)
        for completion in output.outputs:
            transcript.extend(completion)
        top_tokens = itertools.chain.from_iterable(map(transcript.top_tokens, output.outputs))
        tokens = transcript.tokens[num_sent:] or ([_NO_TOKEN] if transcript.finish_reason else [])
        for index, token in enumerate(tokens, start=num_sent + 1):
            news: Json = {"index": index, "token": token, "generated_text": None, "details": None}
            if (likeliest := next(top_tokens, None)) is not None:
                news["top_tokens"] = likeliest
            if transcript.finish_reason and token is tokens[-1]:
                news["generated_text"] = self._prefix + transcript.text
                if self._call.wants_details:
                    news["details"] = self._summary(transcript) | {"input_length": len(self._prompt)}
            yield news

    def _summary(self, transcript: TgiTranscript) -> Json:
        seed = None if self._seed is None else sample_seed(self._seed, self._transcripts.index(transcript))
        return {"finish_reason": transcript.finish_reason, "generated_tokens": len(transcript.tokens), "seed": seed}

    def _details(self, completion: CompletionOutput, prefill: LazyArray) -> Json:
        transcript = self._transcripts[completion.index]
        details = self._summary(transcript) | {"prefill": prefill, "tokens": LazyArray(transcript.tokens, batch=256)}
        if self._call.parameters.top_n_tokens and completion.token_ids:
            details["top_tokens"] = LazyArray(transcript.top_tokens(completion))
        return details

    def _prefill(self, output: RequestOutput) -> Iterator[Json]:
        for id, entries in zip(continued_tokens(output), output.prompt_logprobs or [], strict=False):
            yield {"id": id, "text": spell(self._tokenizer, id), "logprob": entries[id].logprob if entries else None}


def _count_read_back(call: TgiCall, prompt: list[int]) -> ReadBack:
    """`return_full_text` repeats the inputs as they were before truncation, whose tokens are estimated."""
    p = call.parameters
    num_inputs = max(len(prompt), len(call.inputs) // 4) if p.truncate else len(prompt)
    echoed, scored = num_inputs * p.return_full_text, len(prompt) * p.decoder_input_details
    field = "return_full_text" if echoed > scored else "decoder_input_details"
    return ReadBack(field, (echoed + scored) * (p.best_of if call.wants_details else 1))


def error_event(error: HeadlongError) -> bytes:
    """A stream has the status 200 whatever happens, and its error as the last event."""
    current_trace().error = error
    _, body = describe(error)
    return event(body)

"""Starts a call, and writes its result: whole, or as an event for each token."""

import asyncio
import contextlib
import importlib
import os
from collections.abc import AsyncGenerator, Iterator
from typing import Self

from headlong.api.async_llm import LONG_PROMPT
from headlong.server.body import Json
from headlong.server.errors import UnknownModelError
from headlong.server.generation import Generation
from headlong.server.responses import EventStream, event
from headlong.server.service import Service
from headlong.server.tgi.call import Call
from headlong.server.tgi.errors import describe
from headlong.server.tgi.limits import Limits
from headlong.server.tgi.timings import Timings
from headlong.server.tgi.transcript import Token, Transcript, spell
from headlong.server.tgi.watermark import Watermark
from headlong.server.tracing import current_trace
from headlong.text.sources import continued_tokens, require_text_input
from headlong.types.errors import HeadlongError, RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Request, SamplingParams
from headlong.types.sampling import sample_seed

KEEP_ALIVE_SECONDS = 15.0
_TGI_NAMES = {"prompt": "inputs", "json_schema": "grammar", "regex": "grammar", "logprobs": "top_n_tokens"}
# Only an event can end a stream, but a model without an EOS may find its grammar finished between two tokens.
_NO_TOKEN = Token(id=0, text="", logprob=0.0, special=True)


class Reply:
    """Either `result` or `stream` must be called, to close the generation."""

    def __init__(
        self, service: Service, call: Call, prompt: list[int], params: SamplingParams, generation: Generation
    ) -> None:
        self._tokenizer = service.llm.get_tokenizer()
        self._call = call
        self._prompt = prompt
        self._generation = generation
        self._seed = params.seed if call.parameters.samples else None
        self._prefix = call.inputs if call.parameters.return_full_text else ""
        continued = prompt if service.llm.info.model.encoder is None else []
        self._transcripts = [Transcript(self._tokenizer, continued, params) for _ in range(params.n)]
        self._best = self._transcripts[0]
        device = "gpu" if service.llm.info.device == "cuda" else "cpu"
        self._headers = {
            "x-compute-type": os.environ.get("COMPUTE_TYPE", f"{device}+optimized"),
            "x-compute-characters": str(len(call.inputs)),
        }

    @classmethod
    async def start(cls, service: Service, limits: Limits, call: Call) -> Self:
        require_text_input(service.llm.info.model)
        call.check(limits)
        try:
            model = service.find_model(call.parameters.adapter_id or None)
        except UnknownModelError as error:
            raise RequestError("adapter_id", f"is unknown: {error}") from None
        params, encode, text = call.sampling_params(), service.llm.get_tokenizer().encode, call.inputs
        if call.parameters.watermark:
            await asyncio.to_thread(importlib.import_module, "torch")  # or the whole engine would wait for it
            params.logits_processor = Watermark(service.options.watermark_gamma, service.options.watermark_delta)
        try:
            tokens = encode(text) if len(text) < LONG_PROMPT else await asyncio.to_thread(encode, text)
            prompt = call.fit(tokens, limits, service.llm.get_tokenizer())
            generation = await service.start([Request(prompt, params, streaming=call.stream, lora=model.lora)])
        except RequestError as error:
            raise RequestError(_TGI_NAMES.get(error.field, error.field), error.problem) from None
        return cls(service, call, prompt, params, generation)

    async def result(self) -> Json:
        async with contextlib.aclosing(self._generation):
            _, output = await anext(self._generation)
        for completion in output.outputs:
            self._transcripts[completion.index].extend(completion)
        self._best = max(self._transcripts, key=lambda transcript: transcript.mean_logprob)
        result: Json = {"generated_text": self._prefix + self._best.text}
        if self._call.wants_details:
            prefill = self._prefill(output)
            result["details"] = self._details(self._best, prefill)
            if others := [transcript for transcript in self._transcripts if transcript is not self._best]:
                result["details"]["best_of_sequences"] = [
                    {"generated_text": self._prefix + other.text} | self._details(other, prefill) for other in others
                ]
        return result

    def result_headers(self) -> dict[str, str]:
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
                yield b"".join(map(event, self._news(output)))

    def _news(self, output: RequestOutput) -> Iterator[Json]:
        transcript, num_sent = self._best, len(self._best.tokens)
        for completion in output.outputs:
            transcript.extend(completion)
        tokens = transcript.tokens[num_sent:] or ([_NO_TOKEN] if transcript.finish_reason else [])
        for index, token in enumerate(tokens, start=num_sent + 1):
            news: Json = {"index": index, "token": token, "generated_text": None, "details": None}
            if index <= len(transcript.top_tokens):
                news["top_tokens"] = transcript.top_tokens[index - 1]
            if transcript.finish_reason and token is tokens[-1]:
                news["generated_text"] = self._prefix + transcript.text
                if self._call.wants_details:
                    news["details"] = self._summary(transcript) | {"input_length": len(self._prompt)}
            yield news

    def _summary(self, transcript: Transcript) -> Json:
        seed = None if self._seed is None else sample_seed(self._seed, self._transcripts.index(transcript))
        return {"finish_reason": transcript.finish_reason, "generated_tokens": len(transcript.tokens), "seed": seed}

    def _details(self, transcript: Transcript, prefill: list[Json]) -> Json:
        details = self._summary(transcript) | {"prefill": prefill, "tokens": transcript.tokens}
        return details | ({"top_tokens": transcript.top_tokens} if transcript.top_tokens else {})

    def _prefill(self, output: RequestOutput) -> list[Json]:
        return [
            {"id": id, "text": spell(self._tokenizer, id), "logprob": entries[id].logprob if entries else None}
            for id, entries in zip(continued_tokens(output), output.prompt_logprobs or [], strict=False)
        ]


def error_event(error: HeadlongError) -> bytes:
    """A stream has the status 200 whatever happens, and its error as the last event."""
    current_trace().error = error
    _, body = describe(error)
    return event(body)

"""Offline batch inference: runs a list of prompts to completion."""

import dataclasses
import itertools
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from headlong.api import checks
from headlong.api.executor import ThreadedEngine
from headlong.api.params import changed_fields, priority_from_rank
from headlong.api.pooling import ScoreBatch, best_label, require_pooler, with_tokenization
from headlong.api.requests import Prepared
from headlong.inputs.text.fitting import count_kept, encode_prompt
from headlong.types.errors import EngineError, QueueFullError, RequestError
from headlong.types.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from headlong.types.requests import (
    AdapterSource,
    BeamSearchParams,
    PoolingParams,
    Prompt,
    Request,
    SamplingParams,
    TokensPrompt,
)

T = TypeVar("T")
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Poolings: TypeAlias = PoolingParams | Sequence[PoolingParams] | None
Adapters: TypeAlias = AdapterSource | Sequence[AdapterSource | None] | None
Messages: TypeAlias = Sequence[Mapping[str, Any]]


class LLM(ThreadedEngine):
    def generate(
        self,
        prompts: Prompt | Request | Iterable[Prompt | Request],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order. A bad prompt raises ValueError before any has run.

        `sampling_params` and `lora_request` are one for all or one for each. A `Request` keeps its own, and takes these
        only where it has none. Without any, the model's own settings apply.
        `priority` has an integer for each, and lower goes first. `use_tqdm` shows progress on a terminal.
        `tokenization_kwargs` may set `add_special_tokens` and `truncate_prompt_tokens`.
        """
        items = _as_list(prompts)
        params = _one_each("sampling_params", sampling_params, items)
        loras = _one_each("lora_request", lora_request, items)
        ranks = _one_each("priority", priority, items)
        requests = [_as_request(*each) for each in zip(items, params, loras, ranks, strict=True)]
        if tokenization_kwargs:
            requests = [self._tokenized(request, **tokenization_kwargs) for request in requests]
        return self._run_all(requests, "Generating", use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them. The keywords mean what the server's fields do.

        Each output also has its `message`, which can be appended to the conversation as it is.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        chats: Sequence[Any] = messages if several else [messages]
        params = _one_each("sampling_params", sampling_params, chats)
        loras = _one_each("lora_request", lora_request, chats)
        options |= {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        started = [self._start_chat(*each, options) for each in zip(chats, params, loras, strict=True)]
        results = self.generate([request for _, request in started], use_tqdm=use_tqdm)
        for (conversation, request), result in zip(started, results, strict=True):
            result.prompt, echoed = conversation.text, ""
            if not request.params.exclude_input_from_output:
                prompt = result.decoder_prompt_token_ids or result.prompt_token_ids
                echoed = conversation.tokenizer.decode(prompt, skip_special_tokens=request.params.skip_special_tokens)
            for output in result.outputs:
                output.message = conversation.read_message(output.text.removeprefix(echoed))
        return results

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """`generate` with `beam_width`, which returns every beam. The scheduler needs no `concurrency_limit`."""
        if not isinstance(params, BeamSearchParams):
            raise RequestError("params", f"must be BeamSearchParams, not {type(params).__name__}")
        fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
        if params.beam_width == 1:  # or it would sample
            fields["temperature"] = 0
        sampling = SamplingParams(**fields, n=params.beam_width, logprobs=0, exclude_input_from_output=False)
        results = self.generate(prompts, sampling, use_tqdm=use_tqdm, lora_request=lora_request)
        if failed := next((result for result in results if result.error), None):  # a beam has no field for it
            raise EngineError(failed.error)
        return [BeamSearchOutput([_as_beam(output) for output in result.outputs]) for result in results]

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: Poolings = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Returns an embedding for each prompt, in order. Other keywords are fields of `PoolingParams`."""
        require_pooler(self.info, "embed")
        requests = _as_pooling(prompts, pooling_params, lora_request, {**(tokenization_kwargs or {}), **fields})
        return [_pooled(each, EmbeddingOutput(each.pooled or [])) for each in self._pool(requests, use_tqdm)]

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: Poolings = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Like `embed`, for the probability of each class."""
        pooler = require_pooler(self.info, "classify")
        requests = _as_pooling(prompts, pooling_params, lora_request, {**(tokenization_kwargs or {}), **fields})
        return [
            _pooled(each, ClassificationOutput(each.pooled or [], best_label(pooler, each.pooled or [])))
            for each in self._pool(requests, use_tqdm)
        ]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        lora_request: AdapterSource | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        **fields: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores each document against the one query, or against its own. An embedder gives their cosine."""
        fields = {**(tokenization_kwargs or {}), **fields} | ({"chat_template": chat_template} if chat_template else {})
        like = Request("", pooling=with_tokenization(pooling_params, fields), lora=lora_request)
        batch = ScoreBatch(require_pooler(self.info, "score"), queries, documents, like)
        return batch.read(self._pool(batch.requests, use_tqdm))

    def _pool(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        try:
            outputs = self._run_all(requests, "Pooling", use_tqdm)
        except RequestError as error:
            if error.field == "prompt" and requests[1:]:
                error.add_note(f"This is the text or pair at index {error.position}.")
            raise
        if failed := next((output for output in outputs if output.error), None):
            raise EngineError(failed.error)
        return outputs

    def _run_all(self, requests: list[Request], activity: str, use_tqdm: bool) -> list[RequestOutput]:
        prepared, outputs = self._client.prepare_all(requests), {}
        with _progress(use_tqdm) as progress:
            task = progress.add_task(activity, total=len(prepared))
            for output in self._run(prepared):
                outputs[output.request_id] = output
                progress.advance(task)
        return [outputs[each.engine_request.id] for each in prepared]

    def _tokenized(
        self, request: Request, add_special_tokens: bool = True, truncate_prompt_tokens: int | None = None, **other: Any
    ) -> Request:
        """The request with its prompt as ids. The keywords mean what the server's fields do."""
        if other:
            raise RequestError("tokenization_kwargs", "takes only add_special_tokens and truncate_prompt_tokens")
        if (count := truncate_prompt_tokens) is not None:
            max_tokens = checks.integer("max_tokens", request.params.max_tokens or 1, 1)
            count = count_kept(checks.integer("truncate_prompt_tokens", count, -1), max_tokens, self.info)
        prompt = request.prompt
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if prompt.keys() - TokensPrompt.__annotations__.keys():
            raise RequestError("tokenization_kwargs", "applies only to a prompt of text or token ids")
        if data := prompt.get("multi_modal_data", request.multi_modal_data):
            if count:
                raise RequestError("truncate_prompt_tokens", "cannot be combined with multi_modal_data")
            if "prompt_token_ids" not in prompt:
                images = self._client.inputs.images
                media = images.read(data, prompt.get("mm_processor_kwargs", request.mm_processor_kwargs))
                text = images.expand_text(checks.text("prompt", prompt.get("prompt")), media)
                prompt = {**prompt, "prompt": text, "multi_modal_data": media}
                request = dataclasses.replace(request, multi_modal_data=None)
        if (ids := prompt.get("prompt_token_ids")) is not None:
            ids = checks.items("prompt", ids, "token ids")[-(count or 0) :]
        else:
            text, tokenizer = checks.text("prompt", prompt.get("prompt")), self.get_tokenizer(request.lora)
            adds = checks.flag("add_special_tokens", add_special_tokens)
            ids = encode_prompt(tokenizer, text, self.info, keep_last=count, add_special_tokens=adds)
        return dataclasses.replace(request, prompt={**prompt, "prompt_token_ids": ids})

    def _run(self, prepared: list[Prepared]) -> Iterator[RequestOutput]:
        """Yields outputs as they finish, keeping the queue as full as it may be."""
        unsent = deque(prepared)
        open_ids: set[int] = set()
        size = capacity = self._client.capacity
        try:
            while unsent or open_ids:
                # The batch size follows the last accepted one, so a refusal does not cost a pass over all unsent.
                while count := min(size, len(unsent), capacity - len(open_ids)):
                    try:
                        self._submit(list(itertools.islice(unsent, count)))
                    except QueueFullError:  # the adapters do not all fit, or other threads hold part of the queue
                        if count == 1 and not open_ids:
                            raise
                        size = max(count // 2, 1)
                        if count == 1:
                            break
                    else:
                        open_ids.update(unsent.popleft().engine_request.id for _ in range(count))
                        size = 2 * count
                for output in self._collector.take(open_ids, None):
                    open_ids.remove(output.request_id)
                    yield output
        finally:  # an interrupt leaves nothing running
            for request_id in open_ids:
                self._client.cancel(request_id)
                self._collector.discard(request_id)


def _as_list(prompts: Any) -> list[Prompt | Request]:
    if hasattr(prompts, "tolist"):  # an array or a tensor
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def _one_each(field: str, value: Any, items: Sequence[object]) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * len(items)
    if len(value) != len(items):
        raise RequestError(field, f"has {len(value)} entries for {len(items)} prompts")
    return value


def _as_request(
    item: Prompt | Request, params: SamplingParams | None, lora: AdapterSource | None, rank: int | None
) -> Request:
    request = dataclasses.replace(item, streaming=False) if isinstance(item, Request) else Request(item)
    if params is not None and isinstance(request.params, SamplingParams) and not changed_fields(request.params):
        request.params = params
    if request.lora is None:
        request.lora = lora
    if rank is not None:
        request.priority = priority_from_rank(rank)
    return request


def _as_pooling(prompts: Any, params: Poolings, loras: Adapters, fields: Mapping[str, Any]) -> list[Request]:
    items: list[Any] = _as_list(prompts)
    each = zip(items, _one_each("pooling_params", params, items), _one_each("lora_request", loras, items), strict=True)
    return [Request(item, pooling=with_tokenization(own, fields), lora=lora) for item, own, lora in each]


def _pooled(output: RequestOutput, result: T) -> PoolingRequestOutput[T]:
    return PoolingRequestOutput(output.request_id, result, output.prompt_token_ids, output.num_cached_tokens)


def _as_beam(output: CompletionOutput) -> BeamSearchSequence:
    return BeamSearchSequence(
        tokens=output.token_ids,
        text=output.text,
        logprobs=output.logprobs or [],
        cum_logprob=output.cumulative_logprob,
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
    )


def _progress(enabled: bool) -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(
        *columns, console=console, disable=not (enabled and console.is_terminal), transient=True, refresh_per_second=4
    )

"""Add requests under your own ids, and collect their outputs in a loop."""

from collections.abc import Iterable
from typing import Any

from headlong.api.client import ModelName
from headlong.api.executor import ThreadedEngine
from headlong.api.frontend import streamed_request
from headlong.api.names import RequestNames
from headlong.types.outputs import RequestOutput
from headlong.types.requests import AdapterSource, Prompt, SamplingParams


class LLMEngine(ThreadedEngine):
    """For one thread. The engine runs in the background, whether or not `step` is called."""

    def __init__(self, model: ModelName, **options: Any) -> None:
        super().__init__(model, **options)
        self._names = RequestNames[int]()
        self._name_of: dict[int, str] = {}  # the requests whose last output `step` has yet to return

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        lora_request: AdapterSource | None = None,
        priority: int = 0,
    ) -> None:
        """Raises ValueError for a bad request, and QueueFullError. A lower `priority` goes first."""
        request = streamed_request(prompt, params, lora_request, priority)
        prepared = self._client.accept(request, self._client.check(request))
        self._submit([prepared])
        self._name_of[prepared.engine_request.id] = request_id
        self._names.add(request_id, prepared.engine_request.id)

    def step(self) -> list[RequestOutput]:
        """Waits for updates, and returns all that are ready. A request may have several, in order."""
        self._client.check_process()
        outputs = self._collector.take(None, None)
        for output in outputs:
            output.request_id = self._forget(output.request_id) if output.finished else self._name_of[output.request_id]
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Ends these requests, of which `step` then returns nothing more."""
        for id in self._names.find(request_ids):
            self._client.cancel(id)
            self._collector.discard(id)
            self._forget(id)

    def has_unfinished_requests(self) -> bool:
        return bool(self._name_of)

    def get_num_unfinished_requests(self) -> int:
        return len(self._name_of)

    def _forget(self, id: int) -> str:
        self._names.remove(name := self._name_of.pop(id), id)
        return name

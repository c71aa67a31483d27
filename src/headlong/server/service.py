"""What every protocol's routes share for one model: the engine, its names, the limits and the metrics."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from prometheus_client import CollectorRegistry

from headlong.api.async_llm import AsyncLLM
from headlong.api.threads import run_by_size
from headlong.inputs.text.fitting import context_length
from headlong.server.body import Json
from headlong.server.errors import UnknownModelError
from headlong.server.limits import check_prompt_ids, decode_body
from headlong.server.metrics import Metrics
from headlong.server.options import ServerOptions
from headlong.server.state import ServerState
from headlong.server.tracing import Observer, current_trace

LARGE_BODY = 2**16  # bytes; checking a larger one would hold up the event loop
_FEW_FIELDS = 16  # more may do so too, since each unknown name is compared with every known one

_T = TypeVar("_T")


class Service:
    def __init__(
        self,
        llm: AsyncLLM,
        options: ServerOptions,
        *names: str,
        root: str = "",
        shared: ServerState | None = None,
        takes_any_name: bool = False,
    ) -> None:
        """`root` is the model as it was given. One of several models has a `shared` state, and metrics of its own."""
        self.llm = llm
        self.options = options
        self.names, self.model_name, self.root = names, names[0], root or names[0]
        self._takes_any_name = takes_any_name
        self.state = shared or ServerState(options)
        self.registry = CollectorRegistry() if shared else self.state.registry
        self.observers: list[Observer] = [] if shared else self.state.observers
        metrics = Metrics(self.registry, llm.stats)
        self.observers.append(metrics.observe)
        llm.watch_steps(metrics.observe_step)

    def admit(self) -> None:
        self.state.admit()

    @property
    def takes_audio(self) -> bool:
        encoder = self.llm.info.model.encoder
        return encoder is not None and encoder.feature_shape is not None

    @property
    def takes_images(self) -> bool:
        return self.llm.info.limits.vision is not None

    def find_lora(self, model: str | None, *, exact: bool = False) -> str | None:
        """The registered adapter that a request names as its model, or None for the model itself.

        With `exact`, an unknown name is refused even where any name would do for the model.
        """
        if not model or model in self.names or (self._takes_any_name and not exact):
            return None
        if model in self.llm.list_loras():
            return model
        raise UnknownModelError(
            f"the model {model[:200]!r} is not served here; {self.model_name!r} is, and /v1/models lists all"
        )

    async def read(self, request: Request, reader: Callable[[Json], _T], *, generates: bool = True) -> _T:
        """`reader` is usually the `read` of a `Body`."""
        trace = current_trace()
        trace.generates = generates
        trace.body_size = len(body := await request.body())

        def parse() -> _T:
            if len(body) >= LARGE_BODY:
                check_prompt_ids(body, context_length(self.llm.info))
            return reader(decode_body(body, self.options.max_nesting))

        is_quick = len(body) < LARGE_BODY and body.count(b":") <= _FEW_FIELDS
        return parse() if is_quick else await run_by_size(len(body), parse)

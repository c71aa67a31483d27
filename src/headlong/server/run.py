"""A server's life: take the port, load the model, answer until signalled, and leave nothing behind."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import uvicorn

from headlong.api.async_llm import AsyncLLM
from headlong.server.app import create_app
from headlong.server.port import Port
from headlong.types.errors import OptionError

_GRACE_SECONDS = 3  # for open requests to finish after a signal
_FAREWELL_SECONDS = 5  # then, for clients to read the error that ends the rest
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close it first


def serve(
    model: str,
    engine_options: Mapping[str, Any],
    *,
    host: str,
    port: int,
    api_key: str | None,
    served_model_name: str | None,
) -> None:
    """Returns after SIGINT or SIGTERM. Call it from the main thread. Port 0 takes any free port."""
    if api_key is not None and not api_key.strip():
        raise OptionError("api_key is empty; leave it out to serve without a key")
    name = served_model_name or model
    if name in (engine_options.get("lora_modules") or {}):
        raise OptionError(f"lora_modules names {name!r}, which is the model's own name; requests could not choose")
    with _ended_by_signals(), contextlib.closing(Port(host, port)) as held, AsyncLLM(model, **engine_options) as llm:
        Server(llm, held, model_name=name, api_key=api_key).run([held.listen()])


class Server(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, port: Port, *, model_name: str, api_key: str | None) -> None:
        config = uvicorn.Config(
            create_app(llm, model_name=model_name, api_key=api_key),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,  # a URL may hold a user's text
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._llm = llm
        self._greeting = f"Serving {model_name} at {port.url}"

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(self._greeting, file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=_GRACE_SECONDS)
        await asyncio.to_thread(self._llm.close)  # requests still open end with an error, not with a cut connection
        await draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal skips the grace period. Unlike uvicorn's handler, this one does not raise it again later."""
        self.force_exit = self.should_exit
        self.should_exit = True


@contextlib.contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Covers the time before uvicorn handles signals, which a download can make long."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)

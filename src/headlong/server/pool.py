"""Several models in one server: each is loaded when it is asked for, and unloaded to make room for another."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from fastapi import APIRouter

from headlong.api.async_llm import AsyncLLM
from headlong.api.client import find_files
from headlong.api.memory import Memory
from headlong.api.preflight import find_problems
from headlong.inputs.text.fitting import context_length
from headlong.loader.overrides import read_raw_config
from headlong.server.budget import Claim, divide, weigh
from headlong.server.errors import NotLoadedError, UnknownModelError
from headlong.server.options import ListedModel
from headlong.server.service import Service
from headlong.server.state import ServerState
from headlong.server.tracing import Trace
from headlong.threads import start_thread
from headlong.types.errors import EngineError, HeadlongError, OptionError
from headlong.types.options import EngineOptions
from headlong.workers.rendezvous import launched_rank

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    service: Service
    routes: APIRouter


@dataclass(eq=False)
class PooledModel:
    listed: ListedModel
    claim: Claim
    is_speech: bool = False
    is_multimodal: bool = False
    loaded: Loaded | None = None
    context: int | None = None  # in tokens, once it has been loaded
    num_loads: int = 0
    users: int = 0  # requests that have been let in
    last_used: float = 0.0
    is_draining: bool = False  # it is to be unloaded, so it lets no more in
    waiters: set[asyncio.Future[Loaded]] = field(default_factory=set)
    loader: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.listed.all_names[0]


class ModelPool:
    """Once it has started, only the event loop calls it. Models load one at a time, in the order of being asked for."""

    def __init__(
        self, models: Sequence[PooledModel], state: ServerState, create_routes: Callable[[Service], APIRouter]
    ) -> None:
        self.models, self.state = models, state
        self._create_routes = create_routes
        self._by_name = {name: each for each in models for name in (*each.listed.all_names, *each.listed.adapters)}
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()  # a request has ended, or has stopped waiting
        self._is_closed = False
        state.observers.append(self._observe)

    @classmethod
    def start(
        cls, listed: Sequence[ListedModel], state: ServerState, create_routes: Callable[[Service], APIRouter]
    ) -> Self:
        """Downloads and checks all the models, so that a mistake shows now and not in a request. Loads the first."""
        parsed = [EngineOptions.parse(each.engine) for each in listed]
        if any(map(launched_rank, parsed)):
            raise OptionError("under torchrun or mpirun a server has one model")
        found = [find_files(each.model, options) for each, options in zip(listed, parsed, strict=True)]
        logger.info("Checking the %d models", len(listed))
        for each, problem in zip(listed, find_problems(found), strict=True):
            if problem:
                raise OptionError(f"{each.model} cannot be served: {problem}")
        memory = Memory.measure(cards=any(options.device != "cpu" for options in parsed))
        claims = divide(memory, [(weigh(folder, options), options) for folder, options in found])
        models = []
        for each, (folder, options), claim in zip(listed, found, claims, strict=True):
            # By local paths, so that a later load asks nothing of the Hub, and gets the same commit.
            engine: dict[str, Any] = dataclasses.asdict(options) | {"revision": None}
            if claim.cache_bytes and not options.kv_cache_tokens:
                engine["kv_cache_memory_bytes"] = claim.cache_bytes
            raw = read_raw_config(folder, None)
            kinds = raw.get("model_type") == "whisper", "vision_config" in raw and not options.language_model_only
            models.append(PooledModel(each._replace(engine=engine, folder=folder), claim, *kinds))
        pool = cls(models, state, create_routes)
        pool._adopt(models[0], pool._open(models[0]))
        return pool

    @property
    def services(self) -> Iterator[Service]:
        return (loaded.service for model in self.models if (loaded := model.loaded))

    def knows(self, name: str) -> bool:
        return name in self._by_name

    def find(self, name: str) -> PooledModel:
        """Only names that were listed are known, so a client cannot make the server read a path."""
        if name not in self._by_name:
            raise UnknownModelError(f"the model {name[:200]!r} is not served here; /v1/models lists those that are")
        return self._by_name[name]

    @contextlib.asynccontextmanager
    async def use(self, model: PooledModel) -> AsyncIterator[Loaded]:
        """The model stays loaded throughout the block."""
        if (loaded := model.loaded) and not model.is_draining:
            model.users += 1
        else:
            loaded = await self._wait_for(model)
        try:
            yield loaded
        finally:
            self._leave(model)

    def check_health(self, stall_seconds: float = math.inf) -> None:
        for service in self.services:
            try:
                service.llm.check_health(stall_seconds)
            except EngineError as error:
                raise EngineError(f"{service.model_name}: {error}") from None

    def drop_dead(self) -> None:
        """The other models go on, and the next request for this one loads it again."""
        for model in self.models:
            if model.loaded:
                try:
                    model.loaded.service.llm.check_health()
                except EngineError as error:
                    logger.error("The engine of %s has stopped: %s", model.name, error)
                    self._detach(model).close()

    async def stop(self) -> None:
        """Ends all requests with an error. An engine that is still starting ends with this process."""
        self._is_closed = True
        for model in self.models:
            if model.loader:
                model.loader.cancel()
            self._fail(model, EngineError("the server is stopping"))
        await asyncio.gather(*(asyncio.to_thread(self._detach(each).close) for each in self.models if each.loaded))

    def close(self) -> None:
        for service in self.services:
            service.llm.close()

    async def _wait_for(self, model: PooledModel) -> Loaded:
        if self._is_closed:
            raise EngineError("the server is stopping")
        self.state.admit()
        model.waiters.add(waiter := asyncio.get_running_loop().create_future())
        model.loader = model.loader or asyncio.create_task(self._load(model))
        try:
            loaded: Loaded = await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled() and not waiter.exception():  # it had just been let in
                self._leave(model)
            raise
        finally:
            model.waiters.discard(waiter)
            self._changed.set()
        return loaded

    def _leave(self, model: PooledModel) -> None:
        model.users -= 1
        model.last_used = time.monotonic()
        self._changed.set()

    async def _load(self, model: PooledModel) -> None:
        try:
            async with self._turn:
                if model.loaded is None:
                    if not await self._make_room(model):
                        return
                    self._adopt(model, await _in_daemon_thread(lambda: self._open(model)))
                # They become users before the next model gets its turn, or it could unload this one unused.
                for waiter in (waiter for waiter in model.waiters if not waiter.done()):
                    assert model.loaded is not None
                    model.users += 1
                    waiter.set_result(model.loaded)
        except Exception as error:  # its details name the server's files
            is_expected = isinstance(error, HeadlongError | OSError)
            logger.error("%s cannot be loaded: %s", model.name, error, exc_info=not is_expected)
            self._fail(model, NotLoadedError(f"the model {model.name!r} cannot be loaded; the server's log says why"))
        finally:
            model.loader = None

    async def _make_room(self, model: PooledModel) -> bool:
        """Returns False if nobody waits for the model any more."""
        try:
            while model.waiters and (rivals := self._rivals(model)):
                if idle := [each for each in rivals if not each.users]:
                    unwanted = min(idle, key=lambda each: each.last_used)
                    logger.info("Unloading %s to make room for %s", unwanted.name, model.name)
                    await asyncio.to_thread(self._detach(unwanted).close)
                    continue
                # A model that is never idle must not keep the others out for ever.
                if not any(each.is_draining for each in rivals):
                    min(rivals, key=lambda each: each.last_used).is_draining = True
                self._changed.clear()
                await self._changed.wait()
        finally:
            for each in self.models:
                each.is_draining = False
        return bool(model.waiters)

    def _rivals(self, model: PooledModel) -> list[PooledModel]:
        """The loaded models of which one has to go. None if there is room."""
        loaded = [each for each in self.models if each.loaded]
        sharing = [each for each in loaded if each.claim.on_gpu == model.claim.on_gpu]
        if sharing and sum(each.claim.size for each in sharing) + model.claim.size > model.claim.room:
            return sharing
        return loaded if len(loaded) >= (self.state.options.max_loaded_models or math.inf) else []

    def _open(self, model: PooledModel) -> Loaded:
        listed = model.listed
        logger.info("Loading %s", model.name)  # the engine's own lines name its folder
        llm = AsyncLLM(listed.folder or listed.model, **listed.engine)
        try:
            service = Service(llm, self.state.options, *listed.all_names, root=listed.model, shared=self.state)
            return Loaded(service, self._create_routes(service))
        except BaseException:
            llm.close()
            raise

    def _adopt(self, model: PooledModel, loaded: Loaded) -> None:
        model.loaded, model.context = loaded, context_length(loaded.service.llm.info)
        model.last_used = time.monotonic()
        model.num_loads += 1

    def _detach(self, model: PooledModel) -> AsyncLLM:
        assert model.loaded is not None
        llm, model.loaded = model.loaded.service.llm, None
        self._changed.set()
        return llm

    def _fail(self, model: PooledModel, error: HeadlongError) -> None:
        for waiter in (waiter for waiter in model.waiters if not waiter.done()):
            waiter.set_exception(type(error)(*error.args))

    def _observe(self, trace: Trace) -> None:
        if trace.model is not None and (loaded := self._by_name[trace.model].loaded):
            for observer in loaded.service.observers:
                observer(trace)


async def _in_daemon_thread(work: Callable[[], Loaded]) -> Loaded:
    """The event loop would wait at its end for a thread of its own."""
    outcome: Future[Loaded] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    start_thread("load", run)
    return await asyncio.wrap_future(outcome)

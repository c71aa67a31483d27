"""The caller's side of an engine, shared by `Executor` and `AsyncLLM`."""

import dataclasses
import functools
import itertools
import logging
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeAlias

from headlong.api import checks
from headlong.api.adapters import AdapterStore
from headlong.api.assembly import Caller
from headlong.api.deadlines import Deadlines
from headlong.api.grammars import GrammarCache, GrammarHandle
from headlong.api.hosts import ProcessHost, ThreadHost
from headlong.api.memory import check_fit
from headlong.api.params import ParamsReader, find_signature_problem, has_seed
from headlong.api.processors import Processors
from headlong.api.requests import InputProcessor, Prepared, ReaderCache
from headlong.api.text_configs import TextConfigs
from headlong.inputs.text.chat import read_given_template
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader import progress
from headlong.loader.generation import read_overrides
from headlong.loader.resolve import hub_access, resolve
from headlong.types import errors
from headlong.types.adapters import Adapter
from headlong.types.errors import EngineError, OptionError, QueueFullError, RequestError
from headlong.types.messages import (
    Cancel,
    EngineInfo,
    EngineRequest,
    Event,
    FallbackInfo,
    Inspect,
    Pause,
    Report,
    RequestFailure,
    Resume,
    SetDraft,
    SetPriority,
    Snapshot,
    Started,
    Starting,
    StepTiming,
    Stopped,
    Submit,
    Update,
    Wake,
)
from headlong.types.options import EngineOptions
from headlong.types.outputs import RequestMetrics, Stats
from headlong.types.requests import LoRA, Request, SamplingParams
from headlong.workers.launch import follow_if_launched, take_followers

logger = logging.getLogger(__name__)

ModelName: TypeAlias = str | os.PathLike[str]
OnUpdates: TypeAlias = Callable[[list[Update]], None]

_FORKED = "the engine belongs to the process from which this one was forked; start one here, or use the spawn method"
_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class Client:
    """Starts an engine, and guarantees that each submitted request ends exactly once, even if the engine dies.

    `on_updates` is called from a background thread, and must be quick.
    """

    def __init__(
        self, model: ModelName, keywords: Mapping[str, Any], on_updates: OnUpdates, *, own_process: bool
    ) -> None:
        began = time.monotonic()
        keywords = dict(keywords)
        batched = keywords.pop("batched_logits_processor", None)  # the one option that stays in this process
        if batched is not None and (problem := find_signature_problem(batched)):
            raise OptionError(f"batched_logits_processor {problem}")
        options = EngineOptions.parse(keywords)
        if idle := EngineOptions.translate(keywords).idle:
            progress.announce(f"These options have no effect here: {', '.join(idle)}")
        follow_if_launched(model, options)
        hub = hub_access(options)
        self.folder, options = find_files(model, options)
        texts = TextConfigs(self.folder, options)
        self.tokenizer = texts.base.tokenizer
        if options.draft_model is not None:
            self._check_vocabulary(Path(options.draft_model))
        self.template_defaults = options.default_chat_template_kwargs or {}
        self.num_speculative_tokens = options.num_speculative_tokens or 0
        self._seeds = None if options.seed is None else random.Random(options.seed)
        self._name, self._stage = os.fspath(model), "Starting the engine"
        logger.info("%s: %s", self._name, self._stage)

        self.stats = Stats()
        self.failure: str | None = None  # why the engine no longer runs
        self.last_id = -1  # the highest request id submitted so far
        self.step_watchers: list[Callable[[StepTiming], None]] = []
        self._busy_since: float | None = None  # since when the engine has had work without reporting
        self._on_updates = on_updates
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._open: dict[int, EngineRequest] = {}
        self._grammars: dict[int, GrammarHandle] = {}  # those of open requests
        self._delivering = threading.RLock()  # so that no update follows a request's last
        self._deadlines = Deadlines(self._open, self._time_out)
        self._is_inherited = False
        self._inspections: deque[Future[Snapshot]] = deque()
        self._processors = Processors(batched)
        self._started: Future[EngineInfo] = Future()
        caller = Caller(self._receive, self._processors.call_processors)
        take_followers(options)
        try:
            self._host: ProcessHost | ThreadHost = (
                ProcessHost(self.folder, options, caller)
                if own_process
                else ThreadHost(self.folder, options, self.tokenizer, caller)
            )
        except (OSError, RuntimeError) as error:  # as at a limit on open files, processes or threads
            raise EngineError(f"the engine cannot start: {error}") from error
        _clients.add(self)
        try:
            if self.tokenizer and (warning := self.tokenizer.chat_template.find_warning()):  # while the engine starts
                logger.warning("%s", warning)
            while not wait([self._started], progress.REPORT_SECONDS).done:
                progress.announce(f"{self._name}: {self._stage}, after {time.monotonic() - began:.0f} s")
            self.info = self._started.result()
            readers = ReaderCache(self.info, options, self.folder, texts.base)
            grammars = GrammarCache(self._host.grammars)
            if own_process and self.tokenizer:
                grammars.warm_up(self.info.vocab_size)
            checkpoint = None if options.load_format == "dummy" else self.folder
            self.adapters = AdapterStore(self.info, checkpoint, texts, options.max_cpu_loras, self._host.send, hub)
            for name, path in (options.lora_modules or {}).items():
                self.adapters.register(f"lora_modules[{name!r}]", checks.text("lora_modules", name), path)
            self.inputs = InputProcessor(self.info, readers, self.adapters, grammars, can_batch=batched is not None)
            if options.override_generation_config:
                _check_defaults(readers.base.params, self.inputs.default_params(None, {}))
        except BaseException as error:
            self._host.close()
            if isinstance(error, RequestError):
                raise OptionError(str(error)) from None
            raise
        self.capacity = self.info.limits.max_num_seqs + options.max_queued_requests
        progress.announce(_describe(model, self.info, time.monotonic() - began))

    def prepare_all(self, requests: Sequence[Request]) -> list[Prepared]:
        """The requests count as one tenant for fair scheduling. A `LoRA` that several of them carry is packed once."""
        self.check_process()
        loras: dict[int, Adapter] = {}
        ids = [next(self._ids) for _ in requests]
        prepared: list[Prepared] = []
        try:
            for id, request in zip(ids, requests, strict=True):
                prepared.append(self.accept(request, self.inputs.make(id, self._seeded(request), loras, ids[0])))
        except RequestError as error:
            error.position = len(prepared)
            raise
        return prepared

    def check(self, request: Request) -> Prepared:
        """Checks and tokenizes a request, and starts to compile its grammar. `accept` must follow."""
        self.check_process()
        prepared = self.inputs.make(id := next(self._ids), self._seeded(request), {}, id)
        if prepared.grammar and not prepared.grammar.compiled.done():
            with self._lock:  # a hung engine would never get this request, so ask it for a report
                self._busy_since = self._busy_since or time.monotonic()
                self._host.send(Wake())
        return prepared

    def accept(self, request: Request, prepared: Prepared) -> Prepared:
        """Waits for the grammar. A request whose timeout comes first is accepted, and ends as soon as it is queued."""
        if prepared.grammar:
            prepared.grammar.wait(prepared.engine_request.deadline)
        if prepared.adapter and isinstance(request.lora, LoRA):  # a refused request leaves its task id as it was
            self.adapters.keep_task(prepared.adapter)
        return prepared

    def submit(self, prepared: Sequence[Prepared]) -> None:
        """Queues all of these, to be scheduled together, or none of them."""
        refs = [each.adapter for each in prepared if each.adapter]
        self.adapters.hold(refs)
        with self._lock:
            if self.failure or len(self._open) + len(prepared) > self.capacity:
                for ref in refs:
                    self.adapters.release(ref.key)
                if self.failure:
                    raise EngineError(self.failure)
                raise QueueFullError(f"the queue is full: {len(self._open)} requests are open (max_queued_requests)")
            for request, _, _, processors, grammar in prepared:
                self._open[request.id] = request
                self.last_id = max(self.last_id, request.id)
                if request.deadline is not None:
                    self._deadlines.add(request.deadline, request.id)
                if grammar:
                    self._grammars[request.id] = grammar
                if processors:
                    self._processors.chains[request.id] = processors
            self._busy_since = self._busy_since or time.monotonic()
            self._host.send(Submit([each.engine_request for each in prepared]))

    def cancel(self, request_id: int) -> None:
        if not self._is_inherited:
            self.send_if_open(Cancel(request_id))

    def send_if_open(self, command: Cancel | Pause | Resume | SetPriority | SetDraft) -> None:
        self.check_process()
        if command.id in self._open:
            self._host.send(command)

    def set_draft(self, request_id: int, tokens: Any, logits: Any) -> None:
        self.send_if_open(SetDraft(request_id, self.inputs.later_draft(self._open.get(request_id), tokens, logits)))

    def inspect(self, request_id: int) -> Snapshot:
        """Waits for the step in progress."""
        self.check_process()
        with self._lock:
            if self.failure or request_id not in self._open:
                return Snapshot(phase="finished")
            self._inspections.append(answer := Future[Snapshot]())
            self._host.send(Inspect(request_id))
        return answer.result()

    @property
    def silent_seconds(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def check_process(self) -> None:
        """Raises in a forked child, which has none of the engine's threads and may inherit locks that are held."""
        if self._is_inherited:
            raise EngineError(_FORKED)

    def disown(self) -> None:
        self._is_inherited, self.failure = True, _FORKED
        self._host.disown()

    def close(self) -> None:
        if not self._is_inherited:
            self._host.close()

    def _seeded(self, request: Request) -> Request:
        """The request may be malformed, which is for `InputProcessor` to say."""
        is_sound = isinstance(request, Request) and isinstance(request.params, SamplingParams)
        if self._seeds is None or not is_sound or has_seed(request.params):
            return request
        return dataclasses.replace(
            request, params=dataclasses.replace(request.params, seed=self._seeds.getrandbits(64))
        )

    def _check_vocabulary(self, draft_model: Path) -> None:
        if (ours := self.tokenizer) and (theirs := Tokenizer.load(draft_model)):
            # Fine-tuning renames special tokens, and a draft model that knows them by other names still guesses well.
            special = ours.special_ids | theirs.special_ids
            for id in range(0, 2**18, 97):
                if id not in special and ours.token_bytes(id) != theirs.token_bytes(id):
                    raise OptionError(f"draft_model has another vocabulary than the model: they differ at the id {id}")

    def _receive(self, event: Event) -> None:
        match event:
            case Report(updates, stats, snapshots, steps, busy):
                self.stats = stats
                with self._lock:  # an idle engine counts every request it has, so any others have not reached it yet
                    held = stats.waiting + stats.running + sum(update.finished for update in updates)
                    unseen = not busy and len(self._open) > held
                    self._busy_since = time.monotonic() if busy or unseen else None
                for step in steps:
                    self._deadlines.observe_step(step.seconds)
                for step, watcher in itertools.product(steps, self.step_watchers):
                    try:
                        watcher(step)
                    except Exception:  # it must not end the thread that every request depends on
                        logger.exception("A step watcher failed")
                self._deliver(updates)
                for snapshot in snapshots:
                    self._inspections.popleft().set_result(snapshot)
            case Starting(stage):
                self._stage = stage
                logger.info("%s: %s", self._name, stage)
            case Started(info):
                self.stats = Stats(total_pages=info.limits.num_pages)
                self._started.set_result(info)
            case Stopped(reason, error_type) if not self._started.done():
                self._started.set_exception(getattr(errors, error_type)(reason))
            case Stopped(reason):
                with self._lock:
                    self.failure = reason
                    abandoned = list(self._open.values())
                self._deadlines.clear()
                self._deliver([_final_update(request, RequestFailure("engine", reason)) for request in abandoned])
                while self._inspections:
                    self._inspections.popleft().set_result(Snapshot(phase="finished"))

    def _time_out(self, request_id: int) -> None:
        with self._delivering:  # otherwise the engine's update could arrive first and report "cancelled"
            if engine_request := self._open.get(request_id):
                self.cancel(request_id)
                self._deliver([_final_update(engine_request, None)])

    def _deliver(self, updates: list[Update]) -> None:
        if not updates:
            return
        with self._delivering:
            with self._lock:
                updates = [update for update in updates if update.id in self._open]
                for update in updates:
                    if update.finished:
                        self._processors.chains.pop(update.id, None)
                        self._grammars.pop(update.id, None)
                        if adapter := self._open.pop(update.id).adapter:
                            self.adapters.release(adapter)
            self._on_updates(updates)


def find_files(model: ModelName, options: EngineOptions) -> tuple[Path, EngineOptions]:
    """As `resolve`, after the checks that can spare a download."""
    if options.chat_template is not None:
        read_given_template(options.chat_template)
    read_overrides(options.override_generation_config or {})
    return resolve(model, options, functools.partial(check_fit, options))


def _check_defaults(reader: ParamsReader, params: SamplingParams) -> None:
    """A default that is out of range would otherwise fail every request, as if by its own fault."""
    try:
        reader.sampling(params, reader.stops(params), beam_width=1, edited=False, masked=False)
        for name, least in ("max_tokens", 1), ("thinking_token_budget", -1):
            if (value := getattr(params, name)) is not None:
                checks.integer(name, value, least)
    except RequestError as error:
        raise OptionError(f"override_generation_config: {error}") from None


def _disown_engines() -> None:
    for client in _clients:
        client.disown()


os.register_at_fork(after_in_child=_disown_engines)


def _final_update(engine_request: EngineRequest, error: RequestFailure | None) -> Update:
    """The last update of a request that a dead or hung engine cannot end: an error, or else a timeout."""
    metrics = RequestMetrics(engine_request.arrival_time, finished_time=time.monotonic())
    return Update(id=engine_request.id, parts=[], metrics=metrics, finished=True, error=error)


def _describe(model: ModelName, info: EngineInfo, seconds: float) -> str:
    limits = info.limits
    return (
        f"Loaded {os.fspath(model)} ({info.weights_dtype}) on {info.hardware} in {seconds:.1f} s. "
        f"{limits.cache_tokens:,} tokens fit in the KV cache ({info.cache_dtype}), "
        f"up to {limits.max_model_len:,} for one request.{_describe_fallback(info.model.fallback)}"
    )


def _describe_fallback(fallback: FallbackInfo | None) -> str:
    if fallback is None:
        return ""
    left = f"; {sum(ops.values())} ops of each step run in PyTorch" if (ops := fallback.torch_ops) else ""
    return f" It runs through {fallback.code}{left}."

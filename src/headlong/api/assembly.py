"""Builds an engine from its parts and runs it, in the calling thread or process."""

import contextlib
import functools
import json
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import msgspec

from headlong.api.disk_cache import ModelFiles, open_disk_cache
from headlong.api.outputs import make_text_stream
from headlong.api.watermark import add_watermark
from headlong.engine.cache.disk import DiskPool
from headlong.engine.cache.manager import KVCacheManager
from headlong.engine.loop import Engine, Services
from headlong.engine.queues import RequestQueues
from headlong.engine.scheduler import Scheduler
from headlong.engine.stop_checker import Grammar, StopMatcher
from headlong.engine.thinking import ThoughtWatcher
from headlong.engine.token_budget import Chunking, EqualProgress, WholePrompts
from headlong.inputs.text.definitions import Definition
from headlong.inputs.text.grammar import GrammarCompiler
from headlong.inputs.text.grammar_state import GrammarState
from headlong.inputs.text.thoughts import ThoughtTracker
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.speculation.drafter import Drafter
from headlong.speculation.governor import Governor
from headlong.speculation.learned import LearnedDrafter
from headlong.speculation.lookahead import LookaheadDrafter
from headlong.speculation.model import ModelDrafter
from headlong.speculation.planner import DraftPlanner
from headlong.speculation.suffix import SuffixDrafter
from headlong.threads import ElasticPool
from headlong.types.adapters import Adapter
from headlong.types.errors import EngineError, HeadlongError
from headlong.types.messages import (
    Command,
    CompileGrammar,
    Edits,
    EngineInfo,
    EngineRequest,
    Event,
    ProcessorCall,
    Shutdown,
    Started,
    Starting,
    Stopped,
)
from headlong.types.options import EngineOptions
from headlong.types.steps import PlainRunner, StepRunner
from headlong.workers.launch import launch
from headlong.workers.processes import has_working_directory

logger = logging.getLogger(__name__)

_VOCABULARIES = 16  # how many tokenizers stay prepared for stop strings and grammars


@dataclass(frozen=True)
class Caller:
    """The callbacks through which the engine reaches its client."""

    emit: Callable[[Event], None]
    call_processors: Callable[[list[ProcessorCall]], list[Future[Edits]]]


class EngineServices:
    """Stop strings, thoughts, grammars and logits processors. Without a tokenizer, only the last can be submitted."""

    def __init__(self, tokenizer: Tokenizer | None, caller: Caller) -> None:
        self.caller = caller
        self.adapters: dict[bytes, Adapter] = {}  # the engine's, by key. Some have a tokenizer of their own
        self._tokenizer = tokenizer
        self._own_tokenizer = functools.lru_cache(_VOCABULARIES)(Tokenizer.deserialize)
        self._compilers = functools.lru_cache(_VOCABULARIES)(GrammarCompiler)
        self._preparing = threading.Lock()  # or each thread that compiles would prepare a new vocabulary for itself
        self._grammars: dict[str, GrammarState] = {}
        self._watermarks = ElasticPool("watermarks", 2)

    def stop_matcher(self, request: EngineRequest) -> StopMatcher:
        return make_text_stream(self._tokenizer_for(request.adapter), request)

    def thought_watcher(self, request: EngineRequest) -> ThoughtWatcher:
        assert request.thought_limit is not None
        return ThoughtTracker(self._tokenizer_for(request.adapter), request.thought_limit.thought)

    def compile_grammar(self, command: CompileGrammar) -> None:
        with self._preparing:
            compiler = self._compilers(self._tokenizer_for(command.adapter, command.tokenizer), command.vocab_size)
        self._grammars[command.key] = compiler.compile(msgspec.convert(json.loads(command.definition), Definition))

    def drop_grammar(self, key: str) -> None:
        self._grammars.pop(key, None)

    def grammar(self, request: EngineRequest) -> Grammar | None:
        compiled = self._grammars.get(request.grammar or "")
        return compiled and compiled.start(request.stops.eos_ids | request.stops.token_ids)

    def call_processors(self, calls: list[tuple[EngineRequest, ProcessorCall]]) -> list[Future[Edits]]:
        remote = [call for request, call in calls if request.has_processors]
        answers = iter(self.caller.call_processors(remote) if remote else ())
        tasks = []
        for request, call in calls:
            task = next(answers) if request.has_processors else None
            if request.watermark:
                task = self._watermarks.submit(functools.partial(_apply_watermark, call, task, *request.watermark))
            assert task is not None
            tasks.append(task)
        return tasks

    def _tokenizer_for(self, adapter: bytes | None, serialized: bytes | None = None) -> Tokenizer:
        if serialized := self.adapters[adapter].tokenizer if adapter else serialized:
            return self._own_tokenizer(serialized)
        assert self._tokenizer is not None
        return self._tokenizer


def _apply_watermark(call: ProcessorCall, processed: Future[Edits] | None, gamma: float, delta: float) -> Edits:
    rows = zip(processed.result() if processed else call.logits, call.tokens, strict=True)
    return [add_watermark(row, tokens[-1], gamma, delta) if isinstance(row, bytes) else row for row, tokens in rows]


def build_engine(
    runner: StepRunner,
    options: EngineOptions,
    services: Services,
    draft_model: Drafter | None = None,
    adapters: dict[bytes, Adapter] | None = None,
    disk: DiskPool | None = None,
) -> Engine:
    limits = runner.limits
    drafters = {
        "suffix": SuffixDrafter(across_requests=options.suffix_across_requests),
        "lookahead": LookaheadDrafter(),
    }
    if limits.expansion_depth:
        draft_model = LearnedDrafter(runner.expand_drafts, limits)
    governor = Governor(
        drafters | ({"draft": draft_model} if draft_model else {}), limits, options.num_speculative_tokens
    )
    cache = KVCacheManager(limits, reuse_prefixes=options.enable_prefix_caching, disk=disk)
    chunking = EqualProgress(limits.page_size) if options.chunking_policy == "equal_progress" else Chunking()
    if limits.max_packed_tokens:
        chunking = WholePrompts(limits.max_packed_tokens)
    planner = DraftPlanner(governor, cache)
    queues = RequestQueues(cache, options.scheduler_policy, planner.release, adapters)
    return Engine(Scheduler(queues, chunking, planner), runner, services)


def run_engine(folder: Path, options: EngineOptions, commands: SimpleQueue[Command], services: EngineServices) -> None:
    """Emits `Started`, reports until shut down, and ends with `Stopped` whatever happens."""
    caller, stopped = services.caller, Stopped("the engine was closed")
    try:
        files = ModelFiles(folder, options) if options.kv_cache_dir else None
        with _start(folder, options, commands, lambda stage: caller.emit(Starting(stage))) as (runner, info, draft):
            reuses = options.enable_prefix_caching
            drafter = ModelDrafter(draft, draft.limits.vocab_size, reuse_prefixes=reuses) if draft else None
            if files:
                caller.emit(Starting("Hashing the weights, and opening kv_cache_dir"))
            disk = open_disk_cache(runner, files, options) if files else None
            caller.emit(Started(info))
            build_engine(runner, options, services, drafter, services.adapters, disk).run(commands, caller.emit)
            del runner, draft, drafter, disk
    except HeadlongError as error:
        stopped = Stopped(str(error), type(error).__name__)
    except Exception as error:
        logger.exception("The engine failed")
        stopped = Stopped(f"the engine failed: {type(error).__name__}: {error}")
    finally:
        services.adapters.clear()  # the services outlive the engine
        caller.emit(stopped)


@contextlib.contextmanager
def _start(
    folder: Path, options: EngineOptions, commands: SimpleQueue[Command], report: Callable[[str], None]
) -> Iterator[tuple[StepRunner, EngineInfo, PlainRunner | None]]:
    def wake() -> None:
        commands.put(Shutdown())

    def still_wanted() -> None:
        if not commands.empty():  # only a shutdown can come before the start
            raise EngineError("the engine was closed")

    if options.num_ranks > 1:
        report(f"Loading and warming up {options.num_ranks} ranks")
        with launch(folder, options, wake, still_wanted) as executor:
            yield executor, executor.info, executor.draft
            executor.check()
    else:
        if "torch" not in sys.modules and not has_working_directory():
            raise EngineError("the working directory has been deleted, and PyTorch cannot be imported without one")
        from headlong.runner import startup  # imports torch, which a server's own process never needs

        yield startup.start_runner(folder, options, report=report)
        startup.release_memory()

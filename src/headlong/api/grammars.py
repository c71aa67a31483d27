"""Structured output: a grammar is lowered once in the caller's process, and compiled once in the engine's.

A request waits for the compilation, so a bad grammar is refused at submit. It then names the result by a key.
"""

import asyncio
import contextlib
import copy
import functools
import itertools
import json
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from headlong.api import checks
from headlong.api.text_configs import TextConfig
from headlong.inputs.text.constraints import Constraint
from headlong.inputs.text.definitions import Definition, read_source
from headlong.inputs.text.grammar import compile_grammar, refusing
from headlong.inputs.text.structural_tags import lower_structural_tag
from headlong.threads import ElasticPool
from headlong.types.errors import RequestError
from headlong.types.messages import CompileGrammar, EngineRequest
from headlong.types.requests import Request

_RECENT = 16  # grammars that stay compiled for a call's other prompts, and for its sender's next request
_AT_ONCE = 8  # compilations. They have threads of their own, so only other new grammars can wait behind them


class GrammarStore(Protocol):
    """Keeps compiled grammars for an engine. Neither method waits for a step."""

    def compile_grammar(self, command: CompileGrammar) -> None:
        """Raises as `GrammarCompiler.compile` does, or KeyError if the engine lacks the command's adapter."""

    def drop_grammar(self, key: str) -> None: ...


class GrammarHandle:
    """The engine keeps a compiled grammar for as long as this lives."""

    def __init__(self, store: GrammarStore, key: str, compiled: Future[None]) -> None:
        self._store = store
        self.key = key
        self.compiled = compiled

    def wait(self, deadline: float | None) -> None:
        """Returns once the grammar is compiled, or at the deadline. Raises if it does not compile."""
        with contextlib.suppress(TimeoutError):
            if error := self.compiled.exception(_seconds_until(deadline)):
                # A copy, or the cache would keep the caller's frames alive through the traceback.
                raise copy.copy(error).with_traceback(error.__traceback__)

    async def ready(self, deadline: float | None) -> None:
        """Returns when `wait` would not block. Cancelling this leaves the compilation to its other requests."""
        done, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake(_: Future[None]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        self.compiled.add_done_callback(wake)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_seconds_until(deadline)):
                await done.wait()

    def __del__(self) -> None:
        store, key = self._store, self.key
        self.compiled.cancel()  # if it has not begun
        self.compiled.add_done_callback(lambda _: store.drop_grammar(key))


class _GrammarSpec(NamedTuple):
    """All that a compiled grammar depends on."""

    field: str
    source: str
    vocab_size: int
    tokenizer: bytes | None = None
    prefix: str = ""
    keeps_stop: bool = False
    after_space: bool = False
    salts: frozenset[bytes] = frozenset()  # or the time that a request takes would tell of other senders' grammars


class GrammarCache:
    def __init__(self, store: GrammarStore) -> None:
        self._store = store
        self._keys = map(str, itertools.count())
        self._threads = ElasticPool("grammars", 2, limit=_AT_ONCE)
        self._lock = threading.Lock()
        self._recent: dict[_GrammarSpec, GrammarHandle] = {}  # least recently used first

    def get(
        self, constraint: Constraint, request: Request, made: EngineRequest, text: TextConfig, vocab_size: int
    ) -> GrammarHandle:
        """Starts to compile a request's grammar, unless it is cached. `made` is the request, otherwise checked."""
        assert text.tokenizer is not None
        field, value = constraint
        prefix = checks.text("answer_prefix", request.answer_prefix) if request.answer_prefix else ""
        with refusing(field):
            is_tag = field == "structural_tag"
            source = lower_structural_tag(value, text.tokenizer) if is_tag else read_source(field, value)
        keeps_stop, salts = bool(request.params.include_stop_str_in_output), frozenset(made.salts.values())
        after_space = text.tokenizer.opens_with_space(made.prompt)
        spec = _GrammarSpec(field, source, vocab_size, text.serialized, prefix, keeps_stop, after_space, salts)
        with self._lock:
            handle = self._recent.pop(spec, None)
            if handle is None or (handle.compiled.done() and handle.compiled.exception()):
                handle = self._start(spec, made.adapter if text.serialized else None)
            self._recent[spec] = handle
            if len(self._recent) > _RECENT:
                del self._recent[next(iter(self._recent))]
        return handle

    def warm_up(self, vocab_size: int) -> None:
        """The first grammar prepares the vocabulary, which holds the GIL for up to a second, and so stops all steps."""
        with contextlib.suppress(RequestError):  # a request that uses a grammar gets the error later
            self._start(_GrammarSpec("regex", read_source("regex", ".*"), vocab_size), None).wait(None)

    def _start(self, spec: _GrammarSpec, adapter: bytes | None) -> GrammarHandle:
        key = next(self._keys)

        def compile(definition: Definition) -> None:
            definition = replace(definition, keeps_stop=spec.keeps_stop, after_space=spec.after_space)
            text = json.dumps(msgspec.to_builtins(definition))  # a schema's integers may be too large for MessagePack
            if adapter:  # its tokenizer takes megabytes, and the engine has it once a request has used the adapter
                with contextlib.suppress(KeyError):
                    return self._store.compile_grammar(CompileGrammar(key, text, spec.vocab_size, adapter=adapter))
            return self._store.compile_grammar(CompileGrammar(key, text, spec.vocab_size, spec.tokenizer))

        task = functools.partial(compile_grammar, compile, spec.field, spec.source, spec.prefix)
        return GrammarHandle(self._store, key, self._threads.submit(task))


def _seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else min(deadline - time.monotonic(), threading.TIMEOUT_MAX)

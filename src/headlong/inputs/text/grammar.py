"""Structured output (guided decoding), through llguidance."""

import functools
import json
import re
import threading
from collections.abc import Callable, Sequence, Set
from typing import Any, TypeVar

import llguidance
import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from headlong.inputs.text.definitions import Definition, between, translate
from headlong.inputs.text.grammar_state import GrammarRules, GrammarState, brief
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.runner.threads import run_in_thread
from headlong.types.errors import RequestError

_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=8192)
_NO_START = "the grammar does not compile: "
# llguidance wants one EOS, but each request has its own, or none. It gets one that no model has.
_PHANTOM_EOS = "<|end of grammar|>"
_QUOTED_CHARACTERS = 40
_FIRST_WORD = re.compile(r"\s*+(?:\w+|\S)")
_BEGUN_JSON = re.compile(r"[{\[].*", re.DOTALL)

_STACK_PER_CHARACTER = 4096  # bytes, of which only those in use take memory
_LARGEST_STACK = 2**31
_T = TypeVar("_T")


class _MisfitError(ValueError):
    """A prefix is not the start of any text that its grammar allows."""


class _LeadInError(_MisfitError):
    """Not even the prefix's first word fits the grammar."""


class Grammars:
    """Compiles grammars for one vocabulary. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._prepared: llguidance.LLTokenizer | None = None
        self._preparing = threading.Lock()  # which cached_property lacks from Python 3.12 on

    def define(self, field: str, value: Any, prefix: str = "", *, keeps_stop: bool = False) -> str:
        """Turns the value of `json_schema`, `regex`, `grammar` or `choices` into a definition that compiles.

        The output goes on from `prefix`. If not even its first word fits, it only leads up to the structure, which
        starts after it or with the JSON that it opens. `keeps_stop` says that a stop string stays in the text.
        """
        try:
            try:
                definition = self._compile(field, value, prefix)
            except _LeadInError:
                begun = _BEGUN_JSON.search(prefix) if _has_json(field, value) else None
                definition = self._compile(field, value, begun[0] if begun else "")
        except _MisfitError as error:
            raise RequestError("answer_prefix", f"cannot begin the structured output: {error}") from None
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            problem = str(error).removeprefix(_NO_START)
            raise RequestError(field, f"does not compile: {brief(problem)}") from None
        return json.dumps(msgspec.to_builtins(replace(definition, keeps_stop=keeps_stop)))

    def start(self, defined: str, stop_tokens: Set[int], prompt: Sequence[int] = ()) -> GrammarState:
        """`prompt` is what the output follows."""
        definition = msgspec.convert(json.loads(defined), Definition)
        after_space = not definition.prefix and self._tokenizer.opens_with_space(prompt)
        return self._start(
            replace(definition, grammar=between(" ", definition.grammar)) if after_space else definition, stop_tokens
        )

    def _compile(self, field: str, value: Any, prefix: str) -> Definition:
        try:
            return self._try(translate(field, value, prefix, thorough=True))
        except ValueError:  # llguidance has limits that show only when it compiles
            if not _has_json(field, value):
                raise
            return self._try(translate(field, value, prefix, thorough=False))

    def _try(self, definition: Definition) -> Definition:
        state = self._start(definition, frozenset())
        state.masks(None)  # some faults show only in the first mask
        if definition.prefix and state.problem:
            raise _MisfitError(state.problem)
        return definition

    def _start(self, definition: Definition, stop_tokens: Set[int]) -> GrammarState:
        grammar = definition.grammar
        matcher = _with_stack_for(grammar, lambda: LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS))
        if matcher.is_error():
            raise ValueError(_NO_START + brief(matcher.get_error()))
        self._consume(matcher, definition.prefix)
        return GrammarState(
            matcher, GrammarRules(definition, self._vocabulary, self._tokenizer.unknown_id, stop_tokens)
        )

    def _consume(self, matcher: LLMatcher, prefix: str) -> None:
        """The grammar follows bytes, so any tokens that spell the prefix will do, whichever the prompt has.

        The longest are taken, since encoding would add a leading space or normalize the text.
        """
        vocabulary, done = self._vocabulary, 0
        for piece in filter(None, self._added_tokens.split(prefix) if prefix else ()):
            token = self._tokenizer.added_ids.get(piece)
            if token is None or not matcher.try_consume_tokens([token]):  # a marker may be wanted as its token
                tokens = vocabulary.greedy_tokenize(piece)
                if vocabulary.decode_bytes(tokens) != piece.encode():
                    raise _MisfitError("it has a character that the model's vocabulary lacks")
                if (count := matcher.try_consume_tokens(tokens)) < len(tokens):
                    done += len(vocabulary.decode_bytes(tokens[:count]).decode(errors="ignore"))
                    fits, rest = prefix[:done][-_QUOTED_CHARACTERS:], prefix[done:][:_QUOTED_CHARACTERS]
                    first_word = _FIRST_WORD.match(prefix)
                    error = _MisfitError if first_word and done >= first_word.end() else _LeadInError
                    raise error(f"{rest!r} cannot follow {fits!r}" if fits else f"none starts with {rest!r}")
            done += len(piece)

    @functools.cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokenizer.added_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        with self._preparing:
            if self._prepared is None:
                spelling, eos = self._tokenizer.describe_with(_PHANTOM_EOS)
                self._prepared = llguidance.LLTokenizer(spelling, n_vocab=max(self._vocab_size, eos + 1), eos_token=eos)
            return self._prepared


def _has_json(field: str, value: Any) -> bool:
    return field == "json_schema" or (field == "grammar" and "%json" in str(value))


def _with_stack_for(grammar: str, compile: Callable[[], _T]) -> _T:
    """llguidance follows references by recursion, and a stack that overflows there ends the process."""
    return run_in_thread("grammar", compile, min(2**24 + _STACK_PER_CHARACTER * len(grammar), _LARGEST_STACK))

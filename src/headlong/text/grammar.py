"""Structured output, through llguidance."""

import functools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.steps import Draft

# Unbounded white space lets a model that has lost its way fill all of `max_tokens` with it.
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=8192)
_MAX_PROPERTIES = 1000  # of one object; compiling takes time quadratic in them
_NO_START = "the grammar does not compile: "
# llguidance wants one EOS, but each request has its own, or none. It gets one that no model has.
_PHANTOM_EOS = "<|end of grammar|>"
# llguidance's own test for this takes quadratic time on blank lines, and holds the GIL throughout.
_LARK = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)

_SHORT_DEFINITION = 1024  # characters; any thread's stack will do for these
_STACK_PER_CHARACTER = 4096  # bytes, of which only those in use take memory
_LARGEST_STACK = 2**31
_stack_size_lock = threading.Lock()
_T = TypeVar("_T")


class Grammars:
    """Compiles grammars for one vocabulary. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def define(self, field: str, value: Any) -> str:
        """Turns the value of `json_schema`, `regex`, `grammar` or `choices` into a definition that compiles."""
        try:
            definition = _translate(field, value)
            self._start(definition, frozenset()).masks(None)  # some faults show only in the first mask
        except (TypeError, ValueError, RecursionError) as error:
            problem = str(error).removeprefix(_NO_START)
            raise RequestError(field, f"does not compile: {_brief(problem)}") from None
        return definition

    def start(self, definition: str, enders: Set[int], prompt: Sequence[int] = ()) -> "GrammarState":
        """`prompt` is what the output follows."""
        return self._start(_after_space(definition) if self._tokenizer.opens_with_space(prompt) else definition, enders)

    def _start(self, definition: str, enders: Set[int]) -> "GrammarState":
        matcher = _with_stack_for(
            definition, lambda: LLMatcher(self._vocabulary, definition, log_level=0, limits=_LIMITS)
        )
        if matcher.is_error():
            raise ValueError(_NO_START + _brief(matcher.get_error()))
        return GrammarState(matcher, self._vocabulary.eos_token, self._tokenizer.unknown_id, enders)

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        description, eos = self._tokenizer.describe_with(_PHANTOM_EOS)
        return llguidance.LLTokenizer(description, n_vocab=max(self._vocab_size, eos + 1), eos_token=eos)


class GrammarState:
    """One output's place in its grammar. The `enders` are also allowed wherever the grammar is satisfied."""

    def __init__(self, matcher: LLMatcher, phantom: int, unknown: int | None, enders: Set[int]) -> None:
        self._matcher = matcher
        self._phantom = phantom
        self._unknown = unknown
        self._enders = enders

    @property
    def satisfied(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def exhausted(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def push(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)  # a failure shows in the next mask

    def masks(self, draft: Draft | None) -> dict[int, bytes]:
        masks = {-1: self._mask()}
        if draft is None:
            return masks
        children = defaultdict(list)
        for node, parent in enumerate(draft.parents):
            children[parent].append(node)
        spare, path = None, [-1]  # depth first; the matcher has consumed the path's tokens
        while path:
            if not children[path[-1]]:
                if path.pop() >= 0 and not self._matcher.rollback(1):  # some grammars cannot
                    self._restart(spare, [draft.tokens[step] for step in path[1:]])
                continue
            node = children[path[-1]].pop()
            token = draft.tokens[node]
            if token in self._enders or not masks[path[-1]][token // 8] >> token % 8 & 1:
                continue
            spare = spare or self._matcher.deep_copy()
            self._matcher.consume_token(token)
            path.append(node)
            try:
                masks[node] = self._mask()
            except ValueError:  # which is final for a matcher, but must matter only if this node is accepted
                masks[path.pop()] = bytes(len(masks[-1]))
                self._restart(spare, [draft.tokens[step] for step in path[1:]])
        return masks

    def _restart(self, root: LLMatcher | None, tokens: list[int]) -> None:
        assert root is not None
        self._matcher = root.deep_copy()
        for token in tokens:
            self._matcher.consume_token(token)

    def _mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise ValueError(f"the grammar cannot go on: {_brief(self._matcher.get_error())}")
        if self._unknown is not None and self._allows_only(mask, self._unknown):
            raise ValueError("the grammar needs a character that the model's vocabulary lacks")
        may_end = mask[self._phantom // 8] >> self._phantom % 8 & 1
        mask[self._phantom // 8] &= ~(1 << self._phantom % 8)
        for ender in self._enders:
            mask[ender // 8] |= may_end << ender % 8
        return bytes(mask)

    @staticmethod
    def _allows_only(mask: bytearray, token: int) -> bool:
        return mask[token // 8] == 1 << token % 8 and mask.count(0) == len(mask) - 1

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._phantom, self._unknown, self._enders)


def to_lark(grammar: str) -> str:
    """From Lark's syntax or GBNF."""
    try:
        return grammar if _LARK.search(grammar) else gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises nothing more specific.
        raise ValueError(f"it has no start rule, and is not valid GBNF: {error}") from None


def regex_to_lark(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it without a word
        raise ValueError("it ends in a lone backslash")
    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def _after_space(definition: str) -> str:
    """A definition is Lark's text, or llguidance's JSON around one grammar."""
    is_list = definition.lstrip().startswith("{")
    [inner] = json.loads(definition)["grammars"] if is_list else [{"lark_grammar": definition}]
    return json.dumps({"grammars": [{"lark_grammar": 'start: " " @text'}, inner | {"name": "text"}]})


def _with_stack_for(definition: str, compile: Callable[[], _T]) -> _T:
    """llguidance follows references by recursion, and a stack that overflows there ends the process."""
    if len(definition) <= _SHORT_DEFINITION:
        return compile()
    with ThreadPoolExecutor(1, "headlong-grammar") as pool:
        with _stack_size_lock:  # the size is a setting of the whole process
            usual = threading.stack_size(min(2**24 + _STACK_PER_CHARACTER * len(definition), _LARGEST_STACK))
            try:
                compiling = pool.submit(compile)
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _translate(field: str, value: Any) -> str:
    if field == "json_schema":
        if hasattr(value, "model_json_schema"):  # a Pydantic model
            value = value.model_json_schema()
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        json.loads(text, object_hook=_check_size)
        return LLMatcher.grammar_from_json_schema(text, defaults=_JSON_OPTIONS)
    if field == "choices":
        if not isinstance(value, list | tuple) or not value or not all(isinstance(choice, str) for choice in value):
            raise TypeError("it must be a list of one or more strings")
        return LLMatcher.grammar_from_lark("start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in value))
    if not isinstance(value, str):
        raise TypeError(f"it must be a string, not {type(value).__name__}")
    return LLMatcher.grammar_from_lark(f"start: {regex_to_lark(value)}" if field == "regex" else to_lark(value))


def _check_size(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(properties := schema.get("properties"), dict) and len(properties) > _MAX_PROPERTIES:
        raise ValueError(f"an object has {len(properties)} properties, and the limit is {_MAX_PROPERTIES}")
    return schema


def _brief(message: str) -> str:
    text = " ".join(message.replace("<non-verbose/>", "").replace("NoExtensionBias", "no text fits it").split())
    return text if len(text) <= 300 else text[:297] + "..."

"""Structured output, through llguidance."""

import functools
import json
from collections import defaultdict
from collections.abc import Set
from typing import Any, Self

import llguidance
from llguidance import LLMatcher

from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.steps import Draft

# Unbounded white space lets a model that has lost its way fill all of `max_tokens` with it.
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# llguidance wants one EOS, but each request has its own, or none. It gets one that no model has.
_PHANTOM_EOS = "<|end of grammar|>"


class Grammars:
    """Compiles grammars for one vocabulary. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def define(self, field: str, value: Any) -> str:
        """Turns the value of `json_schema`, `regex`, `grammar` or `choices` into a definition that compiles."""
        try:
            definition = _translate(field, value)
            # Only a grammar can name tokens, and indexing the vocabulary takes a moment.
            failed, notes = LLMatcher.validate_grammar_with_warnings(
                definition, self._vocabulary if field == "grammar" else None, limits=_LIMITS
            )
        except (TypeError, ValueError, RecursionError) as error:
            failed, notes = True, [str(error)]
        if failed:
            raise RequestError(field, f"does not compile: {_brief(notes[0])}")
        return definition

    def start(self, definition: str, enders: Set[int]) -> "GrammarState":
        matcher = LLMatcher(self._vocabulary, definition, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise ValueError(f"the grammar does not compile: {_brief(matcher.get_error())}")
        return GrammarState(matcher, self._vocabulary.eos_token, enders)

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        description, eos = self._tokenizer.describe_with(_PHANTOM_EOS)
        return llguidance.LLTokenizer(description, n_vocab=max(self._vocab_size, eos + 1), eos_token=eos)


class GrammarState:
    """One output's place in its grammar. The `enders` are also allowed wherever the grammar is satisfied."""

    def __init__(self, matcher: LLMatcher, phantom: int, enders: Set[int]) -> None:
        self._matcher = matcher
        self._phantom = phantom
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
                if path.pop() >= 0:
                    self._matcher.rollback(1)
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
                masks[node], self._matcher = bytes(len(masks[-1])), spare.deep_copy()
                self._matcher.consume_tokens([draft.tokens[step] for step in path[1:-1]])
                path.pop()
        if spare and self._matcher.is_error():
            self._matcher = spare
        return masks

    def _mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise ValueError(f"the grammar cannot go on: {_brief(self._matcher.get_error())}")
        may_end = mask[self._phantom // 8] >> self._phantom % 8 & 1
        mask[self._phantom // 8] &= ~(1 << self._phantom % 8)
        for ender in self._enders:
            mask[ender // 8] |= may_end << ender % 8
        return bytes(mask)

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._phantom, self._enders)


def _translate(field: str, value: Any) -> str:
    if field == "json_schema":
        if hasattr(value, "model_json_schema"):  # a Pydantic model
            value = value.model_json_schema()
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        return LLMatcher.grammar_from_json_schema(text, defaults=_JSON_OPTIONS)
    if field == "choices":
        if not isinstance(value, list | tuple) or not value or not all(isinstance(choice, str) for choice in value):
            raise TypeError("it must be a list of one or more strings")
        return LLMatcher.grammar_from_lark("start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in value))
    if not isinstance(value, str):
        raise TypeError(f"it must be a string, not {type(value).__name__}")
    return llguidance.grammar_from("regex" if field == "regex" else "grammar", value)


def _brief(message: str) -> str:
    text = " ".join(message.split())
    return text if len(text) <= 300 else text[:297] + "..."

"""Structured output (guided decoding), through llguidance."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import llguidance
from llguidance import LLMatcher

from headlong.inputs.text.definitions import LARK_FIELDS, Definition, between, translate
from headlong.inputs.text.grammar_state import GrammarRules, GrammarState, brief
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.threads import run_in_thread
from headlong.types.errors import RequestError

_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=8192)
# llguidance wants one EOS, but each request has its own, or none. It gets one that no model has.
_PHANTOM_EOS = "<|end of grammar|>"
_QUOTED_CHARACTERS = 40
_FIRST_WORD = re.compile(r"\s*+(?:\w+|\S)")
_BEGUN_JSON = re.compile(r"[{\[].*", re.DOTALL)

_STACK_PER_CHARACTER = 4096  # bytes, of which only those in use take memory
_LARGEST_STACK = 2**31
_T = TypeVar("_T")


class PrefixError(ValueError):
    """A prefix is not the start of any text that its grammar allows."""


class LeadInError(PrefixError):
    """Not even the prefix's first word fits the grammar."""


def compile_grammar(compile: Callable[[Definition], _T], field: str, source: str, prefix: str = "") -> _T:
    """Lowers what `read_source` gave, and has it compiled. Only a grammar that fails is lowered again, another way.

    The output goes on from `prefix`. If not even its first word fits, it only leads up to the structure, which starts
    after it or with the JSON that it opens.
    """
    has_json = field == "json_schema" or (field in LARK_FIELDS and "%json" in source)

    def attempt(prefix: str) -> _T:
        try:
            return compile(translate(field, source, prefix, thorough=True))
        except ValueError:  # llguidance has limits that show only when it compiles
            if not has_json:
                raise
            return compile(translate(field, source, prefix, thorough=False))

    with refusing(field):
        try:
            return attempt(prefix)
        except LeadInError:
            begun = _BEGUN_JSON.search(prefix) if has_json else None
            return attempt(begun[0] if begun else "")


@contextlib.contextmanager
def refusing(field: str) -> Iterator[None]:
    """Turns the errors of reading, lowering and compiling a grammar into a refusal of its request."""
    try:
        yield
    except PrefixError as error:
        raise RequestError("answer_prefix", f"cannot begin the structured output: {error}") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise RequestError(field, f"does not compile: {brief(str(error))}") from None


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        serialized, eos = tokenizer.describe_with(_PHANTOM_EOS)
        self._vocabulary = llguidance.LLTokenizer(serialized, n_vocab=max(vocab_size, eos + 1), eos_token=eos)

    def compile(self, definition: Definition) -> GrammarState:
        """The state from which each request `start`s. Raises a ValueError, which may be a `PrefixError`."""
        vocabulary, after_space = self._vocabulary, definition.after_space and not definition.prefix
        grammar = between(" ", definition.grammar) if after_space else definition.grammar
        # llguidance follows references by recursion, and a stack that overflows there ends the process.
        stack = min(2**24 + _STACK_PER_CHARACTER * len(grammar), _LARGEST_STACK)
        matcher = run_in_thread("grammar", lambda: LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS), stack)
        if matcher.is_error():
            raise ValueError(brief(matcher.get_error()))
        self._consume(matcher, definition.prefix)
        rules = GrammarRules(definition, vocabulary, self._tokenizer.unknown_id)
        state = first = GrammarState(matcher, rules)
        if after_space:
            first = GrammarState(past_space := matcher.deep_copy(), rules)
            past_space.try_consume_tokens(vocabulary.greedy_tokenize(" "))
        first.masks(None)  # some faults show only in the first mask
        if definition.prefix and state.problem:
            raise PrefixError(state.problem)
        return state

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
                    raise PrefixError("it has a character that the model's vocabulary lacks")
                if (count := matcher.try_consume_tokens(tokens)) < len(tokens):
                    done += len(vocabulary.decode_bytes(tokens[:count]).decode(errors="ignore"))
                    fits, rest = prefix[:done][-_QUOTED_CHARACTERS:], prefix[done:][:_QUOTED_CHARACTERS]
                    first_word = _FIRST_WORD.match(prefix)
                    error = PrefixError if first_word and done >= first_word.end() else LeadInError
                    raise error(f"{rest!r} cannot follow {fits!r}" if fits else f"none starts with {rest!r}")
            done += len(piece)

    @functools.cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokenizer.added_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

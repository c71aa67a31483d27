"""The description of a model's answers, from which both the parser and the grammar are made.

It holds the text that the chat template writes around each part of an answer, white space included. Where a call's
name, an argument's key or an id goes, that text has a slot: one character from Unicode's private use area.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

NAME, KEY, ID, INDEX = SLOTS = ("\ue001", "\ue002", "\ue003", "\ue004")
SLOT = re.compile(f"([{''.join(SLOTS)}])")
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]*\]")
"""A tag, or the spelling of a special token."""

_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)
_LABEL = r'\s*"\w+"\s*:\s*"[^"]*"\s*'
_OBJECT_START = re.compile(rf'\{{(?:{_LABEL},)*\s*"(\w+)"\s*:\s*"{NAME}"\s*,(?:{_LABEL},)*\s*"(\w+)"\s*:\s*\Z')
OBJECT_END = re.compile(rf"(?:\s*,{_LABEL})*\s*\}}")


class Span(NamedTuple):
    opener: str
    closer: str


THINK = Span("<think>\n", "\n</think>\n\n")


class Frame(NamedTuple):
    """The text around one argument's value. `before` holds the key."""

    before: str
    after: str
    """If it is empty, the value is a literal, which shows its own end."""
    types: frozenset[str]
    """The JSON types of the values that are written so."""

    @property
    def is_quoted(self) -> bool:
        """Whether it makes a string literal, in which backslashes escape."""
        return self.after[:1] in ('"', "'")


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """Arguments that are written one by one, as in `<parameter=town>Oslo</parameter>` or `town="Oslo"`."""

    frames: tuple[Frame, ...]
    lead: str = ""
    """White space before the first."""
    separator: str = ""
    nesting: Literal["json", "brackets", "frames"] = "json"
    """What an array or an object looks like: JSON or Python; brackets around more pairs; or only more pairs."""
    item_key: str = ""
    """If nesting is by frames, the key of each item of an array."""
    is_sorted: bool = False

    def frame(self, kind: str) -> Frame:
        return next(frame for frame in self.frames if kind in frame.types)

    @property
    def quote(self) -> str:
        """If nesting is by brackets, what stands on both sides of a string."""
        return self.frame("string").after if self.nesting == "brackets" else ""


class CallObject(NamedTuple):
    """A head that opens a JSON object with the name and the arguments as members. Models vary their order."""

    lead: str  # what comes before the object
    name_key: str
    arguments_key: str


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A turn's calls are: `head` arguments `tail`, then any number of `next_head` arguments `tail`, then `closer`."""

    heads: tuple[str, ...]
    """The template's own, then other ways in which the model writes it."""
    next_heads: tuple[str, ...] = ()
    """Without any, a turn has one call."""
    tail: str = ""
    closer: str = ""
    pairs: Pairs | None = None
    """Without them, the arguments are one JSON object."""

    @property
    def is_leading(self) -> bool:
        """Whether calls have no marker, only a bracket, and so count only at the start of an answer."""
        return trigger(self.heads[0])[:1] in "{[" and not MARKER.match(self.heads[0].lstrip())

    def call_object(self, head: str) -> CallObject | None:
        found = None if self.pairs else _OBJECT_START.search(head)
        return CallObject(head[: found.start()], found[1], found[2]) if found else None


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    thought: Span = THINK
    thinks: bool = False
    """The template knows of thoughts. If not, a leading one is still parsed, but a grammar leaves no room for it."""
    openers: tuple[str, ...] = ()
    """Each opens content, and the first opens a final answer. Most formats have none."""
    closer: str = ""
    """What closes content that one of `openers` began."""
    epilogue: str = ""
    """What may still follow, before the token that ends the turn."""
    header: str = ""
    """Where a turn is several messages, as in harmony: how each opener and head begins. A prompt may end with it."""
    calls: CallFormat | None = None
    anchors: tuple[str, ...] = ()
    """Each is the last text before a turn."""
    endings: tuple[str, ...] = ()
    """Each may end a turn."""

    def texts(self, *, calls: bool) -> list[str]:
        """All that the parser must be able to see in an output, except for the thought's markers."""
        texts = [*self.openers, self.closer, self.epilogue]
        if calls and (own := self.calls):
            frames = own.pairs.frames if own.pairs else ()
            texts += [*own.heads, *own.next_heads, own.tail, own.closer, *(f.before + f.after for f in frames)]
        return texts


class Opening(NamedTuple):
    """Where in the answer the prompt ends."""

    thinking: bool = False  # inside a thought
    answering: bool = False  # inside the content
    begun: str = ""  # after this much of a header or a call, which the output goes on from


def split_atoms(text: str) -> list[str]:
    """Markers, words and single other characters. A description is never cut inside one."""
    return _ATOM.findall(text)


def trigger(head: str) -> str:
    """The start of a head that free text must not hold: its first marker, or else all before a space or a slot."""
    words = SLOT.split(head)[0].lstrip()
    found = MARKER.match(words) or re.match(r"\S*", words)
    return found[0] if found else ""


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]

"""The streaming parser that splits a chat model's output into reasoning, content and tool calls."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

from headlong.inputs.text.answers.calls import CallReader
from headlong.inputs.text.answers.description import AnswerFormat, Opening, trailing_space
from headlong.inputs.text.answers.scanner import Piece, Scanner, Wait, closing, loosely, run_before

Functions: TypeAlias = Mapping[str, Mapping[str, Any]] | None
"""Those that the model may call, by name. None means any."""


class Parser(Protocol):
    """The pieces join to the same result however the text is cut, and the work is linear in its length."""

    done: bool
    """All that follows is content, and need not be pushed."""

    def push(self, text: str, *, last: bool = False) -> list[Piece]: ...


class AnswerParser:
    """Follows an `AnswerFormat`. What does not fit it, such as a malformed call, is content."""

    def __init__(self, described: AnswerFormat, functions: Functions, opening: Opening) -> None:
        self.done = False
        self._format = described
        self._functions = functions
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._calls: CallReader | None = None
        if described.calls and functions != {}:
            self._calls = CallReader(self._scanner, self._pieces.append, described.calls, functions)
        self._has_spoken = False
        self._space: list[str] = []  # kept back, as it may be only what separates the content from a call
        self._steps = self._read(opening)
        self._scanner.feed(opening.begun, last=False)

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._scanner.feed(text, last=last)
        next(self._steps, None)
        if self.done and (rest := self._scanner.drain()):
            self._pieces.append(Piece("content", rest))
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def _read(self, opening: Opening) -> Wait[None]:
        scanner, described = self._scanner, self._format
        if not opening.answering:
            yield from scanner.skip_space()
            if (yield from self._drop([described.thought.opener])) or opening.thinking:
                yield from self._thought()
            elif described.thinks and (yield from self._drop([described.thought.closer])):  # it has nothing to think
                yield from scanner.skip_space()
                scanner.release()
        if described.openers or self._calls:
            yield from self._body()
        self.done = True

    def _thought(self) -> Wait[None]:
        """Models may call a tool without closing their thought. So from a call on, the text waits for the closer."""
        scanner, closer, calls = self._scanner, self._format.thought.closer, self._format.calls
        heads = calls.heads if calls and self._calls and not calls.is_leading else ()
        run = run_before([closer, closer.lstrip(), *(head.lstrip() for head in heads)])
        pattern, is_waiting = closing(closer), False
        while True:
            if not is_waiting:
                self._think(scanner.release())
            if (yield from scanner.some(run)):
                continue
            if (found := (yield from scanner.look(pattern))) or not (yield from scanner.peek()):
                break
            is_waiting = is_waiting or bool(heads and self._calls and (yield from self._calls.find_head()))
            scanner.take(1)
        rest = scanner.release()
        if found:
            self._think(rest)
            scanner.take(len(found[0]))
            yield from scanner.skip_space()
            scanner.release()
        elif rest:
            described = dataclasses.replace(self._format, thinks=False)
            pieces = AnswerParser(described, self._functions, Opening(answering=True)).push(rest, last=True)
            only_calls = all(piece.kind != "content" for piece in pieces)
            self._pieces += pieces if only_calls else [Piece("reasoning", rest)]

    def _body(self) -> Wait[None]:
        scanner, described, calls = self._scanner, self._format, self._calls
        heads = described.calls.heads if described.calls and calls else ()
        if calls and described.calls and described.calls.is_leading:
            yield from scanner.skip_space()
            if head := (yield from calls.find_head()):
                yield from calls.read(head)
            heads = ()
        closers = [each for each in (described.closer, described.epilogue) if each.strip()]
        thoughts = [described.thought.opener] if described.header and described.thinks else []
        run = run_before(text.lstrip() for text in (*heads, *described.openers, *closers, *thoughts))
        header = described.header  # which the prompt may have written, and which is then no content
        self._say()
        while (yield from scanner.peek()):
            if (yield from scanner.some(run)):
                pass
            elif heads and calls and (head := (yield from calls.find_head())):
                yield from calls.read(head)
            elif (yield from self._drop(described.openers)):
                self._space = ["\n\n"] if self._has_spoken else []
            elif (yield from self._drop(thoughts)):
                yield from self._thought()
            elif (yield from self._drop(closers)):
                self._space.clear()
                yield from scanner.skip_space()
                scanner.release()
            elif not (header and (yield from self._drop([header]))):
                scanner.take(1)
            header = ""
            self._say()
        if not (calls and calls.has_called) and (space := "".join(self._space)):
            self._pieces.append(Piece("content", space))

    def _drop(self, texts: Iterable[str]) -> Wait[bool]:
        """Consumes one of the texts, if it comes next, with the white space that the template puts after it."""
        for text in texts:
            if (yield from self._scanner.match(loosely(text))):
                yield from self._scanner.accept(trailing_space(text))
                self._scanner.release()
                return True
        return False

    def _think(self, text: str) -> None:
        if text:
            self._pieces.append(Piece("reasoning", text))

    def _say(self) -> None:
        """Passes on what the scanner holds as content."""
        text = self._scanner.release()
        if words := text.rstrip():
            said = "".join(self._space) + words
            follows_call = self._calls and self._calls.has_called and not self._has_spoken
            self._pieces.append(Piece("content", said.lstrip() if follows_call else said))
            self._space.clear()
            self._has_spoken = True
        self._space.append(text[len(words) :])


def join_pieces(pieces: Iterable[Piece]) -> tuple[str, str, list[tuple[str, str]]]:
    """The reasoning, the content, and each call's name and arguments."""
    texts: dict[str, list[str]] = {"reasoning": [], "content": [], "arguments": []}
    calls = []
    for kind, text in pieces:
        if kind == "name":
            texts["arguments"] = []
            calls.append((text, texts["arguments"]))
        else:
            texts[kind].append(text)
    return "".join(texts["reasoning"]), "".join(texts["content"]), [(name, "".join(parts)) for name, parts in calls]

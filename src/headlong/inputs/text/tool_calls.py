"""The streaming tool-call parser."""

import json
import re
from collections.abc import Callable, Collection

from headlong.inputs.text.scanner import Piece, Scanner, Wait
from headlong.inputs.text.tool_styles import LLAMA_TAG, MISTRAL_ARGUMENTS, MISTRAL_ID, ToolStyle

NAME = re.compile(r"[\w.:/-]+")
_ANYTHING = re.compile(r".+", re.DOTALL)
_QUOTED = re.compile(r'[^"\\]+')
_UNQUOTED = re.compile(r'[^"{}<]+')  # JSON has no bare <, so a closing tag ends arguments that lack a brace
_LABELS = ("name", "id", "type")
_ARGUMENTS = ("arguments", "parameters")


class CallReader:
    """A call counts once it names one of `names` and its arguments begin, and those stream from then on.

    Only the framing of such calls is dropped. All else, such as a malformed call, is content.
    """

    def __init__(
        self, scanner: Scanner, emit: Callable[[Piece], None], style: ToolStyle, names: Collection[str]
    ) -> None:
        self._scanner = scanner
        self._emit = emit
        self._style = style
        self._names = names
        self._has_called = False
        self._has_spoken = False
        self._space: list[str] = []  # kept back, as it may be only what separates calls

    def read(self) -> Wait[None]:
        scanner, opener = self._scanner, self._style.opener
        if opener:
            while (yield from scanner.peek()):
                found = not (yield from scanner.before(opener))
                self._say()
                if found and (yield from scanner.accept(opener)):
                    yield from self._calls()
        else:
            yield from scanner.accept_after_space(LLAMA_TAG)
            yield from self._calls()
            while (yield from scanner.some(_ANYTHING)):
                self._say()
        self._say()
        if not self._has_called and (space := "".join(self._space)):
            self._emit(Piece("content", space))

    def _calls(self) -> Wait[None]:
        scanner = self._scanner
        listed = yield from scanner.accept_after_space("[")
        while True:
            yield from scanner.skip_space()
            bare = self._style.arguments_key is None and (yield from scanner.peek()) != "{"
            if not (yield from self._bare_call() if bare else self._object_call()):
                return
            if not (yield from scanner.accept_after_space("," if listed else ";")):
                break
        for closer in ("]" if listed else "", self._style.closer):
            if closer and (yield from scanner.accept_after_space(closer)):
                scanner.release()

    def _bare_call(self) -> Wait[bool]:
        scanner = self._scanner
        if (name := (yield from scanner.span(NAME))) not in self._names:
            return False
        if (yield from scanner.accept(MISTRAL_ID)):
            yield from scanner.span(NAME)
        yield from scanner.accept(MISTRAL_ARGUMENTS)
        return (yield from self._stream(name))

    def _object_call(self) -> Wait[bool]:
        scanner = self._scanner
        members: dict[str, str] = {}
        streamed = closed = False
        more = yield from scanner.accept("{")
        while more and (key := (yield from self._string())) in _LABELS + _ARGUMENTS:
            key = "arguments" if key in _ARGUMENTS else key
            if key in members or not (yield from scanner.accept_after_space(":")):
                break
            if key == "arguments" and "name" in members and (yield from self._stream(members["name"])):
                members[key], streamed = "", True
            else:
                value = yield from self._whole_arguments() if key == "arguments" else self._string()
                if value is None or (key == "name" and value not in self._names):
                    break
                members[key] = value
            more = yield from scanner.accept_after_space(",")
            closed = not more and (yield from scanner.accept("}"))
        if closed and streamed:
            scanner.release()
        elif streamed:
            self._say()
        elif closed and "name" in members:
            self._open(members["name"])
            self._emit(Piece("arguments", members.get("arguments") or "{}"))
            return True
        return streamed

    def _stream(self, name: str) -> Wait[bool]:
        """Opens a call if an object comes next."""
        yield from self._scanner.skip_space()
        if (yield from self._scanner.peek()) != "{":
            return False
        self._open(name)
        yield from self._value(lambda _: self._emit(Piece("arguments", self._scanner.release())))
        return True

    def _whole_arguments(self) -> Wait[str | None]:
        """Reads arguments that cannot be streamed: they precede the name, are null, or are wrapped in a string."""
        if (yield from self._scanner.accept_after_space("null")):
            return ""
        if (yield from self._scanner.peek()) != "{":
            return (yield from self._string())
        parts: list[str] = []
        yield from self._value(parts.append)
        return "".join(parts)

    def _string(self) -> Wait[str | None]:
        yield from self._scanner.skip_space()
        if (yield from self._scanner.peek()) != '"':
            return None
        parts: list[str] = []
        yield from self._value(parts.append)
        try:
            text: str = json.loads("".join(parts))
            text.encode()  # an escape can spell a lone surrogate
        except ValueError:
            return None
        return text

    def _value(self, sink: Callable[[str], None]) -> Wait[None]:
        """Passes on the object or string that starts here, without checking more than its braces and quotes."""
        scanner, depth, quoted = self._scanner, 0, False
        while (char := (yield from scanner.peek())) and (quoted or char != "<"):
            if run := (yield from scanner.some(_QUOTED if quoted else _UNQUOTED)):
                sink(run)
                continue
            yield from scanner.accept(char)
            if char == "\\":
                yield from scanner.accept(escaped := (yield from scanner.peek()))
                char += escaped
            sink(char)
            quoted ^= char == '"'
            depth += (char == "{") - (char == "}")
            if not depth and not quoted:
                return

    def _open(self, name: str) -> None:
        self._scanner.release()
        self._has_called = True
        self._emit(Piece("name", name))

    def _say(self) -> None:
        """Passes on what the scanner holds as content."""
        text = self._scanner.release()
        if words := text.rstrip():
            said = "".join(self._space) + words
            self._emit(Piece("content", said.lstrip() if self._has_called and not self._has_spoken else said))
            self._space.clear()
            self._has_spoken = True
        self._space.append(text[len(words) :])

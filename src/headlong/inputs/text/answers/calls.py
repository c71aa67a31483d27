"""The streaming parser of tool calls. Whatever the format, arguments come out as JSON."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import regex

from headlong.inputs.text.answers.description import (
    KEY,
    MARKER,
    NAME,
    OBJECT_END,
    CallFormat,
    CallObject,
    Frame,
    Pairs,
    trailing_space,
)
from headlong.inputs.text.answers.json_arguments import Sink, mend_object, pass_object, read_string
from headlong.inputs.text.answers.scanner import (
    GAP,
    NAME_CHARACTER,
    Match,
    Pattern,
    Piece,
    Scanner,
    Wait,
    closing,
    loosely,
    run_before,
    spell_loosely,
)
from headlong.inputs.text.answers.values import ValueSchema, read_value, unescape
from headlong.inputs.text.schemas.logic import spell

_NEXT_OBJECT = regex.compile(rf"{GAP}[,;]?{GAP}(?P<body>)\{{")
_LABELS = ("id", "type")
ARGUMENTS_KEYS = ("arguments", "parameters")


class CallPatterns:
    """A format's texts as regexes. Each head's match also takes in what must follow it, from its group `body` on."""

    def __init__(self, calls: CallFormat) -> None:
        self.call_object = calls.call_object(calls.heads[0])
        self.tail, pairs = calls.tail, calls.pairs
        if self.call_object and (object_end := OBJECT_END.match(calls.tail)):
            self.tail = calls.tail[object_end.end() :]
        frames = sorted(pairs.frames if pairs else (), key=lambda frame: -len(frame.before))
        self._body = "|".join([*(spell_loosely(frame.before) for frame in frames), spell_loosely(calls.tail)])
        self.heads = list(dict.fromkeys(self._head(calls, head) for head in calls.heads))
        self.next_heads = list(dict.fromkeys(self._head(calls, head, GAP) for head in calls.next_heads))
        self.next_heads += [_NEXT_OBJECT] if self.call_object else []

        separator = f"(?:{spell_loosely(pairs.separator)}{GAP})" if pairs and pairs.separator.strip() else ""
        start = GAP + (separator and f"{separator}?")
        self.frames = [(regex.compile(start + spell_loosely(frame.before)), frame) for frame in frames]
        ends = [calls.tail + each for each in (*calls.next_heads, calls.closer)]
        follows = [*(separator + spell_loosely(frame.before) for frame in frames), *map(spell_loosely, ends)]
        self.after_value = regex.compile(f"{GAP}(?:{'|'.join(follows)})")

    def _head(self, calls: CallFormat, head: str, before: str = "") -> Pattern:
        if call_object := calls.call_object(head):  # models add or leave out the brackets of a list
            lead = spell_loosely(call_object.lead.rstrip().removesuffix("["))
            return regex.compile(rf"{before}{lead}{GAP}(?:\[{GAP})?(?P<body>)\{{")
        name_end = f"(?!{NAME_CHARACTER})" if head.rstrip().endswith(NAME) else ""
        body = rf"(?P<body>){GAP}(?:{self._body})" if calls.pairs else rf"{GAP}(?P<body>)\{{"
        return regex.compile(before + spell_loosely(head) + name_end + body)


compile_calls = functools.lru_cache(maxsize=64)(CallPatterns)


class CallReader:
    """A call counts once it names a function and its arguments begin, and those stream from then on.

    Only the framing of such calls is dropped. All else, such as a malformed call, stays held in the scanner.
    """

    def __init__(
        self,
        scanner: Scanner,
        emit: Callable[[Piece], None],
        calls: CallFormat,
        functions: Mapping[str, Mapping[str, Any]] | None,
    ) -> None:
        """With `functions` None, any name counts."""
        self.has_called = False
        self._scanner = scanner
        self._emit = emit
        self._calls = calls
        self._patterns = compile_calls(calls)
        self._functions = functions
        self._schemas: dict[str, ValueSchema] = {}

    def find_head(self, heads: list[Pattern] | None = None) -> Wait[Match | None]:
        """The head of a call that begins here. It is not consumed."""
        for pattern in self._patterns.heads if heads is None else heads:
            found = yield from self._scanner.look(pattern)
            if found and all(map(self._is_function, found.capturesdict().get("name", ()))):
                return found
        return None

    def read(self, head: Match | None) -> Wait[None]:
        """Reads the call that `find_head` found, and those that follow it."""
        scanner, patterns = self._scanner, self._patterns
        while head:
            scanner.take(head.start("body") - head.start())
            if patterns.call_object:
                if not (yield from self._object_call(patterns.call_object)):
                    return
                yield from self._drop("" if "]" in self._calls.closer else "]")
            elif self._calls.pairs:
                yield from self._pairs(head["name"], self._calls.pairs)
            else:
                yield from self._stream(head["name"])
            yield from self._drop(patterns.tail)
            head = yield from self.find_head(patterns.next_heads)
        yield from self._drop(self._calls.closer)

    def _drop(self, framing: str) -> Wait[None]:
        """Models leave out some of the markers, and the end of the output may cut any."""
        for text in filter(str.strip, (framing, *regex.split(f"({MARKER.pattern})", framing))):
            if found := (yield from self._scanner.look(loosely(text), or_cut=True)):
                self._scanner.take(len(found[0]))
                self._scanner.release()
                if text is framing:
                    return

    def _is_function(self, name: str) -> bool:
        return self._functions is None or name in self._functions

    def _schema(self, name: str) -> ValueSchema:
        if name not in self._schemas:
            self._schemas[name] = ValueSchema.of(self._functions[name]["parameters"] if self._functions else {})
        return self._schemas[name]

    def _open(self, name: str) -> None:
        self._scanner.release()
        self.has_called = True
        self._emit(Piece("name", name))

    def _send(self, arguments: str) -> None:
        self._scanner.release()
        self._emit(Piece("arguments", arguments))

    # A call as one JSON object

    def _object_call(self, keys: CallObject) -> Wait[bool]:
        """Returns whether it was a call, and nothing of it is left over."""
        scanner = self._scanner
        known = dict.fromkeys((*ARGUMENTS_KEYS, keys.arguments_key), "arguments") | {keys.name_key: "name"}
        members: dict[str, str] = {}
        streamed = closed = False
        more = yield from scanner.accept("{")
        while (
            more and (key := (yield from read_string(scanner))) and (key in known or key.rpartition("_")[2] in _LABELS)
        ):
            key = known.get(key, key)
            if key in members or not (yield from scanner.accept_after_space(":")):
                break
            if key == "arguments" and "name" in members and (yield from self._stream(members["name"])):
                members[key], streamed = "", True
            else:
                value = yield from self._whole_arguments() if key == "arguments" else read_string(scanner)
                if value is None or (key == "name" and not self._is_function(value)):
                    break
                members[key] = value
            more = yield from scanner.accept_after_space(",")
            closed = not more and (yield from scanner.accept("}"))
        if streamed and not more:
            scanner.release()
        elif closed and "name" in members:
            self._open(members["name"])
            self._send(mend_object(members.get("arguments") or "{}", self._schema(members["name"])))
            return True
        return streamed and not more

    def _stream(self, name: str) -> Wait[bool]:
        """Opens a call if an object comes next."""
        yield from self._scanner.skip_space()
        if (yield from self._scanner.peek()) != "{":
            return False
        self._open(name)
        yield from pass_object(self._scanner, self._send, self._schema(name))
        return True

    def _whole_arguments(self) -> Wait[str | None]:
        """Reads arguments that cannot be streamed: they precede the name, are null, or are wrapped in a string."""
        if (yield from self._scanner.accept_after_space("null")):
            return ""
        if (yield from self._scanner.peek()) != "{":
            return (yield from read_string(self._scanner))
        parts: list[str] = []
        yield from pass_object(self._scanner, parts.append, ValueSchema({}))
        return "".join(parts)

    # Arguments as pairs

    def _pairs(self, name: str, pairs: Pairs) -> Wait[None]:
        """If the output ends inside a value, the JSON is left unfinished too."""
        schema, before = self._schema(name), ""
        self._open(name)
        self._send("{")
        while pair := (yield from self._open_pair()):
            key, frame = pair
            self._send(f"{before}{spell(key)}: ")
            if not (yield from self._value(key, frame, schema, pairs)):
                return
            before = ", "
        self._send("}")

    def _open_pair(self) -> Wait[tuple[str, Frame] | None]:
        for pattern, frame in self._patterns.frames:
            if found := (yield from self._scanner.match(pattern)):
                yield from self._scanner.accept(trailing_space(frame.before))
                return found["key"].strip(), frame
        return None

    def _value(self, key: str, frame: Frame, arguments: ValueSchema, pairs: Pairs) -> Wait[bool]:
        """Returns whether the value is whole. One that can only be a string streams."""
        schema, parts = arguments.member(key), list[str]()
        is_marked_text = frame.types == {"string"} and "string" in (schema.types or frame.types)
        if (is_marked_text or schema.types == {"string"}) and frame.after and not frame.is_quoted:
            self._send('"')
            if whole := (yield from self._framed(key, frame, lambda text: self._send(spell(text)[1:-1]))):
                self._send('"')
            return whole
        if frame.is_quoted:
            whole, text = yield from self._quoted(frame, arguments)
        elif frame.after:
            whole = yield from self._framed(key, frame, parts.append, nests=pairs.nesting == "frames")
            text = "".join(parts)
        else:
            whole = yield from self._bare(pairs, parts.append)
            text = "".join(parts)
        self._send(spell(read_value(text, schema, frame.types, pairs)) if whole else spell(text)[:-1])
        return whole

    def _framed(self, key: str, frame: Frame, sink: Sink, *, nests: bool = False) -> Wait[bool]:
        """A closer counts only before another pair or the end of the call, so the value may hold one too.

        If it `nests`, the value may hold whole pairs, and some with the same key.
        """
        scanner, closer, depth = self._scanner, closing(frame.after), 0
        run = run_before([frame.after, frame.after.lstrip(), frame.before if nests else ""])
        while (yield from scanner.peek()):
            if text := (yield from scanner.some(run)):
                sink(text)
                continue
            if (found := (yield from scanner.look(closer))) and (KEY not in frame.after or found["key"] == key):
                size = len(found[0])
                if depth:
                    depth -= 1
                    sink(scanner.take(size - 1))
                elif (yield from scanner.look(self._patterns.after_value, skip=size, or_cut=True)):
                    scanner.take(size)
                    return True
            elif nests and (found := (yield from scanner.look(closing(frame.before)))):
                depth += found["key"] == key or KEY not in frame.after
            sink(scanner.take(1))
        return False

    def _quoted(self, frame: Frame, arguments: ValueSchema) -> Wait[tuple[bool, str]]:
        """Some templates put a string between quotes without escaping it. One that is no valid literal is taken so."""
        scanner, parts, is_raw = self._scanner, list[str](), False
        run, closer = run_before([frame.after, "\\", "\n"]), loosely(frame.after)
        while char := (yield from scanner.peek()):
            if text := (yield from scanner.some(run)):
                parts.append(text)
                continue
            if char == frame.after[0] and (found := (yield from scanner.look(closer))):
                follows = yield from scanner.look(self._patterns.after_value, skip=len(found[0]), or_cut=True)
                key = follows.groupdict().get("key") if follows and not follows.partial else None
                if follows and not (is_raw and key and arguments.properties and key not in arguments.properties):
                    scanner.take(len(found[0]))
                    return True, "".join(parts) if is_raw else unescape("".join(parts))
            parts.append(scanner.take(1))
            if char == "\\":
                parts.append(scanner.take(len((yield from scanner.peek()))))
            is_raw |= char != "\\"
        return False, "".join(parts)

    def _bare(self, pairs: Pairs, sink: Sink) -> Wait[bool]:
        """A literal ends at a comma or a closing bracket that is not its own."""
        scanner, depth, inside = self._scanner, 0, ""
        quotes = [quote for quote in (pairs.quote, '"', "'") if quote]
        run = run_before([*quotes, *"\\,{}[]()"])
        while char := (yield from scanner.peek()):
            if text := (yield from scanner.some(run)):
                sink(text)
                continue
            for quote in [inside] if inside else quotes:
                if (yield from scanner.accept(quote)):
                    inside = "" if inside else quote
                    sink(quote)
                    break
            else:
                if not inside and not depth and char in ",}])":
                    return True
                depth += 0 if inside else (char in "{[(") - (char in "}])")
                sink(scanner.take(1))
                if char == "\\" and inside != pairs.quote:
                    sink(scanner.take(len((yield from scanner.peek()))))
        return False

"""Derives the description of a model's answers from probe turns, by comparing what surrounds their parts."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from headlong.inputs.text.answers.description import (
    ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    AnswerFormat,
    CallFormat,
    Frame,
    Pairs,
    Span,
    leading_space,
    split_atoms,
    trailing_space,
)
from headlong.inputs.text.answers.probes import (
    AWKWARD,
    FUNCTION,
    KEYS,
    NUMBER,
    RESULT,
    SAMPLES,
    TEXT,
    THOUGHT,
    VALUE,
    Prober,
)

_ONE: dict[str, object] = {KEYS["string"]: VALUE}
_FIRST_PART = re.compile(f"{TEXT}|{THOUGHT}|{NAME}|{ID}|{VALUE}")
# A tag may be three tokens, as in <|close|>think<|sep|>.
_TAG = re.compile(rf"(?:{MARKER.pattern})(?:\w+(?:{MARKER.pattern}))?")
_LAST_TAG = re.compile(rf"{_TAG.pattern}\w*\s*\Z")
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}')
_ARGUMENTS_FIRST = re.compile(rf'("\w+"\s*:\s*{_JSON_ARGUMENTS.pattern})(\s*,\s*)("\w+"\s*:\s*"{NAME}")')
_SMALL_NUMBER = re.compile(r"(?<![\w.])[0-2](?![\w.])")
_SPELLINGS = {
    "string": VALUE,
    "integer": str(NUMBER),
    "number": rf"{NUMBER}\.5",
    "boolean": rf"[tT]rue(?!.*[tT]rue|.*{KEY})",
    "null": rf"(?:null|None)(?!.*(?:null|None)|.*{KEY})",
    "array": rf"\[\s*{NUMBER}\s*\]",
    "object": rf"""\{{\s*["']?zqInner["']?\s*:\s*{NUMBER}\s*\}}""",
}


class UnreadableError(ValueError):
    """The template writes calls in a way that no `CallFormat` describes."""


class Derivation:
    """`described` has all but the calls, which `calls` derives."""

    def __init__(self, prober: Prober, source: str) -> None:
        self._prober = prober
        self.described = AnswerFormat(thinks="</think>" in source)
        self._anchor = self._ending = ""
        self._call_endings: list[str] = []
        prompt, before, plain = prober.prompt(), prober.prompt(opens=False) or "", prober.turn(text=TEXT)
        if prompt is None or plain is None or TEXT not in plain:
            return
        calls = [_ONE] if prober.habits.writes_calls else []
        thoughtful = prober.turn(text=TEXT, thought=THOUGHT) or ""
        if calls and THOUGHT not in thoughtful:
            thoughtful = prober.turn(*calls, thought=THOUGHT) or ""
        if re.search(f"""['"]{THOUGHT}['"]""", thoughtful) or THOUGHT not in thoughtful:
            thoughtful = ""

        # The anchor is what the generation prompt and every rendered answer begin with.
        generation_prompt = prompt.removeprefix(before) if prompt.startswith(before) else ""
        starts = [_FIRST_PART.split(turn)[0] for turn in (plain, thoughtful, calls and prober.turn(*calls)) if turn]
        is_whole = generation_prompt.strip() and all(generation_prompt in start for start in starts)
        self._anchor = generation_prompt if is_whole else common_prefix(prompt, *starts)
        opened = self._past_anchor(prompt)
        if thoughtful:
            self._find_thought(thoughtful, opened)
        # A generation prompt may open a thought with a tag that no past turn has.
        tag = re.fullmatch(r"\s*<([^<>/\s]+)>\s*", opened)
        if tag and f"</{tag[1]}>" in source and opened.strip() not in self.described.thought.opener:
            self._update(thought=Span(opened, f"</{tag[1]}>"), thinks=True)

        opener, _, self._ending = self._body(plain).partition(TEXT)
        if not self._ending.strip():  # then only the next turn shows how this one ends
            past = MARKER.search((prober.past_turn() or "").partition(TEXT)[2].partition(RESULT)[0])
            self._call_endings += [past[0]] if past else []
        # Otherwise what precedes the text only shows that a past turn begins unlike a new one.
        if opener.strip() and (calls or thoughtful) and self._body(prompt).strip() in ("", opener.strip()):
            mixed = calls and prober.turn(*calls, text=TEXT)
            self._find_framing(opener, thoughtful, mixed or "", generation_prompt)
        self._find_anchors()

    def calls(self) -> CallFormat:
        """Raises UnreadableError."""
        one, two = self._calls_of(_ONE), self._calls_of(_ONE, _ONE) if self._prober.habits.parallel else None
        if as_json := _JSON_ARGUMENTS.search(one):
            head, end, pairs = one[: as_json.start()], one[as_json.end() :], None
            spelling = as_json[0]
        else:
            head, end, pairs = self._find_pairs(one)
            spelling = one[len(head) : len(one) - len(end)]
        if NAME not in head:
            raise UnreadableError("a call's name does not come before its arguments")
        if two is None or len(parts := two.split(spelling)) != 3:
            return CallFormat(heads=(head,), tail=end.rstrip(), closer=trailing_space(end), pairs=pairs)
        end = parts[2]  # some templates close only a list of several
        tail = common_prefix(parts[1], end).rstrip()  # white space belongs to what it comes before
        return CallFormat(
            heads=(head,), next_heads=(parts[1][len(tail) :],), tail=tail, closer=end[len(tail) :], pairs=pairs
        )

    def write(self, arguments: dict[str, object]) -> str:
        """A call as the template writes it."""
        return self._calls_of(arguments, slots=False)

    @property
    def endings(self) -> tuple[str, ...]:
        """Complete once `calls` has run."""
        texts = [self._ending, *_TAG.findall(self._ending), *self._call_endings]
        return tuple(dict.fromkeys(text.strip() for text in texts if text.strip()))

    def _update(self, **fields: object) -> None:
        self.described = dataclasses.replace(self.described, **fields)  # type: ignore[arg-type]

    def _past_anchor(self, turn: str) -> str:
        return turn.partition(self._anchor)[2] if self._anchor else turn

    def _body(self, turn: str) -> str:
        """A turn from the anchor on, without an empty thought."""
        body = self._past_anchor(turn)
        for marker in self.described.thought:
            body = _after(body, marker.removeprefix(self.described.header))
        return body

    def _find_thought(self, turn: str, opened: str) -> None:
        """`opened` is what the generation prompt adds to the anchor."""
        opener, _, rest = self._past_anchor(turn).partition(THOUGHT)
        between = _FIRST_PART.split(rest)[0]
        closer = between[: tag.end()] if (tag := _TAG.search(between)) else between
        if not opener.strip():  # the thought is open in every turn
            last = _LAST_TAG.search(self._anchor)
            opener = opened if opened.strip() and closer.strip() not in opened else last[0] + opener if last else ""
        if opener.strip() and closer.strip() and not _FIRST_PART.search(opener):
            self._update(thought=Span(opener, closer + leading_space(between[len(closer) :])), thinks=True)

    def _find_framing(self, opener: str, thoughtful: str, mixed: str, generation_prompt: str) -> None:
        """For content that has an `opener`. The `mixed` turn has content and a call."""
        thought = self.described.thought
        # From one part of a turn to the next, some formats repeat the end of the generation prompt.
        joint = _FIRST_PART.split(mixed.partition(TEXT)[2])[0]
        if THOUGHT in thoughtful and TEXT in thoughtful:
            between = _after(thoughtful.partition(THOUGHT)[2].partition(TEXT)[0], thought.closer)
            header = common_suffix(between.removesuffix(opener), self._anchor)
        else:
            header = common_suffix(joint, self._anchor)
        header = header if header.strip() and header in generation_prompt else ""

        openers = [opener]
        if TEXT in mixed and (other := self._past_anchor(mixed).partition(TEXT)[0]) != thought.opener:
            openers += [other] if header and not _FIRST_PART.search(other) else []
        if header:
            closer = joint.partition(header)[0] or (thought.closer if self.described.thinks else "")
        else:
            tag = _TAG.search(self._ending)
            closer = self._ending[: tag.end()] if tag and MARKER.search(self._ending, tag.end()) else ""
        if MARKER.search(rest := _after(self._ending, closer)):
            self._ending = rest
        last = max((marker.start() for marker in MARKER.finditer(self._ending)), default=0)
        self._update(
            openers=tuple(dict.fromkeys(header + each for each in openers)),
            closer=closer,
            epilogue=self._ending[:last],
            header=header,
            thought=thought._replace(opener=header + thought.opener) if self.described.thinks else thought,
        )

    def _find_anchors(self) -> None:
        opener = self.described.thought.opener.strip()
        anchors = [self._anchor]
        if self._prober.habits.writes_results:
            anchors.append((self._prober.after_result() or "").rpartition(RESULT)[2])
        for index, anchor in enumerate(anchors):
            last = _LAST_TAG.search(anchor := anchor.rpartition(opener)[0] or anchor)
            anchors[index] = (last[0] if last else anchor).removesuffix(self.described.header) or anchor
        self._update(anchors=tuple(dict.fromkeys(filter(str.strip, anchors))))

    def _calls_of(self, *calls: dict[str, object], slots: bool = True) -> str:
        """The text of a turn that has only these calls, without what ends the turn."""
        if (turn := self._prober.turn(*calls, slots=slots)) is None:
            raise UnreadableError("it refuses some arguments")
        described, text = self.described, self._body(turn)
        opener = described.openers[0].removeprefix(described.header) if described.closer else ""
        if (rest := _after(text, opener)) != text:  # empty content
            text = _after(_after(rest, described.closer), described.header)
        text = text.rstrip()
        ending = common_suffix(text, self._ending.rstrip()).lstrip()
        if not ending and (last := list(MARKER.finditer(text))[-1:]) and last[0].end() == len(text):
            # A turn that calls a tool may end with a token of its own.
            ending = last[0][0] if self._ending.strip() or last[0][0] in self._call_endings else ""
        self._call_endings.append(ending)
        text = described.header + text.removesuffix(ending)
        again = text.find(ending, max(text.rfind(NAME), text.rfind(FUNCTION)))
        if ending and again >= 0:  # an empty turn follows
            self._call_endings.append(text[again:])
            text = text[:again]
        return _SMALL_NUMBER.sub(INDEX, _ARGUMENTS_FIRST.sub(r"\3\2\1", text)) if slots else text

    def _find_pairs(self, one: str) -> tuple[str, str, Pairs]:
        """The head, the end and the pairs. A call without arguments shows where the first two stop."""
        before, found, after = one.partition(VALUE)
        empty = self._calls_of({})
        if not found or KEY not in before:
            raise UnreadableError("an argument's key does not come before its value")
        end = after[len(after) - _count_common_end(after, empty.rpartition(NAME)[2]) :]
        end = trailing_space(after.removesuffix(end)) + end
        opening = "".join(empty.split()).removesuffix("".join(end.split()))
        head = before[: _count_loosely(before, opening)]
        lead = leading_space(before[len(head) :])

        def pair_text(arguments: dict[str, object]) -> str:
            return self._calls_of(arguments).removeprefix(head + lead).removesuffix(end)

        texts = {kind: pair_text({KEYS[kind]: value}) for kind, value in SAMPLES.items() if kind != "null"}
        texts["null"] = pair_text({KEYS["string"]: None})
        found_frames = list(_split_at_values(texts))
        opener, is_raw, closer = pair_text({KEYS["string"]: AWKWARD}).partition(AWKWARD)
        if is_raw:  # such a string may have more around it, as in CDATA
            found_frames.insert(1, ("string", opener, closer))
        frames = _group_frames(found_frames)
        if any(frame.before.count(KEY) != 1 or NAME in frame.before for frame in frames):
            raise UnreadableError("its arguments are not written alike")

        two = pair_text({KEYS["string"]: VALUE, KEYS["integer"]: NUMBER})
        is_sorted = two.find(str(NUMBER)) < two.find(VALUE)
        first, second = (texts["integer"], texts["string"]) if is_sorted else (texts["string"], texts["integer"])
        pairs = Pairs(
            frames=frames, lead=lead, separator=two.removeprefix(first).removesuffix(second), is_sorted=is_sorted
        )
        if not re.search(_SPELLINGS["object"], texts["object"]):
            number = pairs.frame("integer")
            item = re.search(re.escape(number.before).replace(KEY, r"(\w+)") + str(NUMBER), texts["array"])
            pairs = dataclasses.replace(pairs, nesting="frames", item_key=item[1] if item else "")
        elif "{zqInner" in texts["object"]:
            pairs = dataclasses.replace(pairs, nesting="brackets")
        return head, end, pairs


def _split_at_values(texts: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each type, with the text before and after its value. One that cannot be found is written as an integer is."""
    for kind, text in texts.items():
        found = re.search(_SPELLINGS[kind], text, re.DOTALL) or re.search(_SPELLINGS["integer"], texts["integer"])
        if found is None:
            raise UnreadableError("it does not write numbers as they are")
        yield kind, found.string[: found.start()], found.string[found.end() :]


def _group_frames(found: Iterable[tuple[str, str, str]]) -> tuple[Frame, ...]:
    types: dict[tuple[str, str], set[str]] = {}
    for kind, before, after in found:
        types.setdefault((before, after), set()).add(kind)
    return tuple(Frame(before, after, frozenset(kinds)) for (before, after), kinds in types.items())


def common_prefix(*texts: str) -> str:
    return "".join(_common_atoms(map(split_atoms, texts)))


def common_suffix(*texts: str) -> str:
    return "".join(reversed(_common_atoms(split_atoms(text)[::-1] for text in texts)))


def _common_atoms(texts: Iterable[list[str]]) -> list[str]:
    common = []
    for atoms in zip(*texts, strict=False):
        if len(set(atoms)) > 1:
            break
        common.append(atoms[0])
    return common


def _count_common_end(text: str, other: str) -> int:
    """The length of the end of `text` that, but for white space, is also the end of `other`."""
    words = ([atom for atom in split_atoms(each)[::-1] if not atom.isspace()] for each in (text, other))
    return _count_loosely(text[::-1], "".join(_common_atoms(words)))


def _count_loosely(text: str, words: str) -> int:
    """The length of the shortest start of `text` that has as many characters as `words`, not counting white space."""
    ends = [0, *(at + 1 for at, char in enumerate(text) if not char.isspace())]
    return ends[min(len(words), len(ends) - 1)]


def _after(text: str, start: str) -> str:
    """The text without that start, if it has it, and the white space that follows."""
    words, start = text.lstrip(), start.strip()
    return words.removeprefix(start).lstrip() if start and words.startswith(start) else text

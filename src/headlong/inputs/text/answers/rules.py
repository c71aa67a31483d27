"""Collects the rules of a Lark grammar for llguidance."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from headlong.inputs.text.answers.description import SLOT, split_atoms
from headlong.inputs.text.answers.scanner import may_part
from headlong.inputs.text.definitions import literal, longest_space
from headlong.inputs.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"

_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance's lexer is greedy and never backs up. So that alternatives may begin alike, each lexeme of a literal is a
# word or one other character.
_LEXEME = re.compile(r"\w+|.", re.DOTALL)


class LarkRules:
    """Each method returns an expression, and notes the rules that it relies on."""

    def __init__(self, tokenizer: Tokenizer, prefix: str) -> None:
        """A client spaces a `prefix` in its own way, so after one white space is as free as it is for the parser."""
        self._tokenizer = tokenizer
        self._space = rf"/[ \n\r\t]{{1,{longest_space(prefix)}}}/?" if prefix else ""
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "", *, terminal: bool = False) -> str:
        if (body, options) not in self._names:
            self._names[body, options] = name = f"{'TEXT' if terminal else 'rule'}{len(self._lines)}"  # told by case
            self._lines.append(f"{name}{options}: {body.strip() or literal('')}")
        return self._names[body, options]

    def choice(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(option.strip() or literal("") for option in options)))

    def json(self, schema: Mapping[str, Any], *, lenient: bool) -> str:
        """Each schema is a document of its own, so its references keep their meaning."""
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _ONE_LINE | {"lenient": lenient}}))

    def lark(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def text(self, text: str, slots: Mapping[str, str] | None = None, *, exact: bool = False) -> str:
        """A text of a description. `slots` has an expression for each of its slots."""
        parts, before = list[str](), ""
        for atom, token in self._split(text):
            is_free = self._space and not exact and (atom.isspace() or (before and may_part(before, atom)))
            if is_free and parts[-1:] != [self._space]:
                parts.append(self._space)
            if token is not None:  # literal text does not match a special token
                parts.append(f"<[{token}]>")
            elif not (is_free and atom.isspace()):
                parts.append(slots[atom] if slots and atom in slots else spell_out(atom))
            before = atom
        return " ".join(parts)

    def optional(self, text: str) -> str:
        return f"({self.text(text, exact=True)})?" if text else ""

    def without(self, markers: Iterable[str], within: str = ANY_TEXT) -> str:
        """A terminal for the texts of `within` that hold none of the markers."""
        cores = sorted({self._core(marker) for marker in markers if marker.strip()})
        held = f" & ~/(?s:.*)({'|'.join(map(escape, cores))})(?s:.*)/" if cores else ""
        return self.rule(f"({within}){held}", terminal=True)

    def through(self, marker: str, within: str = ANY_TEXT, others: Iterable[str] = ()) -> str:
        """A text of `within`, and then the marker. The text holds neither that nor one of `others`."""
        core = self._core(marker)
        before, _, after = (marker.lstrip() if within == ANY_TEXT else marker).partition(core)
        text = self.without([marker, *others], within)
        if (token := self._tokenizer.added_ids.get(core)) is None:
            ended = self.rule(f"{text} {literal(before + core)}", terminal=True)
        else:
            ended = f"{self.rule(f'{text} {literal(before)}', terminal=True) if before else text} <[{token}]>"
        return f"{ended} {self.text(after, exact=True)}"

    def _core(self, marker: str) -> str:
        """The part of a marker by which it is told from free text: its first token, if it has one."""
        return next((atom for atom, token in self._split(marker) if token is not None), marker.strip())

    def _split(self, text: str) -> Iterable[tuple[str, int | None]]:
        """Added tokens with their ids, slots, and the atoms of what is left."""
        for part in SLOT.split(text):
            for piece, token in self._tokenizer.split_added(part):
                yield from [(piece, token)] if token is not None else ((atom, None) for atom in split_atoms(piece))


def spell_out(text: str) -> str:
    return " ".join(map(literal, _LEXEME.findall(text)))


def escape(text: str) -> str:
    """For a regex in a grammar."""
    return re.sub(r"[^\w<>]", lambda char: f"\\x{{{ord(char[0]):x}}}", text)

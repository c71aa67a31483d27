"""A command's options as flags: how each is spelled, listed by --help and read from text.

One that was not given is absent from `args.options`, so defaults live once.
"""

import argparse
import dataclasses
import difflib
import json
import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from headlong.types.conventions import Convention, Json, merge, read_size
from headlong.types.options import Options

_OTHER_FLAGS = {
    "tensor_parallel_size": "-tp --tensor-parallel",
    "pipeline_parallel_size": "-pp",
    "quantization": "-q",
    "threads": "-t",
    "seed": "-s",
    "device": "-dev",
    "hf_token": "-hft",
    "max_num_seqs": "-np --parallel",
    "kv_cache_memory_bytes": "--kv-cache-memory",
    "draft_model": "-md --model-draft --spec-draft-model",
    "chat_template": "--chat-template-file",
    "default_chat_template_kwargs": "--chat-template-kwargs",
    "ssl_certfile": "--ssl-cert-file",
    "ssl_keyfile": "--ssl-key-file",
    "root_path": "--api-prefix",
    "drain_seconds": "--shutdown-timeout",
    "allow_credentials": "--cors-credentials",
    "max_loaded_models": "--models-max",
}
_METAVARS = {int: "N", float: "X", str: "TEXT", Json: "JSON", dict[str, str]: "NAME=PATH", list[str]: "NAME"}
_SWITCHES = dict.fromkeys(("true", "on", "auto", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)
_WORD = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)  # a flag, a path in its JSON, a value


@dataclass(frozen=True)
class Flag:
    name: str
    annotation: Any
    help: str | None = None  # without any, it is not listed
    others: str = ""
    synonyms: Mapping[Any, Any] = field(default_factory=dict)

    @property
    def members(self) -> list[Any]:
        is_union = get_origin(self.annotation) in (Union, UnionType)
        return [_bare(each) for each in (get_args(self.annotation) if is_union else [self.annotation])]

    @property
    def kind(self) -> Any:
        return self.members[0]

    @property
    def nargs(self) -> int | str | None:
        if get_origin(self.kind) is tuple:
            return len(get_args(self.kind))
        return 0 if self.kind is bool else "+" if self.kind in (list[str], dict[str, str]) else None

    @property
    def choices(self) -> dict[str, Any]:
        literals = [value for each in self.members if get_origin(each) is Literal for value in get_args(each)]
        return ({"none": None} if literals and NoneType in self.members else {}) | {
            str(each): each for each in literals
        }

    def read(self, words: Sequence[str], earlier: Any = None) -> Any:
        """A repeated list or object adds to the `earlier` one. Raises ValueError. Ranges are for `Options.parse`."""
        if self.kind == list[str]:
            if not all(word.strip() for word in words):  # said here, since `Options.parse` would quote the other keys
                raise ValueError(f"a {'key' if self.name == 'api_key' else 'value'} cannot be empty")
            return [*(earlier or ()), *(each for word in words for each in _unpack(word))]
        if self.kind == dict[str, str]:
            return _read_pairs(words, earlier or {})
        if get_origin(self.kind) is tuple:
            return [_read_integer(word) for word in words]
        value = self._read_word(*words)
        return merge(earlier, value) if isinstance(earlier, dict) and isinstance(value, dict) else value

    def _read_word(self, word: str) -> Any:
        if word in self.choices or word in self.synonyms:
            return self.choices.get(word, word)
        if get_origin(self.kind) is Literal:
            raise ValueError(f"{word} is not supported; choose from {', '.join(self.choices)}")
        if self.kind is bool:
            if word.lower() not in _SWITCHES:
                raise ValueError(f"must be true or false, not {word!r}")
            return _SWITCHES[word.lower()]
        if self.kind == Json and (str not in self.members or word.lstrip().startswith("{")):
            return _read_object(word)
        return _read_integer(word) if self.kind is int else float(word) if self.kind is float else word


def flags_of(options: type[Options], only: Container[str] | None = None) -> list[Flag]:
    """The fields, and unless `only` chooses among those, the conventions."""
    flags = []
    for each in (each for each in dataclasses.fields(options) if only is None or each.name in only):
        default = {True: "on", False: "off"}[each.default] if isinstance(each.default, bool) else each.default
        help = each.metadata["help"] + ("" if default is None else f" Default: {default}.")
        synonyms = options.synonyms.get(each.name, {})
        flags.append(Flag(each.name, each.type, help, _OTHER_FLAGS.get(each.name, ""), synonyms))
    return flags + (flags_for(options.conventions) if only is None else [])


def flags_for(conventions: Mapping[str, Convention]) -> list[Flag]:
    return [Flag(name, each.kind, each.help, each.flags) for name, each in conventions.items()]


def spell(name: str) -> str:
    """The flag for an option's name. A value may follow that, after `=`."""
    name, *value = name.partition("=")
    return "".join(["--", name.replace("_", "-"), *value])


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.8)
    return f"; did you mean {close[0]}?" if close else ""


def add_flags(group: argparse._ActionsContainer, flags: Iterable[Flag], *, apart: bool = False) -> list[Flag]:
    """Returns those that were added. A spelling that the parser already has keeps its meaning."""
    added, taken = [], group._option_string_actions
    for flag in flags:
        if spell(flag.name) not in taken:
            spellings = [spell(flag.name), *flag.others.split(), *([spell(f"no_{flag.name}")] * (flag.kind is bool))]
            group.add_argument(
                *(each for each in spellings if each not in taken), action=_Store, flag=flag, apart=apart
            )
            added.append(flag)
    return added


class Parser(argparse.ArgumentParser):
    """Also reads `--max_model_len`, `--switch false`, `-O3`, and `--flag.key value` for a key of a flag's JSON."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.flags: dict[str, Flag] = {}

    def add_options(self, title: str, flags: Iterable[Flag]) -> None:
        """Their values go to `args.options`, as some share a name with a command's own flags."""
        self.flags |= {flag.name: flag for flag in add_flags(self.add_argument_group(title), flags, apart=True)}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        if self._subparsers is None:  # a command's words are for its own parser
            end = words.index("--") if "--" in words else len(words)
            words = self._respell(words[:end]) + words[end:]
        if self.flags:
            given = vars(namespace or argparse.Namespace())
            namespace = argparse.Namespace(**given, options={}, spellings={}, last_words={})
        return super().parse_known_args(words, namespace)

    def _respell(self, words: list[str]) -> list[str]:
        respelled, known = [], self._option_string_actions
        while words:
            word = re.sub(r"^(-[A-Za-z])(\d+)$", r"\1=\2", words.pop(0))
            match = None if "." in word and word in known else _WORD.fullmatch(word)
            if not match or (" " in word and match[1].replace("_", "-") not in known):
                respelled.append(word)
                continue
            name = match[1] if match[1] in known else match[1].replace("_", "-")
            path, value = match[2].split(".")[1:], match[3]
            if (action := known.get(name)) is None and self.flags:  # argparse would read -tb as -t with the value b
                self.error(f"unrecognized arguments: {name}{suggest(name, known)}")
            is_switch = isinstance(action, _Store) and action.nargs == 0
            if words and value is None and (path or (is_switch and words[0].lower() in _SWITCHES)):
                value = words.pop(0)
            if path:
                value = _nest(path, value or "")
            elif isinstance(action, _Store) and is_switch and value is not None and value.lower() in _SWITCHES:
                opposite = spell(action.flag.name if action.negates(name) else f"no_{action.flag.name}")
                name, value = name if _SWITCHES[value.lower()] else opposite, None
            respelled.append(name if value is None else f"{name}={value}")
        return respelled


class _Store(argparse.Action):
    def __init__(self, option_strings: list[str], dest: str, flag: Flag, apart: bool) -> None:
        metavar = "KEY" if flag.name == "api_key" else _METAVARS.get(flag.kind, "N")
        super().__init__(
            option_strings,
            argparse.SUPPRESS,
            nargs=flag.nargs,
            help=argparse.SUPPRESS if flag.help is None else flag.help.replace("%", "%%"),
            metavar="{" + ",".join(flag.choices) + "}" if get_origin(flag.kind) is Literal else metavar,
        )
        self.flag, self._is_apart = flag, apart

    def negates(self, spelling: str) -> bool:
        return spelling.startswith("--no-") and spelling != spell(self.flag.name)

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, spelling: str | None = None
    ) -> None:
        name, given = self.flag.name, args.options if self._is_apart else vars(args)
        words = [values] if isinstance(values, str) else values or [str(not self.negates(spelling or ""))]
        try:
            given[name] = value = self.flag.read(words, given.get(name))
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        if self._is_apart:
            args.spellings[name] = spelling
            if self.flag.kind == list[str] and len(words) > 1:
                args.last_words[name] = len(value) - 1  # it may be MODEL


def _bare(kind: Any) -> Any:
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    return list[str] if get_origin(kind) is list else kind


def _read_integer(word: str) -> int:
    try:
        return int(word) if (size := read_size(word)) is None else size
    except ValueError:
        raise ValueError(f"must be an integer, such as 8192 or 8K, not {word!r}") from None


def _read_object(word: str) -> Json:
    try:
        value = json.loads(word)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"must be JSON, in single quotes in a shell: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    return value


def _unpack(word: str) -> list[Any]:
    """vLLM takes some lists as one word of JSON."""
    return list(json.loads(word)) if re.match(r'\s*\[\s*["\]]', word) else [word]


def _read_pairs(words: Sequence[str], earlier: Mapping[str, str]) -> dict[str, str]:
    pairs = dict(earlier)
    for word in words:
        name, _, path = word.partition("=")
        if word.lstrip().startswith("{"):  # vLLM's other form
            name, path = (str(_read_object(word).get(key) or "") for key in ("name", "path"))
        if not name or not path or name in pairs:
            raise ValueError(f"takes NAME=PATH with distinct names, not {word!r}")
        pairs[name] = path
    return pairs


def _nest(path: list[str], word: str) -> str:
    value: Any
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(word, word))
    except (ValueError, RecursionError):
        value = word
    for key in reversed(path):
        value = {key.replace("-", "_"): value}
    return json.dumps(value)

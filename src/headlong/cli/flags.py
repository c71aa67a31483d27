"""Flags that several commands share. One that was not given is absent from the namespace, so defaults live once."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from headlong.types.errors import OptionError
from headlong.types.options import EngineOptions, Options
from headlong.types.requests import SamplingParams

_METAVARS = {int: "N", float: "X", str: "NAME"}
_SAMPLING_FLAGS = {
    "max_tokens": (int, "Most tokens to generate; by default the model's setting, or the rest of the context."),
    "temperature": (float, "0 is greedy. By default the model's setting, or 1."),
    "top_k": (int, "Sample among the N likeliest tokens."),
    "top_p": (float, "Sample among the fewest likeliest tokens whose probabilities reach this sum."),
    "thinking_token_budget": (int, "Most tokens in a thought, which is then closed."),
    "seed": (int, "Makes sampling repeatable."),
}


def add_option_flags(
    parser: argparse.ArgumentParser,
    title: str,
    options: type[Options],
    only: Container[str] | None = None,
    **overrides: dict[str, Any],
) -> None:
    """`overrides` has keywords of `add_argument`, by option."""
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for field in (field for field in dataclasses.fields(options) if only is None or field.name in only):
        default = {True: "on", False: "off"}[field.default] if isinstance(field.default, bool) else field.default
        text = field.metadata["help"] + ("" if default is None else f" Default: {default}.")
        reading = _reading(field.type) | overrides.get(field.name, {})
        group.add_argument(_flag(field.name), help=text.replace("%", "%%"), **reading)


def given_options(args: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(options) if field.name in args}


def engine_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The engine options that were given, already checked."""
    EngineOptions.parse(given := given_options(args, EngineOptions))
    return given


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", argument_default=argparse.SUPPRESS)
    for name, (kind, text) in _SAMPLING_FLAGS.items():
        group.add_argument(_flag(name), type=kind, metavar=_METAVARS[kind], help=text)


def given_sampling(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `SamplingParams` that were given. They are checked now, before a model has been loaded."""
    from headlong.api import checks
    from headlong.api.params import ParamsReader

    params = SamplingParams(**(given := {name: getattr(args, name) for name in _SAMPLING_FLAGS if name in args}))
    reader = ParamsReader(tokenizer=None, vocab_size=1, eos_ids=frozenset())
    reader.sampling(params, reader.stops(params), beam_width=1, edited=False, masked=False)
    if params.max_tokens is not None:
        checks.integer("max_tokens", params.max_tokens, 1)
    if params.thinking_token_budget is not None:
        checks.integer("thinking_token_budget", params.thinking_token_budget, -1)
    return given


def add_lora_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", metavar="NAME", help="Use this one of the --lora-modules.")


def chosen_lora(args: argparse.Namespace) -> str | None:
    name: str | None = args.lora
    if name is not None and name not in getattr(args, "lora_modules", {}):
        raise OptionError(f"--lora {name} is not one of the names in --lora-modules")
    return name


def integer(low: int) -> Callable[[str], int]:
    """An argparse `type` for whole numbers from `low` up."""

    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < low:
            raise argparse.ArgumentTypeError(f"must be an integer of at least {low}, not {text!r}")
        return int(text)

    return read


def positive(text: str) -> float:
    """An argparse `type` for numbers above 0, infinity included."""
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def refuse_flags(names: Iterable[str], reason: str) -> None:
    if flags := ", ".join(map(_flag, names)):
        raise OptionError(f"{flags} cannot be used {reason}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _reading(annotation: Any) -> dict[str, Any]:
    """How argparse reads a value of this type. Ranges are left to `Options.parse`."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if Literal["auto"] in members:
        return {"type": lambda text: int(text) if text.isdecimal() else text, "metavar": "N"}
    [kind] = [member for member in members if member is not NoneType]
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is tuple:
        return {"type": int, "nargs": len(get_args(kind)), "metavar": "N"}
    if get_origin(kind) is list:
        return {"action": "extend", "nargs": "+", "metavar": "NAME"}
    if get_origin(kind) is dict:
        return {"action": _Pairs, "nargs": "+", "metavar": "NAME=PATH"}
    if get_origin(kind) is Literal:
        choices = ({"none": None} if NoneType in members else {}) | {value: value for value in get_args(kind)}
        return {"type": _one_of(choices), "metavar": "{" + ",".join(choices) + "}"}
    return {"type": kind, "metavar": _METAVARS[kind]}


class _Pairs(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        pairs = vars(args).setdefault(self.dest, {})
        for text in values:
            name, _, value = text.partition("=")
            if not name or not value or name in pairs:
                raise argparse.ArgumentError(self, f"takes NAME=PATH with distinct names, not {text!r}")
            pairs[name] = value


def _one_of(choices: dict[str, Any]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text} is not supported; choose from {', '.join(choices)}")
        return choices[text]

    return read

"""Flags that several commands share. One that was not given is absent from the namespace, so defaults live once."""

import argparse
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from headlong.cli.options import add_flags, flags_of, spell
from headlong.types.errors import OptionError
from headlong.types.options import Options
from headlong.types.requests import SamplingParams

_METAVARS = {int: "N", float: "X"}
_SAMPLING_FLAGS = {
    "max_tokens": (int, "Most tokens to generate; by default the model's setting, or the rest of the context."),
    "temperature": (float, "0 is greedy. By default the model's setting, or 1."),
    "top_k": (int, "Sample among the N likeliest tokens."),
    "top_p": (float, "Sample among the fewest likeliest tokens whose probabilities reach this sum."),
    "thinking_token_budget": (int, "Most tokens in a thought, which is then closed."),
    "seed": (int, "Makes sampling repeatable."),
}


def add_option_flags(parser: argparse._ActionsContainer, title: str, options: type[Options]) -> None:
    """For any parser or group: each option that is given becomes an attribute of the namespace."""
    group = parser.add_argument_group(title) if isinstance(parser, argparse.ArgumentParser) else parser
    add_flags(group, flags_of(options))


def given_options(args: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    """The keywords among the flags of `add_option_flags`."""
    return {flag.name: getattr(args, flag.name) for flag in flags_of(options) if flag.name in args}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", argument_default=argparse.SUPPRESS)
    for name, (kind, text) in _SAMPLING_FLAGS.items():
        group.add_argument(spell(name), type=kind, metavar=_METAVARS[kind], help=text)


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
    if name is not None and name not in args.engine.get("lora_modules", {}):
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
    if flags := ", ".join(map(spell, names)):
        raise OptionError(f"{flags} cannot be used {reason}")

"""A model and its engine options as one object, and their flags for a program's own parser."""

import argparse
from types import SimpleNamespace
from typing import Any, Self

from headlong.cli.flags import add_option_flags, given_options
from headlong.types.options import EngineOptions


class EngineArgs(SimpleNamespace):
    """Its attributes are the keywords of `LLM`, which checks them."""

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model=model, **options)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """An option whose flag is not given is absent from the parsed arguments."""
        parser.add_argument("--model", help="A Hugging Face id, a folder or a GGUF file.")
        add_option_flags(parser, "engine options", EngineOptions)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(args.model, **given_options(args, EngineOptions))


AsyncEngineArgs = EngineArgs

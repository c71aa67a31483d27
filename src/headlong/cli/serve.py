"""Serve a model over the APIs of OpenAI and TGI."""

import argparse
from typing import Any

from headlong.cli.flags import add_option_flags, engine_keywords, given_options
from headlong.server.options import ServerOptions

USAGE = "[options]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser, "server options", ServerOptions, api_key={"action": _Keys, "metavar": "KEY"})


def take_model_from_keys(args: argparse.Namespace) -> str | None:
    """In `--api-key KEY MODEL`, the flag has taken both words."""
    return args.api_key.pop(args.model_index) if "model_index" in args else None


def run(args: argparse.Namespace) -> int:
    from headlong.server.run import serve

    serve(args.model, engine_keywords(args), ServerOptions.parse(given_options(args, ServerOptions)))
    return 0


class _Keys(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if not all(key.strip() for key in values):  # said here, since `Options.parse` would quote the other keys
            raise argparse.ArgumentError(self, "a key cannot be empty")
        keys = vars(args).setdefault(self.dest, [])
        keys += values
        if len(values) > 1:
            args.model_index = len(keys) - 1

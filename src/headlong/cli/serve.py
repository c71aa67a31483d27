"""Serve a model over the APIs of OpenAI and TGI."""

import argparse

from headlong.cli.flags import add_option_flags, engine_keywords, given_options
from headlong.server.options import ServerOptions

USAGE = "[options]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser, "server options", ServerOptions)


def run(args: argparse.Namespace) -> int:
    from headlong.server.run import serve

    serve(args.model, engine_keywords(args), ServerOptions.parse(given_options(args, ServerOptions)))
    return 0

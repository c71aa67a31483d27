"""Serve a model from TGI's launch line: the flags and environment variables of text-generation-launcher."""

import argparse
import os
import sys

from headlong.cli.options import Parser, flags_of, spell
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.tgi.launcher import FLAGS, Launch
from headlong.types.options import EngineOptions
from headlong.workers.launch import as_leader

USAGE = "--model-id MODEL [options]"

_PREFIX = "tgi_"  # some flags share an engine option's name, and not its values


def add_flags(parser: Parser) -> None:
    """TGI's flags come first, so that they keep their meaning where an engine option has the same name."""
    group = parser.add_argument_group(
        "TGI's options", "Each is also read from the environment: --max-best-of from MAX_BEST_OF."
    )
    for name, flag in FLAGS.items():
        group.add_argument(
            *(["-p"] if name == "port" else ["-e"] if name == "env" else []),
            "--" + name.replace("_", "-"),
            dest=_PREFIX + name,
            action="extend" if name == "api_key" else "append",
            nargs="+" if name == "api_key" else "?" if flag.is_switch else None,
            const="true" if flag.is_switch else None,
            metavar="BOOL" if flag.is_switch else "VALUE",
            help=flag.help + (f" Default: {flag.default}." if flag.default else ""),
        )
    parser.add_options("engine options", flags_of(EngineOptions))


def run(args: argparse.Namespace) -> int:
    given = {name: values for name in FLAGS if (values := getattr(args, _PREFIX + name))}
    launch = Launch.read(given, os.environ)
    engine, idle = EngineOptions.translate(args.options)
    EngineOptions.parse(engine)
    for note in (*launch.notes, *(f"{spell(name)} has no effect here" for name in idle)):
        print(f"headlong: {note}", file=sys.stderr)
    if launch.hub_cache:
        os.environ["HF_HUB_CACHE"] = launch.hub_cache  # the Hub's client reads it on import
    if token := os.environ.get("HF_API_TOKEN"):  # TGI's older name, which outranks the newer
        os.environ["HF_TOKEN"] = token
    engine = launch.engine | engine
    if launch.adapters:
        engine["lora_modules"] = launch.fetch_adapters() | engine.get("lora_modules", {})
    with as_leader(launch.model, EngineOptions.parse(engine)):
        from headlong.server.run import serve

        serve([ListedModel(launch.model, engine)], ServerOptions.parse(launch.server))
    return 0

"""Picks the subcommand, and turns expected failures into one line and an exit status."""

import argparse
import os
import sys
from collections.abc import Sequence

from headlong.cli import bench, chat, generate, serve, tgi, train
from headlong.cli.options import Parser, flags_of
from headlong.cli.settings import CONFIG, MODEL, settle
from headlong.types.errors import HeadlongError, OptionError
from headlong.types.options import EngineOptions
from headlong.types.version import version
from headlong.workers.launch import as_leader

COMMANDS = {"serve": serve, "tgi": tgi, "generate": generate, "chat": chat, "bench": bench, "train-drafter": train}

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _run(read_command_line(argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Otherwise the interpreter flushes into the same pipe as it exits, and complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (HeadlongError, OSError) as error:
        print(f"headlong: {_explain(error)}", file=sys.stderr)
        return 1
    return status


def read_command_line(argv: Sequence[str] | None) -> argparse.Namespace:
    """Adds the settled `model` and its `engine` keywords, and for `serve` all `models` and the `server` keywords."""
    args = make_parser().parse_args(argv)
    if args.command != "tgi":
        args.models, args.server, idle = settle(args, args.parser.flags, os.environ)
        if not args.models:
            args.parser.error("the following arguments are required: MODEL")
        if len(args.models) > 1 and args.command != "serve":
            raise OptionError(f"{args.command} runs one model, and --config lists {len(args.models)}")
        args.model, args.engine = args.models[0].model, args.models[0].engine
        if idle:
            print(f"headlong: these have no effect here: {', '.join(idle)}", file=sys.stderr)
    return args


def _run(args: argparse.Namespace) -> int:
    if args.command == "tgi":  # which has yet to find its model and options
        return tgi.run(args)
    with as_leader(args.model, EngineOptions.parse(args.engine)):
        status: int = COMMANDS[args.command].run(args)
    return status


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="headlong", description="Run language models on CPUs and NVIDIA GPUs.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"headlong {version()}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for name, module in COMMANDS.items():
        is_launcher = module is tgi  # which names the model, and some engine options, in TGI's way
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            usage=f"%(prog)s {'' if is_launcher else 'MODEL '}{module.USAGE}",
            allow_abbrev=False,
        )
        module.add_flags(command)
        if not is_launcher:
            help, count = "A Hugging Face id, a folder or a GGUF file.", "*" if module is serve else "?"
            command.add_argument("model", metavar="MODEL", nargs=count, help=help)
            command.add_options(
                "engine options", [MODEL, CONFIG, *flags_of(EngineOptions, getattr(module, "ENGINE_FLAGS", None))]
            )
            command.set_defaults(parser=command)
    return parser


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)

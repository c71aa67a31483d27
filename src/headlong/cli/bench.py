"""Measure throughput and latency on random prompts, of the engine or of a server."""

import argparse
import math
import os
import random
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from headlong.bench.workload import Workload
from headlong.cli.flags import integer, positive, refuse_flags
from headlong.types.errors import OptionError

if TYPE_CHECKING:
    from headlong.bench.report import BenchReport

USAGE = "--input-len N --output-len N --num-prompts N [--url URL] [options]"

_KEY_VARIABLE = "HEADLONG_API_KEY"  # not OPENAI_API_KEY, which would go unasked to any URL
_TIMEOUT = 600


def add_flags(parser: argparse.ArgumentParser) -> None:
    count = integer(1)
    parser.add_argument("--input-len", type=count, metavar="N", required=True, help="Tokens in each prompt.")
    parser.add_argument("--output-len", type=count, metavar="N", required=True, help="Tokens to generate for each.")
    parser.add_argument("--num-prompts", type=count, metavar="N", required=True, help="How many requests to time.")
    parser.add_argument("--concurrency", type=count, metavar="N", help="Most requests open at once; by default all.")
    parser.add_argument(
        "--request-rate",
        type=positive,
        metavar="X",
        default=math.inf,
        help="Requests a second, arriving at random. Default: inf, as fast as --concurrency allows.",
    )
    parser.add_argument(
        "--seed", type=integer(0), metavar="N", help="Chooses prompts and arrivals. Default: 0; with --url, a new one."
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the report to this file.")
    server = parser.add_argument_group("a server in place of the engine")
    server.add_argument("--url", help="Of an OpenAI-compatible server. MODEL is then the name that it serves.")
    server.add_argument("--chat", action="store_true", default=None, help="Use chat completions.")
    server.add_argument("--api-key", metavar="KEY", help=f"Sent as a bearer token; by default ${_KEY_VARIABLE}.")
    server.add_argument("--timeout", type=positive, metavar="X", help=f"Seconds for a request. Default: {_TIMEOUT}.")


def run(args: argparse.Namespace) -> int:
    from headlong.bench.table import format_report

    if args.json:
        _check_writable(args.json)
    report = _on_engine(args) if args.url is None else _on_server(args)
    if args.json:
        args.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    print(format_report(report))
    return 1 if report.failed else 0


def _on_engine(args: argparse.Namespace) -> "BenchReport":
    refuse_flags((name for name in ("chat", "api_key", "timeout") if getattr(args, name) is not None), "without --url")
    from headlong.api.executor import Executor
    from headlong.bench.local import measure, report_on_engine
    from headlong.cli.progress import Progress

    keywords, workload = args.engine, _workload(args, default_seed=0)
    with Executor(args.model, **keywords) as executor, Progress("Measuring", workload.num_prompts) as progress:
        measurement = measure(executor, workload, progress.advance)
    return report_on_engine(args.model, keywords, executor.info, workload, measurement)


def _on_server(args: argparse.Namespace) -> "BenchReport":
    refuse_flags((name for name in args.options if name != "model"), "with --url: a server has its own engine options")
    from headlong.bench.endpoint import Endpoint
    from headlong.bench.remote import measure_server
    from headlong.bench.report import make_report
    from headlong.cli.progress import Progress

    key = args.api_key or os.environ.get(_KEY_VARIABLE)
    endpoint = Endpoint(args.url, args.model, chat=bool(args.chat), api_key=key, timeout=args.timeout or _TIMEOUT)
    workload = _workload(args, default_seed=random.randrange(2**32))  # a server's prefix cache outlives a run
    with Progress("Measuring", workload.num_prompts) as progress:
        measurement = measure_server(endpoint, workload, progress.advance)
    return make_report(args.model, workload, measurement, url=endpoint.url)


def _workload(args: argparse.Namespace, default_seed: int) -> Workload:
    return Workload(
        input_len=args.input_len,
        output_len=args.output_len,
        num_prompts=args.num_prompts,
        concurrency=min(args.concurrency or args.num_prompts, args.num_prompts),
        seed=default_seed if args.seed is None else args.seed,
        request_rate=args.request_rate if math.isfinite(args.request_rate) else None,
    )


def _check_writable(path: Path) -> None:
    """Touches nothing, so that a failed run leaves an earlier report as it was."""
    if not path.parent.is_dir():
        raise OptionError(f"--json {path}: the folder {path.parent} does not exist")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OptionError(f"--json {path} is not a file that can be written")

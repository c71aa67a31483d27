"""Measure throughput and latency on random prompts."""

import argparse
import os
from pathlib import Path

import msgspec

from headlong.cli.flags import engine_keywords, integer
from headlong.types.errors import OptionError

USAGE = "--input-len N --output-len N --num-prompts N [options]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    count = integer(1)
    parser.add_argument("--input-len", type=count, metavar="N", required=True, help="Tokens in each prompt.")
    parser.add_argument("--output-len", type=count, metavar="N", required=True, help="Tokens to generate for each.")
    parser.add_argument("--num-prompts", type=count, metavar="N", required=True, help="How many requests to time.")
    parser.add_argument("--concurrency", type=count, metavar="N", help="Requests open at once; by default all.")
    parser.add_argument("--seed", type=integer(0), metavar="N", default=0, help="Chooses the prompts. Default: 0.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the report to this file.")


def run(args: argparse.Namespace) -> int:
    from headlong.api.executor import Executor
    from headlong.bench.driver import measure
    from headlong.bench.report import format_report, make_report
    from headlong.bench.workload import Workload
    from headlong.cli.progress import Progress

    keywords = engine_keywords(args)
    if args.json:
        _check_writable(args.json)
    workload = Workload(
        input_len=args.input_len,
        output_len=args.output_len,
        num_prompts=args.num_prompts,
        concurrency=min(args.concurrency or args.num_prompts, args.num_prompts),
        seed=args.seed,
    )
    with Executor(args.model, **keywords) as executor, Progress("Measuring", workload.num_prompts) as progress:
        measurement = measure(executor, workload, progress.advance)
    report = make_report(args.model, keywords, executor.info, workload, measurement)
    if args.json:
        args.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    print(format_report(report))
    return 0


def _check_writable(path: Path) -> None:
    """Touches nothing, so that a failed run leaves an earlier report as it was."""
    if not path.parent.is_dir():
        raise OptionError(f"--json {path}: the folder {path.parent} does not exist")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OptionError(f"--json {path} is not a file that can be written")

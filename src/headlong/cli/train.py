"""Train a drafter for a model, to pass as --draft-model."""

import argparse
import math
import sys
from pathlib import Path

from headlong.types.options import EngineOptions

USAGE = "--kind KIND --output DIR [options]"
ENGINE_FLAGS = ("revision", "device", "dtype", "quantization", "threads")


def add_flags(parser: argparse.ArgumentParser) -> None:
    kinds = ["medusa", "eagle", "eagle3", "redrafter"]
    parser.add_argument("--kind", choices=kinds, required=True, help="The drafter's architecture.")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", required=True, help="A new folder, or an unfinished run's."
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help="JSON lines with prompt or messages. By default the model writes its own.",
    )
    parser.add_argument("--minutes", type=_minutes, metavar="M", default=30.0, help="For the whole run. Default: 30.")


def run(args: argparse.Namespace) -> int:
    from headlong.cli.progress import Progress
    from headlong.training.trainer import Trainer

    options, seconds = EngineOptions.parse(args.engine), 60 * args.minutes
    trainer = Trainer(args.model, options, args.kind, args.output, args.data, seconds)
    if spent := int(trainer.spent):
        print(f"Resuming at second {spent:,} of {math.ceil(seconds):,}.", file=sys.stderr)
    with Progress("Starting", math.ceil(seconds)) as progress:
        score = trainer.complete(lambda label: progress.update(label, int(trainer.spent)))
    print(f"Saved in {args.output}. At {score.num_positions:,} positions in greedy answers to held-out prompts:")
    print(f"  its best guess is accepted at {score.accepted[0]:.1%}, and the commonest token at {score.commonest:.1%}")
    print(f"  a chain of {len(score.accepted)} guesses gives {1 + sum(score.accepted):.2f} tokens a step")
    if score.accepted[0] <= score.commonest:
        print("That is too weak to be of use. Train another with more --minutes, or more --data.", file=sys.stderr)
    return 0


def _minutes(text: str) -> float:
    try:
        if 0 < 60 * (minutes := float(text)) < math.inf:
            return minutes
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")

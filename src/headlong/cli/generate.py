"""Continue one prompt, or every prompt in a file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from headlong.cli.flags import add_lora_flag, add_sampling_flags, chosen_lora, given_sampling
from headlong.types.errors import EngineError, OptionError
from headlong.types.outputs import FinishReason
from headlong.types.requests import Request

if TYPE_CHECKING:
    from headlong.api.executor import Executor

USAGE = "(--prompt TEXT | --input FILE --output FILE) [options]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="Stream this text's continuation to standard output.")
    source.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help="One prompt a line, JSON Lines (also OpenAI's), a JSON array, CSV or TSV.",
    )
    parser.add_argument("--decoder-prompt", metavar="TEXT", help="How an encoder-decoder's output is to begin.")
    parser.add_argument("--output", type=Path, metavar="FILE", help="For the results. An unfinished one is resumed.")
    parser.add_argument(
        "--input-format",
        choices=("text", "jsonl", "json", "csv", "tsv"),
        help="By default, told from the input's name and first line.",
    )
    parser.add_argument("--input-encoding", metavar="NAME", help="Such as windows-1252; by default UTF-8, -16 or -32.")
    parser.add_argument("--served-model-name", metavar="NAME", help="The input's name for the model; by default MODEL.")
    add_lora_flag(parser)
    add_sampling_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.input and not args.output:
        raise OptionError("--input needs --output")
    if not args.input and (args.output or args.input_format or args.input_encoding or args.served_model_name):
        raise OptionError(
            "--output, --input-format, --input-encoding and --served-model-name go with --input, not with --prompt"
        )
    if args.input and args.decoder_prompt is not None:
        raise OptionError("--decoder-prompt goes with --prompt; in a file, give each line its decoder_prompt")
    return _run_file(args) if args.input else _run_prompt(args)


def _run_prompt(args: argparse.Namespace) -> int:
    from headlong.api.executor import Executor
    from headlong.inputs.text.sources import require_text_input

    flags, lora = given_sampling(args), chosen_lora(args)
    with Executor(args.model, **args.engine) as executor:
        require_text_input(executor.info.model)
        params = executor.get_default_sampling_params(lora, **flags)
        request = Request(args.prompt, params, streaming=True, lora=lora, decoder_prompt=args.decoder_prompt)
        print_answer(executor, executor.submit(request))
    return 0


def _run_file(args: argparse.Namespace) -> int:
    from headlong.cli.batch.job import run_job
    from headlong.cli.batch.lines import open_prompts
    from headlong.cli.batch.records import Defaults

    sampling, keywords = given_sampling(args), args.engine
    defaults = Defaults(args.served_model_name or args.model, chosen_lora(args), sampling)
    if defaults.model in keywords.get("lora_modules", {}):
        raise OptionError(f"--lora-modules names {defaults.model}, which is the model's own name")
    with open_prompts(args.input, args.input_format, args.input_encoding) as prompts:
        failures = run_job(args.model, keywords, defaults, prompts, args.output)
    return 1 if failures else 0


class PrintedAnswer(NamedTuple):
    text: str
    total_tokens: int  # including the prompt that it continues
    finish_reason: FinishReason


def print_answer(executor: "Executor", request_id: int) -> PrintedAnswer:
    """Prints one request's text as it is generated."""
    from headlong.inputs.text.sources import continued_tokens  # which `--help` need not wait for

    text, num_tokens = "", 0
    while True:
        for update in executor.pull(request_id):
            [piece] = update.outputs
            text += piece.text
            num_tokens += len(piece.token_ids)
            print(piece.text, end="\n" if update.finished else "", flush=True)
            if update.error:
                raise EngineError(update.error)
            if piece.finish_reason:
                return PrintedAnswer(text, len(continued_tokens(update)) + num_tokens, piece.finish_reason)

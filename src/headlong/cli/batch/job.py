"""Runs the lines that have no good result yet, and writes each result when it finishes."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from headlong.api.async_llm import AsyncLLM
from headlong.api.client import find_files
from headlong.cli.batch.answers import BatchRunner
from headlong.cli.batch.fingerprints import Setup, describe_flag, identify_setup
from headlong.cli.batch.lines import Line, PromptFile
from headlong.cli.batch.output import OutputFile, open_output
from headlong.cli.batch.records import Defaults
from headlong.cli.batch.released import ReleasedLLM, identify_released_setup, infer_max_model_lens
from headlong.cli.batch.results import Json, encode, find_problem
from headlong.cli.batch.resume import EarlierResults
from headlong.cli.progress import Progress
from headlong.inputs.text.sources import require_text_input
from headlong.types.errors import OptionError
from headlong.types.messages import EngineInfo
from headlong.types.options import EngineOptions

Results: TypeAlias = AsyncGenerator[tuple[Line, Json], None]


def run_job(model: str, keywords: Mapping[str, Any], defaults: Defaults, prompts: PromptFile, target: Path) -> int:
    """Returns how many lines failed."""
    options = EngineOptions.parse(keywords)
    with open_output(target, prompts.path) as output:
        earlier = output.earlier
        earlier.check_input(prompts)
        defaults = defaults._replace(released=earlier.released_defaults)
        folder, options = find_files(model, options)
        if earlier.released_setups:
            earlier.check_setup(identify_released_setup(folder, options, defaults, prompts.format))
        earlier.check_setup(setup := identify_setup(folder, options, defaults, prompts.format))
        left = sum(1 for _ in prompts) - len(earlier.inputs)
        if earlier.size:
            _say_what_is_left(earlier, left)

        # With nothing left, the engine starts only to show whether other flags come to the same settings.
        if left or any(each.flags != setup.flags for each in earlier.setups):
            with _start_engine(model, keywords, earlier) as llm:
                if not (pooler := llm.info.model.pooler):
                    require_text_input(llm.info.model)
                elif defaults.sampling:
                    flag = min(defaults.sampling).replace("_", "-")
                    raise OptionError(f"--{flag} is for a model that generates, and this one is {pooler.kind}")
                earlier.check_setup(setup := setup.settle(llm.info))
                _check_released_length(earlier, prompts, defaults, llm.info)
                if left:
                    lines = (line for line in prompts if line.number not in earlier.inputs)
                    answers = BatchRunner(llm, prompts, defaults, options.max_queued_requests).run(lines)
                    return _run(llm, answers, left, setup, output, prompts)
        if earlier.failures:  # of lines that the input no longer has
            output.append(b"")
    return 0


def _say_what_is_left(earlier: EarlierResults, left: int) -> None:
    retried = f", and {len(earlier.failures):,} that failed" if earlier.failures else ""
    _say(f"{earlier.path} has {len(earlier.inputs):,} good results{retried}; {left:,} lines are left.")
    if left and earlier.released_defaults:
        _say("It was begun by Headlong 0.1.0, so it keeps that release's sampling defaults.")


def _start_engine(model: str, keywords: Mapping[str, Any], earlier: EarlierResults) -> AsyncLLM:
    """A `max_model_len` that was left to the engine is kept, so that the same command resumes with more memory free.

    Ranks that a launcher started have read their own flags, and all must agree. They get only the check.
    """
    options, start = EngineOptions.parse(keywords), ReleasedLLM if earlier.released_defaults else AsyncLLM
    length = next((each.engine.get("max_model_len") for each in earlier.setups if "max_model_len" not in each.flags), 0)
    if not length or options.max_model_len or options.num_ranks > 1:
        return start(model, **keywords)
    try:
        return start(model, **keywords, max_model_len=length)
    except OptionError as error:
        if "max_model_len" not in str(error):
            raise
        raise OptionError(
            f"--output {earlier.path} holds results made with a max_model_len of {length}, and {error}; "
            "give the KV cache more room, or choose another --output"
        ) from None


def _check_released_length(earlier: EarlierResults, prompts: PromptFile, defaults: Defaults, info: EngineInfo) -> None:
    if earlier.released_cutoffs and not info.model.encoder:
        lengths, length = infer_max_model_lens(earlier.released_cutoffs, prompts, defaults), info.limits.max_model_len
        if lengths and length not in lengths:  # the release may itself have mixed several
            earlier.refuse([describe_flag("max_model_len", max(lengths), length)])


def _run(llm: AsyncLLM, answers: Results, count: int, setup: Setup, output: OutputFile, prompts: PromptFile) -> int:
    began = time.monotonic()
    pools = llm.info.model.pooler is not None
    with Progress("Pooling" if pools else "Generating", count) as progress:
        try:
            failures = asyncio.run(_write_all(answers, setup, output, prompts, progress))
        except BaseException:
            if output.can_resume:
                _say(f"Stopped early. The same command resumes from the results in {output.earlier.path}.")
            raise
    seconds, stats = time.monotonic() - began, llm.stats()
    work = f"{stats.prompt_tokens:,} tokens read" if pools else f"{stats.generated_tokens:,} tokens generated"
    _say(f"{count - failures:,} completed and {failures:,} failed in {seconds:.1f} s, with {work}.")
    return failures


async def _write_all(
    answers: Results, setup: Setup, output: OutputFile, prompts: PromptFile, progress: Progress
) -> int:
    failures = 0
    async with contextlib.aclosing(answers):
        async for line, fields in answers:
            output.append(encode(setup, line, fields))
            if (problem := find_problem(fields)) is not None:
                failures += 1
                _say(f"{prompts.path}, {prompts.place(line.number)}: {problem}")
            progress.advance()
    output.sync()
    return failures


def _say(message: str) -> None:
    print(message, file=sys.stderr)

"""Runs the lines that have no result yet, and writes each result when it finishes."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Any

from headlong.api.async_llm import AsyncLLM
from headlong.cli.batch.answers import Answers
from headlong.cli.batch.fingerprints import Setup, identify_setup
from headlong.cli.batch.lines import Line, PromptFile
from headlong.cli.batch.output import OutputFile, open_output
from headlong.cli.batch.records import Defaults
from headlong.cli.batch.results import Json, encode, find_problem
from headlong.cli.progress import Progress
from headlong.text.sources import require_text_input
from headlong.types.options import EngineOptions


def run_job(model: str, keywords: Mapping[str, Any], defaults: Defaults, prompts: PromptFile, target: Path) -> int:
    """Returns how many lines failed, in this run or before it."""
    options = EngineOptions.parse(keywords)
    with open_output(target, prompts.path) as output:
        earlier = output.earlier
        earlier.check_input(prompts)
        earlier.check_setup(setup := identify_setup(model, options, defaults, prompts.format))
        done = len(earlier.inputs)
        left = sum(1 for _ in prompts) - done
        if done:
            _say(f"{target} has {done:,} results, of which {earlier.failures:,} failed; {left:,} lines are left.")
        if not left:
            return earlier.failures

        with AsyncLLM(model, **keywords) as llm, Progress("Generating", left) as progress:
            require_text_input(llm.info.model)
            began = time.monotonic()
            lines = (line for line in prompts if line.number not in earlier.inputs)
            answers = Answers(llm, prompts, defaults, options.max_queued_requests).run(lines)
            try:
                failures = asyncio.run(_write_all(answers, setup, output, prompts.path, progress))
            except BaseException:
                if output.can_resume:
                    _say(f"Stopped early. The same command resumes from the results in {target}.")
                raise
            seconds, tokens = time.monotonic() - began, llm.stats().generated_tokens
    _say(f"{left - failures:,} completed and {failures:,} failed in {seconds:.1f} s, with {tokens:,} tokens generated.")
    return earlier.failures + failures


async def _write_all(
    answers: AsyncGenerator[tuple[Line, Json], None], setup: Setup, output: OutputFile, source: Path, progress: Progress
) -> int:
    failures = 0
    async with contextlib.aclosing(answers):
        async for line, fields in answers:
            output.append(encode(setup, line, fields))
            if (problem := find_problem(fields)) is not None:
                failures += 1
                _say(f"{source}, line {line.number}: {problem}")
            progress.advance()
    output.sync()
    return failures


def _say(message: str) -> None:
    print(message, file=sys.stderr)

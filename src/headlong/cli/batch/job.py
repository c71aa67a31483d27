"""Feeds a file's prompts to the engine as fast as it takes them, and writes each result when it finishes."""

import sys
import time

from headlong.api.executor import Executor
from headlong.cli.batch.lines import Line, PromptFile
from headlong.cli.batch.records import Defaults, parse_record, read_lora, read_params, read_prompt
from headlong.cli.batch.results import Origin, ResultFile
from headlong.cli.progress import Progress
from headlong.types.errors import ModelError, QueueFullError, RequestError
from headlong.types.requests import Request

# Open requests for each one that can run: enough that the batch never waits for the file, and no more, to save memory.
_READ_AHEAD = 4


def run_job(executor: Executor, prompts: PromptFile, defaults: Defaults, results: ResultFile) -> int:
    """Returns how many lines failed."""
    began = time.monotonic()
    with Progress("Generating", prompts.count) as progress:
        job = _Job(executor, prompts, defaults, results, progress)
        job.run()
    print(
        f"{job.completed:,} completed and {job.failed:,} failed in {time.monotonic() - began:.1f} s, "
        f"with {executor.stats().generated_tokens:,} tokens generated.",
        file=sys.stderr,
    )
    return job.failed


class _Job:
    def __init__(
        self, executor: Executor, prompts: PromptFile, defaults: Defaults, results: ResultFile, progress: Progress
    ) -> None:
        self.completed = 0
        self.failed = 0
        self._executor = executor
        self._prompts = prompts
        self._defaults = defaults
        self._results = results
        self._progress = progress
        self._open = 0

    def run(self) -> None:
        window = _READ_AHEAD * self._executor.info.limits.max_num_seqs
        for line in self._prompts.lines:
            self._start(line)
            self._collect(wait=self._open >= window)
        while self._open:
            self._collect(wait=True)

    def _start(self, line: Line) -> None:
        origin = Origin(line.number)
        try:
            record = parse_record(line, self._prompts.format)
            origin = Origin(line.number, record.get("id"))
            params = read_params(record, self._defaults.params)
            lora = read_lora(record, self._defaults, self._executor.list_loras())
            prompt = read_prompt(record, self._executor.get_tokenizer)
            self._submit(Request(prompt, params, lora=lora, client_id=origin))
        except (RequestError, ModelError) as error:
            self._results.write_refusal(origin, str(error))
            self._count(origin, str(error))

    def _submit(self, request: Request) -> None:
        while True:
            try:
                self._executor.submit(request)
            except QueueFullError:
                self._collect(wait=True)
            else:
                self._open += 1
                return

    def _collect(self, *, wait: bool) -> None:
        for output in self._executor.pull(timeout=None if wait else 0):
            self._open -= 1
            self._results.write_output(output.client_id, output)
            self._count(output.client_id, output.error)

    def _count(self, origin: Origin, error: str | None) -> None:
        if error:
            self.failed += 1
            print(f"{self._prompts.path}, line {origin.line}: {error}", file=sys.stderr)
        else:
            self.completed += 1
        self._progress.advance()

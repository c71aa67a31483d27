"""The output file. People keep these, so a field may be added, but changing or removing one needs a new `version`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from headlong.types.errors import OptionError
from headlong.types.outputs import CompletionOutput, Logprob, RequestOutput

VERSION = 1


class Origin(NamedTuple):
    """Ties a result to its input, since results are written in the order in which they finish."""

    line: int
    id: Any = None


class ResultFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write_output(self, origin: Origin, output: RequestOutput) -> None:
        fields: dict[str, Any] = {"outputs": [_completion(completion) for completion in output.outputs]}
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [position and _logprobs(position) for position in output.prompt_logprobs]
        self._write(origin, **fields, prompt_tokens=len(output.prompt_token_ids), error=output.error)

    def write_refusal(self, origin: Origin, problem: str) -> None:
        self._write(origin, outputs=[], prompt_tokens=None, error=problem)

    def _write(self, origin: Origin, **fields: Any) -> None:
        self._file.write(msgspec.json.encode({"version": VERSION, **origin._asdict(), **fields}) + b"\n")
        self._file.flush()  # a job that is killed keeps all that it had finished


@contextlib.contextmanager
def open_results(path: Path, input_path: Path) -> Iterator[ResultFile]:
    if path.exists() and path.samefile(input_path):
        raise OptionError(f"--output {path} is the input file")
    with path.open("ab") as file:  # appending destroys nothing, whoever else has begun to write here
        if os.fstat(file.fileno()).st_size:
            raise OptionError(f"--output {path} is not empty; remove it or choose another name")
        yield ResultFile(file)


def _completion(output: CompletionOutput) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
    }
    if output.logprobs is not None:
        fields["logprobs"] = [_logprobs(position) for position in output.logprobs]
    return fields


def _logprobs(position: dict[int, Logprob]) -> list[dict[str, Any]]:
    return [{"token_id": id, "logprob": entry.logprob, "rank": entry.rank} for id, entry in position.items()]

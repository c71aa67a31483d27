"""Reads what earlier runs left in the output, and refuses a file that is anything else."""

import codecs
import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from headlong.cli.batch.fingerprints import Setup, identify_line
from headlong.cli.batch.lines import PromptFile
from headlong.cli.batch.results import OPENING, VERSION, find_problem
from headlong.types.errors import OptionError

_BLANK = b" \t\r\n\0\x1a"  # a power cut may leave zeros at the end of a file, and Windows a Ctrl-Z
_WAY_OUT = "choose another name, or remove it to start over"


class _Stamp(msgspec.Struct):
    version: int
    setup: Setup
    input: str
    line: int


@dataclass
class Earlier:
    path: Path
    inputs: dict[int, str] = field(default_factory=dict)  # the fingerprint of each finished line, by its number
    setups: set[Setup] = field(default_factory=set)
    failures: int = 0
    size: int = 0  # of the part to keep. After it comes at most one torn result
    ends_in_newline: bool = True

    def check_input(self, prompts: PromptFile) -> None:
        same = {line.number for line in prompts if self.inputs.get(line.number) == identify_line(line)}
        if changed := self.inputs.keys() - same:
            raise OptionError(
                f"--output {self.path} holds results of another input: line {min(changed)} of {prompts.path} "
                f"is not what it was; {_WAY_OUT}"
            )

    def check_setup(self, setup: Setup) -> None:
        if any(earlier.model != setup.model for earlier in self.setups):
            raise OptionError(f"--output {self.path} holds results of another model or other adapters; {_WAY_OUT}")
        if self.setups - {setup}:
            raise OptionError(
                f"--output {self.path} holds results made with other sampling flags, --lora, --input-format, "
                f"--dtype, --quantization, --tensor-parallel-size or --numa-shards; give the same ones, {_WAY_OUT}"
            )


def read_earlier(path: Path) -> Earlier:
    """Allows for what an editor may have done to the file, short of changing its encoding."""
    earlier, offset, torn = Earlier(path), 0, None
    with path.open(encoding="latin-1", newline="") as file:  # a character for each byte, and any line ending
        for number, text in enumerate(file, start=1):
            offset += len(text)
            if not (content := text.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip(_BLANK)):
                if not earlier.inputs and text.strip("\r\n\t \xef\xbb\xbf"):
                    raise OptionError(f"--output {path} is not a file of results; {_WAY_OUT}")
                continue
            if torn is not None:
                raise OptionError(f"--output {path} is damaged at line {torn}; delete that line to have it redone")
            try:
                fields = msgspec.json.decode(content)
                stamp = msgspec.convert(fields, _Stamp, strict=False)  # a table may have made 3.0 of 3
            except (ValueError, RecursionError):
                if not _is_torn(content):
                    raise OptionError(f"--output {path} {_describe(content, number, earlier)}") from None
                torn = number
                continue
            if stamp.version != VERSION:
                raise OptionError(f"--output {path} has results of version {stamp.version}, not {VERSION}; {_WAY_OUT}")
            earlier.inputs[stamp.line] = stamp.input
            earlier.setups.add(stamp.setup)
            earlier.failures += find_problem(fields) is not None
            earlier.size = offset - (len(text) - len(text.rstrip("\0\x1a")))
            earlier.ends_in_newline = text.endswith(("\n", "\r"))
    return earlier


def _is_torn(content: bytes) -> bool:
    """Whether this is the start of one of our results, and holds no whole one."""
    if not OPENING.startswith(content[: len(OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(content.decode("latin-1"))
    except json.JSONDecodeError as error:  # a fault before the closing brace comes from an edit, not from a cut
        return error.msg.startswith("Unterminated string") or b"}" not in content[error.pos :]
    except (ValueError, RecursionError):
        pass
    return False


def _describe(content: bytes, number: int, earlier: Earlier) -> str:
    if earlier.inputs:
        return f"has something that is not a result at line {number}; delete that line to resume"
    if json.detect_encoding(content).startswith(("utf-16", "utf-32")):
        return "is not UTF-8; if it holds results, save it as UTF-8 to resume, and if not choose another name"
    return f"is not empty, and its line {number} is not a result that can be resumed; {_WAY_OUT}"

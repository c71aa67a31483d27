"""Runs llama.cpp's tools, and names the formats in which the two engines are compared."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from common import SMOL_360M

from headlong import LLM

FOLDER_HELP = """
DIR is a llama.cpp build folder with converted models in it:

  bin/llama-bench, bin/llama-batched-bench,   CMake targets of a Release build with GGML_NATIVE=ON. A generic
  bin/llama-perplexity                        binary may lack this CPU's instructions, and is no fair peer.
  SmolLM2-360M-Instruct-F16.gguf              from the model's folder, by convert_hf_to_gguf.py --outtype f16
  SmolLM2-360M-Instruct-TYPE.gguf             from that file, by llama-quantize: Q8_0, Q4_0 and Q4_K_M
"""


class Format(NamedTuple):
    gguf_type: str
    options: dict[str, Any] | None  # with which Headlong loads the original; None runs llama.cpp's own file

    def file(self, folder: Path) -> Path:
        return folder / f"{Path(SMOL_360M).name}-{self.gguf_type}.gguf"

    def start(self, folder: Path, **options: Any) -> LLM:
        model = self.file(folder) if self.options is None else SMOL_360M
        return LLM(model, device="cpu", speculate="off", **(self.options or {}), **options)


FORMATS = {
    "16-bit": Format("F16", {}),
    "int8": Format("Q8_0", {"quantization": "int8"}),
    "int4": Format("Q4_0", {"quantization": "int4"}),
    "Q4_K_M": Format("Q4_K_M", None),
    "fp8-cache": Format("F16", {"kv_cache_dtype": "fp8"}),
}


def run_tool(tool: str, file: Path, *arguments: Any) -> list[str]:
    """The lines that it prints, on either stream, for a model that lies in the build folder."""
    if not (program := file.parent / "bin" / tool).exists():
        sys.exit(f"{program} is missing; --help says what the folder must hold")
    command = [program, "-m", file, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    lines = [*done.stdout.splitlines(), *done.stderr.splitlines()]
    if done.returncode:
        sys.exit("\n".join([f"{tool} failed with status {done.returncode}:", *lines[-5:]]))
    return lines


def figures(lines: list[str], key: str) -> list[float]:
    """From the JSON rows among a tool's logs."""
    return [json.loads(line[line.find("{") :])[key] for line in lines if f'"{key}"' in line]

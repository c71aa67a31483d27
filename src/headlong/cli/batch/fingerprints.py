"""What a result came from, so that a job resumes only its own. Results keep these: a change here strands them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from headlong.cli.batch.lines import Format, Line
from headlong.cli.batch.records import Defaults
from headlong.models.files import is_gguf, locate_model
from headlong.models.gguf.header import read_parts
from headlong.types.options import EngineOptions

_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.*")
_SAMPLES = 256
_SAMPLE_BYTES = 4096


class Setup(msgspec.Struct, frozen=True):
    """What all of a job's results share. It leaves out where files lie, the device and the engine's limits."""

    model: str
    options: str


def identify_setup(model: str, options: EngineOptions, defaults: Defaults, format: Format) -> Setup:
    has_weights = options.load_format != "dummy"
    folder = locate_model(model, options.revision, weights=has_weights)
    patterns = (*_SETTINGS, "model*.safetensors") if has_weights else _SETTINGS
    contents = [_digest(_sample_gguf(folder, has_weights)) if is_gguf(folder) else _digest_files(folder, patterns)]
    for name, path in sorted((options.lora_modules or {}).items()):
        contents += [name, _digest_files(Path(path).expanduser(), ["adapter_*"])]
    choices: list[object] = [format, defaults.lora, defaults.sampling, options.dtype, options.quantization]
    shards = [options.tensor_parallel_size, 1 if options.numa_shards == "auto" else options.numa_shards]
    if shards != [1, 1]:  # they change the order of sums, which pipeline stages do not
        choices.append(shards)
    if options.kv_cache_dtype != "auto":
        choices.append(options.kv_cache_dtype)
    return Setup(_digest_json(contents), _digest_json(choices))


def identify_line(line: Line) -> str:
    """Of the decoded text, so it outlasts a change of encoding or of line endings."""
    return _digest([line.text.encode(errors="surrogatepass")])


def _digest_files(folder: Path, patterns: Iterable[str]) -> str:
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file()]
    return _digest(sample for file in files for sample in _sample(file))


def _sample_gguf(path: Path, has_weights: bool) -> Iterator[bytes]:
    """Headers count whole, as samples would miss a change of template."""
    for part in read_parts(path):
        with part.path.open("rb") as file:
            yield file.read(part.size)
        if has_weights:
            yield from _sample(part.path)


def _sample(path: Path) -> Iterator[bytes]:
    """All of a small file. Of a large one, enough to tell checkpoints apart without reading gigabytes twice."""
    size = path.stat().st_size
    yield b"%d:" % size
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            yield file.read(_SAMPLE_BYTES)


def _digest_json(value: object) -> str:
    return _digest([json.dumps(value, sort_keys=True).encode()])


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()

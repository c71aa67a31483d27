"""Fingerprints of a job's setup and input, so that it resumes only its own results. Changing them breaks resuming."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from headlong.api.fingerprints import (
    digest,
    hash_files,
    identify_adapter,
    identify_model,
    identify_text,
    name_differences,
)
from headlong.api.params import changed_fields
from headlong.cli.batch.lines import Format, Line
from headlong.cli.batch.records import Defaults
from headlong.inputs.text.chat import read_given_template
from headlong.loader.files import PROCESSOR_FILES, is_gguf
from headlong.types.messages import EngineInfo
from headlong.types.options import SPEED_OPTIONS, EngineOptions

# All but the speed options must be the same when a job resumes. What these choose counts by content.
_FILE_OPTIONS = {
    "revision",
    "load_format",
    "lora_modules",
    "chat_template",
    "trust_remote_code",
    "tokenizer",
    "tokenizer_revision",
}
# These count by the value that the engine settles on, which may follow from the checkpoint, the device or its memory.
_SETTLED_AS_GIVEN = ("device", "kv_cache_dtype", "max_model_len", "numa_shards")
_SETTLED = {*_SETTLED_AS_GIVEN, "dtype", "deterministic"}


class Setup(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that changes an answer, other than its line."""

    parts: dict[str, str]  # a digest of each part of the model, and of each adapter
    flags: dict[str, Any] = {}  # those that are not at their defaults
    engine: dict[str, Any] = {}  # the settled options. Until the engine has started, only those that the flags fix
    released_defaults: bool = False  # the file was begun when only OpenAI's lines followed the generation config

    def to_json(self) -> dict[str, Any]:
        """`model` and `options` are strings in every result of version 1, so one file has one type for each key."""
        options = digest([self.flags, self.engine, self.released_defaults])
        return {"model": digest(self.parts), "options": options, **msgspec.to_builtins(self)}

    def settle(self, info: EngineInfo) -> "Setup":
        is_float = "float" in info.weights_dtype  # otherwise it does not give the unquantized tensors' dtype
        engine = {
            "device": info.device,
            "dtype": info.weights_dtype if is_float else self.flags.get("dtype", "auto"),
            "kv_cache_dtype": info.cache_dtype,
            "max_model_len": info.limits.max_model_len,
            "numa_shards": info.numa_shards,
        }
        if info.device != "cpu":  # a CPU is always deterministic
            engine["deterministic"] = self.flags.get("deterministic", info.model.pooler is not None)
        return msgspec.structs.replace(self, engine=engine)

    def describe_differences(self, earlier: "Setup") -> list[str]:
        """A phrase for each difference, which says how the earlier results were made."""
        parts = [
            _describe_part(name, earlier.parts, self.parts) for name in name_differences(earlier.parts, self.parts)
        ]
        settled = self.engine.keys() & earlier.engine
        before, now = (
            {name: value for name, value in each.flags.items() if name not in _SETTLED}
            | {name: value for name, value in each.engine.items() if name in settled}
            for each in (earlier, self)
        )
        return parts + [describe_flag(name, before.get(name), now.get(name)) for name in name_differences(before, now)]


def identify_setup(folder: Path, options: EngineOptions, defaults: Defaults, format: Format) -> Setup:
    model = identify_model(folder, weights=options.load_format != "dummy")
    if options.load_format == "dummy":
        model["weights"] = "dummy"  # a GGUF file has no such part of its own
    if any(hashes := hash_files(folder / name for name in PROCESSOR_FILES)):
        model["image processor"] = digest(hashes)
    if options.tokenizer is not None:
        own = Path(options.tokenizer)
        model["tokenizer"] = digest(identify_model(own) if is_gguf(own) else identify_text(own))
    if options.chat_template is not None:
        model["chat template"] = digest(read_given_template(options.chat_template))
    if options.trust_remote_code:
        model["model code"] = digest({path.name: path.read_bytes().hex() for path in folder.glob("*.py")})
    for name, path in (options.lora_modules or {}).items():
        model[f"adapter {name}"] = identify_adapter(Path(path).expanduser())
    left_out = SPEED_OPTIONS | _FILE_OPTIONS
    flags = {name: value for name, value in changed_fields(options).items() if name not in left_out}
    if flags.get("generation_config", "none") != "none":
        del flags["generation_config"]
        model["generation config"] = digest(
            [model.get("generation config"), identify_text(Path(options.generation_config))]
        )
    flags |= defaults.sampling | {"lora": defaults.lora, "input_format": "text" if format == "text" else None}
    flags = msgspec.json.decode(msgspec.json.encode({name: v for name, v in flags.items() if v is not None}))
    engine = {name: flags[name] for name in _SETTLED_AS_GIVEN if name in flags}
    return Setup(model, flags, engine, defaults.released)


def identify_line(line: Line) -> str:
    """A digest of the decoded text, so it survives a change of encoding or of line endings."""
    return hashlib.blake2b(line.text.encode(errors="surrogatepass"), digest_size=6).hexdigest()


def describe_flag(name: str, before: object, now: object) -> str:
    flag = "--" + name.replace("_", "-")
    if isinstance(before, bool) or isinstance(now, bool):
        return flag if before else f"no {flag}"
    if before is None:
        return f"no {flag} (now {now})"
    return f"{flag} {before} (now {'not given' if now is None else now})"


def _describe_part(name: str, before: Mapping[str, str], now: Mapping[str, str]) -> str:
    if name not in before:
        return f"no {name}"
    if name not in now:
        return f"the {name} (now missing)"
    return "other weights" if name == "weights" else f"another {name}"

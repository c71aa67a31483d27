"""The tokenizer, EOS tokens and generation config of a model, and of the adapters' folders that bring their own."""

import functools
import hashlib
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headlong.inputs.text.chat import read_given_template
from headlong.inputs.text.tokenizer import TOKENIZER_FILES, Tokenizer
from headlong.loader.generation import read_eos_ids, read_overrides, read_sampling_defaults
from headlong.types.conventions import Json
from headlong.types.errors import ModelError
from headlong.types.options import EngineOptions

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True, eq=False)
class TextConfig:
    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]
    generation_folder: Path  # whose generation_config.json applies
    sampling_folder: Path | None  # the same for sampling, where the option generation_config may choose another
    overrides: Json
    serialized: bytes | None = None  # the tokenizer, for the engine, if its tokens differ from the model's

    def sampling_defaults(self, *, encoder_decoder: bool) -> dict[str, Any]:
        return read_sampling_defaults(self.sampling_folder, self.overrides, encoder_decoder=encoder_decoder)


class TextConfigs:
    """Trainers save a tokenizer with every adapter, so folders with equal files share one. It is thread-safe."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        """`options` must have been resolved."""
        template = None if options.chat_template is None else read_given_template(options.chat_template)
        self._load = functools.partial(Tokenizer.load, Path(options.tokenizer or folder), chat_template=template)
        self._choice = options.generation_config
        tokenizer, overrides = self._load(), read_overrides(options.override_generation_config or {})
        eos_ids = read_eos_ids(folder, options.hf_overrides, overrides) | _eos_of(tokenizer)
        if (sampling_folder := self._choose(folder)) not in (None, folder):
            eos_ids |= read_eos_ids(Path(self._choice))
        self.base = TextConfig(tokenizer, eos_ids, folder, sampling_folder, overrides)
        self._folder = folder
        self._by_digest: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()
        self._serialized: weakref.WeakKeyDictionary[Tokenizer, bytes | None] = weakref.WeakKeyDictionary()
        self._cached = functools.lru_cache(options.max_cpu_loras)(self._read)

    def of(self, adapter: Path) -> TextConfig:
        """Reads the folder again if these files have changed."""
        try:
            paths = [
                path for pattern in (*TOKENIZER_FILES, _GENERATION_CONFIG) for path in sorted(adapter.glob(pattern))
            ]
            stamps = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, paths)]
            return self._cached(adapter, tuple(paths), tuple(stamps)) if paths else self.base
        except OSError as error:
            raise ModelError(f"{error.filename} cannot be read: {error.strerror}") from None

    def _read(self, adapter: Path, paths: tuple[Path, ...], stamps: object) -> TextConfig:
        """`stamps` is only part of the `lru_cache` key."""
        tokenizer = self.base.tokenizer
        if files := [path for path in paths if path.name != _GENERATION_CONFIG]:
            digest = hashlib.sha256()
            for path in files:
                digest.update(f"{path.relative_to(adapter)} {hashlib.sha256(path.read_bytes()).hexdigest()}".encode())
            if tokenizer := self._by_digest.get(digest.digest()) or self._load(adapter):
                if tokenizer not in self._serialized:
                    self._serialized[tokenizer] = tokenizer.serialize_if_unlike(self.base.tokenizer)
                self._by_digest[digest.digest()] = tokenizer
        read_sampling_defaults(adapter)  # so that a bad setting is reported when the adapter loads
        eos_ids = self.base.eos_ids | read_eos_ids(adapter) | _eos_of(tokenizer)
        generation_folder = adapter if adapter / _GENERATION_CONFIG in paths else self._folder
        serialized = self._serialized.get(tokenizer) if tokenizer else None
        sampling_folder = self._choose(generation_folder)
        return TextConfig(tokenizer, eos_ids, generation_folder, sampling_folder, self.base.overrides, serialized)

    def _choose(self, own: Path) -> Path | None:
        return {"auto": own, "none": None}.get(self._choice, Path(self._choice))


def _eos_of(tokenizer: Tokenizer | None) -> set[int]:
    return set() if tokenizer is None or tokenizer.eos_id is None else {tokenizer.eos_id}

"""The tokenizer, EOS tokens and generation config of a model, and of the adapters' folders that bring their own."""

import functools
import hashlib
import weakref
from dataclasses import dataclass
from pathlib import Path

from headlong.inputs.text.tokenizer import TOKENIZER_FILES, Tokenizer
from headlong.loader.generation import read_eos_ids, read_sampling_defaults
from headlong.types.errors import ModelError

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True, eq=False)
class TextConfig:
    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]
    generation_folder: Path  # whose generation_config.json applies
    serialized: bytes | None = None  # the tokenizer, for the engine, if its tokens differ from the model's


class TextConfigs:
    """Trainers save a tokenizer with every adapter, so folders with equal files share one. It is thread-safe."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer | None, capacity: int, chat_template: str | None = None
    ) -> None:
        """`chat_template` is the text of one that was given in place of the model's."""
        self.base = TextConfig(tokenizer, read_eos_ids(folder) | _eos_of(tokenizer), folder)
        self._load = functools.partial(Tokenizer.load, folder, chat_template=chat_template)
        self._folder = folder
        self._by_digest: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()
        self._serialized: weakref.WeakKeyDictionary[Tokenizer, bytes | None] = weakref.WeakKeyDictionary()
        self._cached = functools.lru_cache(capacity)(self._read)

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
        return TextConfig(tokenizer, eos_ids, generation_folder, self._serialized.get(tokenizer) if tokenizer else None)


def _eos_of(tokenizer: Tokenizer | None) -> set[int]:
    return set() if tokenizer is None or tokenizer.eos_id is None else {tokenizer.eos_id}

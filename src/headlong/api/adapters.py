"""The registry of LoRA adapters, and the bounded host cache from which the device's adapter slots are filled."""

import contextlib
import functools
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headlong.api import checks
from headlong.api.prompts import SoftPrompt
from headlong.api.text_configs import TextConfig, TextConfigs
from headlong.loader.files import download_adapter, is_hub_repo
from headlong.types.adapters import Adapter
from headlong.types.errors import ModelError, QueueFullError, RequestError
from headlong.types.messages import AddAdapter, Command, DropAdapter, EngineInfo
from headlong.types.options import HubAccess
from headlong.types.requests import LoRA, LoRARequest

_UNREAD_VOCABULARIES = ("tokenizer.model", "spiece.model", "vocab.json")


class AdapterRef(NamedTuple):
    """An adapter that has been checked, and a way to get it back if it has since left the cache."""

    key: bytes
    load: Callable[[], Adapter]
    vocab_size: int
    task_id: int | None = None  # the task id sent with its weights; cached again along with them
    unapplied: str = ""  # as the adapter's


class AdapterStore:
    """Adapters are keyed by content hash. They are read and packed in the caller's thread, off the step loop."""

    def __init__(
        self,
        info: EngineInfo,
        checkpoint: Path | None,
        texts: TextConfigs,
        capacity: int,
        send: Callable[[Command], None],
        hub: HubAccess,
    ) -> None:
        """`checkpoint` is the model's, unless it has dummy weights."""
        self._checkpoint = checkpoint
        self.names: dict[str, tuple[AdapterRef | SoftPrompt, TextConfig]] = {}
        self._texts = texts
        self._info = info
        self._capacity = capacity
        self._send = send
        self._download = functools.cache(functools.partial(download_adapter, revision=None, hub=hub))
        self._lock = threading.Lock()  # guards the rest, and is never held while reading
        self._cache: OrderedDict[bytes, Adapter] = OrderedDict()  # least recently used first
        self._aliases: dict[Hashable, bytes] = {}  # task ids and folders' stamps, for what is in the cache
        self._holders: Counter[bytes] = Counter()  # how many open requests use each adapter
        self._sent: set[bytes] = set()  # adapters that have been sent to the engine

    def register(self, field: str, name: str, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise RequestError(field, f"must be a folder, not {checks.brief(path)}")
        if not os.path.isdir(os.path.expanduser(path)):
            raise RequestError(field, f"{os.fspath(path)[:200]!r} is not a folder")
        text = self._read_text_config(field, Path(path))
        self.names[name] = self._open_folder(field, Path(path), text), text

    def unregister(self, name: str) -> None:
        if self.names.pop(name, None) is None:
            raise RequestError("name", f"{checks.brief(name)} is not a registered adapter")

    def names_in_use(self) -> list[str]:
        """The registered names of the adapters that open requests hold, the longest held first."""
        order = {key: index for index, key in enumerate(self._holders.copy())}
        keys = {name: ref.key for name, (ref, _) in self.names.copy().items() if isinstance(ref, AdapterRef)}
        return sorted((name for name, key in keys.items() if key in order), key=lambda name: order[keys[name]])

    def find(self, field: str, source: Any) -> AdapterRef | SoftPrompt:
        if not (isinstance(source, str) and (registered := self.names.get(source))):
            folder = self._folder_of(field, source)
            return self._open_folder(field, folder, self._read_text_config(field, folder))
        if isinstance(found := registered[0], AdapterRef) and found.key not in self._cache:
            self._cache_if_room(found.load(), found.key)
        return found

    def text_config(self, field: str, source: Any) -> TextConfig:
        """Takes any value of `Request.lora`, and reads no weights. A name keeps the config it was registered with."""
        if source is None or isinstance(source, LoRA):
            return self._texts.base
        if isinstance(source, str) and (registered := self.names.get(source)):
            return registered[1]
        return self._read_text_config(field, self._folder_of(field, source))

    def vocab_size(self, field: str, source: Any) -> int:
        """For any value of `Request.lora`."""
        if source is None:
            return self._info.vocab_size
        found = self.open_task(field, source, {}) if isinstance(source, LoRA) else self.find(field, source)
        return found.vocab_size if isinstance(found, AdapterRef) else self._info.vocab_size

    def hold(self, refs: Sequence[AdapterRef]) -> None:
        """Keeps all these adapters in the engine until each is released, or raises and holds none."""
        if not refs:
            return
        distinct = {ref.key: ref for ref in refs}
        self._check_room(distinct)
        adapters = [self._cache.get(key) or ref.load() for key, ref in distinct.items()]
        with self._lock:
            self._check_room(distinct)
            self._holders.update(ref.key for ref in refs)
            for adapter in adapters:
                self._insert(adapter)
                if adapter.key not in self._sent:
                    self._sent.add(adapter.key)
                    self._send(AddAdapter(adapter))
            self._aliases.update((ref.task_id, ref.key) for ref in refs if ref.task_id is not None)

    def release(self, key: bytes) -> None:
        with self._lock:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]

    def _check_room(self, wanted: dict[bytes, AdapterRef]) -> None:
        if len(wanted.keys() | self._holders.copy()) > self._capacity:
            raise QueueFullError(f"open requests hold all {self._capacity} adapters that fit in max_cpu_loras")

    def open_task(self, field: str, lora: LoRA, read: dict[int, Adapter]) -> AdapterRef:
        """Checks a LoRA given as tensors. `read` has those already packed in this call, by the `id` of their `LoRA`.

        The task id keeps its old adapter until `keep_task` is called.
        """
        from headlong.loader.adapters import read_tensors  # imports torch
        from headlong.runner.isolation import run_isolated

        task_id = checks.integer(f"{field}.task_id", lora.task_id, 0, 2**64 - 1)
        if lora.weights is None and lora.config is None:
            if (adapter := self._cache.get(self._aliases.get(task_id, b""))) is None:
                raise RequestError(
                    field, f"has the task id {task_id}, which is not cached; send its weights and config"
                )
        elif lora.weights is None or lora.config is None:
            raise RequestError(field, "must have both weights and config, or neither")
        elif (adapter := read.get(id(lora))) is None:
            with as_request_error(field):
                adapter = run_isolated(lambda: read_tensors(lora.weights, lora.config, self._info, self._checkpoint))
            read[id(lora)] = adapter
        new_task_id = None if lora.weights is None else task_id
        return AdapterRef(adapter.key, lambda: adapter, self._vocab_size(adapter), new_task_id, adapter.unapplied)

    def keep_task(self, ref: AdapterRef) -> None:
        """Caches the adapter under its task id. Call it once the request has been accepted."""
        self._cache_if_room(ref.load(), ref.key if ref.task_id is None else ref.task_id)

    def _vocab_size(self, adapter: Adapter) -> int:
        return adapter.tables.vocab_size if adapter.tables else self._info.vocab_size

    def _folder_of(self, field: str, source: Any) -> Path:
        """Only a `LoRARequest` may name the Hub: a bare string that is mistyped must not start a download."""
        if isinstance(source, LoRARequest) and isinstance(source := source.lora_path, str) and is_hub_repo(source):
            with as_request_error(field):
                return self._download(source)
        if not isinstance(source, str | os.PathLike):
            raise RequestError(field, f"must be a registered name, a folder or a LoRA, not {checks.brief(source)}")
        if not os.path.isdir(os.path.expanduser(source)):
            raise RequestError(field, f"{os.fspath(source)[:200]!r} is neither a registered adapter nor a folder")
        return Path(source)

    def _read_text_config(self, field: str, folder: Path) -> TextConfig:
        with as_request_error(field):
            return self._texts.of(folder.expanduser().absolute())

    def _open_folder(self, field: str, folder: Path, text: TextConfig) -> AdapterRef | SoftPrompt:
        from headlong.loader.adapters import read_folder, stamp_of  # imports torch
        from headlong.runner.isolation import run_isolated

        folder = folder.expanduser().absolute()

        def read() -> Adapter | SoftPrompt:
            with as_request_error(field):
                found = run_isolated(lambda: read_folder(folder, self._info, self._checkpoint, text.serialized))
                if isinstance(found, Adapter) and self._vocab_size(found) > self._info.vocab_size:
                    _check_added_tokens(folder, text, self._info.vocab_size)
            return found if isinstance(found, Adapter) else SoftPrompt(found.numpy(), leads=True)

        stamp = stamp_of(folder), text.serialized
        if isinstance(found := self._cache.get(self._aliases.get(stamp, b"")) or read(), SoftPrompt):
            return found
        self._cache_if_room(found, stamp)
        key = found.key

        def reload() -> Adapter:
            if not isinstance(again := read(), Adapter) or again.key != key:
                raise RequestError(field, f"has changed in {folder} since it was loaded; load it again")
            return again

        return AdapterRef(key, reload, self._vocab_size(found), unapplied=found.unapplied)

    def _cache_if_room(self, adapter: Adapter, alias: Hashable) -> None:
        """Caches an adapter, unless the cache is full of adapters that open requests hold."""
        with self._lock:
            self._aliases.pop(alias, None)
            if adapter.key in self._cache or len(self._holders) < self._capacity:
                self._insert(adapter)
                self._aliases[alias] = adapter.key

    def _insert(self, adapter: Adapter) -> None:
        self._cache.setdefault(adapter.key, adapter)
        self._cache.move_to_end(adapter.key)
        if len(self._cache) > self._capacity:
            evicted = next(key for key in self._cache if key not in self._holders)
            del self._cache[evicted]
            self._aliases = {alias: key for alias, key in self._aliases.items() if key != evicted}
            if evicted in self._sent:
                self._sent.remove(evicted)
                self._send(DropAdapter(evicted))


@contextlib.contextmanager
def as_request_error(field: str) -> Iterator[None]:
    """A bad adapter is the fault of the request that names it."""
    try:
        yield
    except ModelError as error:
        raise RequestError(field, f"cannot be used: {error}") from None


def _check_added_tokens(folder: Path, text: TextConfig, first: int) -> None:
    """Refuses added tokens that only an unsupported tokenizer file names: the model's tokenizer would drop them."""
    unread = next((name for name in _UNREAD_VOCABULARIES if (folder / name).exists()), None)
    if unread and not (folder / "tokenizer.json").exists() and text.tokenizer and not text.tokenizer.token_bytes(first):
        raise ModelError(f"it adds tokens that only {unread} names; save its tokenizer there with a tokenizer.json")

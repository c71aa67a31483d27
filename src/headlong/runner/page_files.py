"""KV cache pages as files, in a folder whose size is bounded and which several engines may share.

    kv_cache_dir/headlong-pages/usage          the bytes in use; writers hold a lock on it
    kv_cache_dir/headlong-pages/SCOPE/NAME     a header, and the page's bytes

SCOPE is a digest of the format's version and of all but the key that decides a page's bits. The header's checksum
covers the scope and the name too, so a file that was damaged, cut short or copied from elsewhere is a miss, and no
write needs to be synced. When the folder is full, the files of any scope that were used longest ago are deleted.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path

import torch
from torch import Tensor

from headlong.threads import FixedPool
from headlong.types.errors import OptionError

logger = logging.getLogger(__name__)

_MAGIC = b"headlong page 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_BLOCK = 4096  # a file takes whole blocks
_QUEUED_BYTES = 1 << 28  # beyond this, a step waits for the disk
_TRIMMED_SHARE = 0.1  # of a full folder, so that it is seldom listed
_NAME = re.compile("(?:[0-9a-f]{2})+")


class PageFiles:
    """One shard's pages. Files are read and written by threads, while one thread makes all calls."""

    def __init__(self, folder: Path, max_bytes: int, identity: str, page_bytes: int) -> None:
        self.file_bytes = _on_disk(_HEADER_BYTES + page_bytes)
        self._page_bytes, self._max_bytes = page_bytes, max_bytes
        self._scope = hashlib.sha256(_MAGIC + identity.encode()).digest()
        self._root = folder / "headlong-pages"
        self._own = self._root / self._scope.hex()[:32]
        self._threads = FixedPool("disk", 4)
        self._room = threading.Semaphore(max(2, _QUEUED_BYTES // page_bytes))
        self._writing: dict[bytes, Future[None]] = {}
        self._has_failed = False
        try:
            with self._lock() as usage:
                if self.file_bytes <= max_bytes:  # or else the start is refused, and a typo must not empty the folder
                    os.pwrite(usage, self._trim(max_bytes).to_bytes(8), 0)
            self._unread = set(self.names())
        except OSError as error:
            raise OptionError(f"kv_cache_dir={str(folder)!r} cannot be used: {error}") from None

    def names(self) -> list[bytes]:
        """Oldest first."""
        return [bytes.fromhex(path.name) for _, _, path in sorted(_list_files(self._own)) if _NAME.fullmatch(path.name)]

    def save(self, name: bytes, copy: Callable[[], Tensor]) -> None:
        """`copy` gives the page's bytes, unless they have a file. One that was never read is replaced.

        A hit ends at the first damaged page, so after a power cut the files beyond it may be damaged too.
        """
        now = time.time_ns()
        if name not in self._unread:
            with contextlib.suppress(OSError):
                os.utime(self._own / name.hex(), ns=(now, now))
                return
        self._unread.discard(name)
        self._room.acquire()
        self._writing = {other: task for other, task in self._writing.items() if not task.done()}
        self._writing[name] = self._threads.submit(functools.partial(self._write, name, copy(), now))
        self._writing[name].add_done_callback(lambda _: self._room.release())

    def load(self, name: bytes) -> Future[Tensor | None]:
        self._unread.discard(name)
        return self._threads.submit(functools.partial(self._read, name, self._writing.get(name)))

    def flush(self) -> None:
        wait(self._writing.values())

    def _read(self, name: bytes, writing: Future[None] | None) -> Tensor | None:
        wait([writing] if writing else [])
        path, data = self._own / name.hex(), torch.empty(self._page_bytes, dtype=torch.uint8, device="cpu")
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                header, size = file.read(_HEADER_BYTES), file.readinto(data.numpy().data)
                if size == self._page_bytes and not file.read(1) and header == self._header(name, data):
                    return data
            path.unlink()  # so that the page is written again
        return None

    def _write(self, name: bytes, data: Tensor, used: int) -> None:
        path, header = self._own / name.hex(), self._header(name, data)
        try:
            with self._lock() as usage:
                total = int.from_bytes(os.pread(usage, 8, 0))
                with contextlib.suppress(FileNotFoundError):
                    total = max(0, total - _on_disk(path.stat().st_size))
                    path.unlink()
                if total + self.file_bytes > self._max_bytes:
                    total = self._trim(self._max_bytes - max(self.file_bytes, int(self._max_bytes * _TRIMMED_SHARE)))
                os.pwrite(usage, (total + self.file_bytes).to_bytes(8), 0)
                self._own.mkdir(0o700, exist_ok=True)
                descriptor, partial = tempfile.mkstemp(".partial", dir=self._own)
                try:
                    with open(descriptor, "wb") as file:
                        file.writelines([header, data.numpy().data])
                    os.utime(partial, ns=(used, used))
                    os.replace(partial, path)
                finally:
                    Path(partial).unlink(missing_ok=True)
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                logger.warning("Pages that cannot be written to kv_cache_dir will be computed again: %s", error)

    def _header(self, name: bytes, data: Tensor) -> bytes:
        checksum = hashlib.sha256(self._scope + name)
        checksum.update(data.numpy().data)
        return _MAGIC + checksum.digest()

    @contextlib.contextmanager
    def _lock(self) -> Iterator[int]:
        """Gives the descriptor of `usage`. It makes the folder each time, as a user may delete that to empty it."""
        self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._root.mkdir(0o700, exist_ok=True)
        if (status := self._root.stat()).st_uid != os.geteuid():
            raise PermissionError(f"{self._root} belongs to another user")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)
        usage = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)  # closing would not unlock it if the process has forked meanwhile
            os.close(usage)

    def _trim(self, most: int) -> int:
        """Deletes the oldest files until at most so many bytes are left. Returns how many are."""
        scopes = [path for path in self._root.iterdir() if _NAME.fullmatch(path.name) and not path.is_symlink()]
        files = sorted(file for scope in scopes for file in _list_files(scope))
        total = sum(size for _, size, _ in files)
        for _, size, path in files:
            if total > most or path.suffix == ".partial":  # which an engine left as it died
                path.unlink(missing_ok=True)
                total -= size
        for scope in scopes:
            with contextlib.suppress(OSError):
                scope.rmdir()  # only if it is empty
        return total


def _list_files(folder: Path) -> Iterator[tuple[int, int, Path]]:
    """When each was last used, its size, and its path. Another engine may be deleting them."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False):
                    yield entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), Path(entry.path)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK

"""The output file, which is also a job's only record of its progress. One job at a time appends to it."""

import contextlib
import fcntl
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from headlong.cli.batch.resume import Earlier, read_earlier
from headlong.types.errors import OptionError


class OutputFile:
    """Nothing in the file changes before the first `append`. A pipe or a terminal is only written to."""

    def __init__(self, path: Path, file: io.FileIO) -> None:
        self._path = path
        self._file = file
        self.can_resume = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if self.can_resume:
            self._lock()
        self.earlier = read_earlier(path) if self.can_resume else Earlier(path)
        self._needs_mending = self.can_resume

    def append(self, result: bytes) -> None:
        """Unbuffered, so a job that is killed keeps all that it had finished. After a failure, write no more."""
        with self._naming_errors():
            if self._needs_mending:
                self._needs_mending = False
                self._file.truncate(self.earlier.size)
                result = result if self.earlier.ends_in_newline else b"\n" + result
            while result:
                result = result[self._file.write(result) :]

    def sync(self) -> None:
        """Some file systems report a full disk only now."""
        if self.can_resume:
            with self._naming_errors():
                os.fsync(self._file)

    def _lock(self) -> None:
        """The lock goes with the process, however that ends."""
        try:
            with self._naming_errors():
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"--output {self._path} is being written by another job") from None

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = os.fspath(self._path)
            raise


@contextlib.contextmanager
def open_output(path: Path, input_path: Path) -> Iterator[OutputFile]:
    if path.is_file() and path.samefile(input_path):
        raise OptionError(f"--output {path} is the input file")
    with path.open("ab", buffering=0) as file:
        yield OutputFile(path, file)

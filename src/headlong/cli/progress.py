"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from typing import Self

import rich.progress
from rich.console import Console

_LOG_SECONDS = 30


class Progress:
    """While the bar shows, whatever is printed to standard error appears above it."""

    def __init__(self, label: str, total: int | None) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._logged_at = time.monotonic()
        self._bar = rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            disable=not sys.stderr.isatty(),
            transient=True,
            refresh_per_second=1,  # drawing takes the GIL from the engine's loop
        )
        self._task = self._bar.add_task(label, total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self) -> None:
        self.update(self._label, self._done + 1)

    def update(self, label: str, done: int) -> None:
        self._label, self._done = label, done
        if not self._bar.disable:
            self._bar.update(self._task, description=label, completed=done)
        elif time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            print(f"{self._label}: {self._done:,}" + (f" of {self._total:,}" if self._total else ""), file=sys.stderr)

"""The libraries that only audio needs are optional."""

import contextlib
from collections.abc import Iterator

from headlong.types.errors import HeadlongError


class MissingExtraError(HeadlongError, ImportError):
    """A library of the `audio` extra is not installed."""


@contextlib.contextmanager
def audio_extra() -> Iterator[None]:
    """Wraps imports of those libraries, to raise MissingExtraError."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"audio needs the module {error.name}: pip install 'headlong[audio]'") from None

"""API keys: where a server finds its own, and the check of a request's."""

import csv
import dataclasses
import hashlib
import hmac
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headlong.server.errors import ApiKeyError
from headlong.server.options import ServerOptions
from headlong.server.tracing import current_trace
from headlong.types.errors import OptionError

logger = logging.getLogger(__name__)


def _read_key_file(path: str) -> list[str]:
    lines = Path(path).read_text("utf-8-sig").splitlines()
    return [line for line in lines if not line.lstrip().startswith("#")]


# Each is read as its own program reads it.
_VARIABLES: dict[str, Callable[[str], list[str]]] = {
    "HEADLONG_API_KEY": lambda text: [text],
    "VLLM_API_KEY": lambda text: [text],
    "LLAMA_API_KEY": lambda text: next(csv.reader([text.strip()], skipinitialspace=True)),
    "LLAMA_ARG_API_KEY_FILE": _read_key_file,
}


def gather_keys(options: ServerOptions, environment: Mapping[str, str]) -> ServerOptions:
    """The options with every key in `api_key`: those that they name, or else those of all the variables."""
    keys = list(options.api_key or ())
    if options.api_key_file is not None:
        keys += _read("api_key_file", _read_key_file, options.api_key_file)
    if not keys:
        for name, read in _VARIABLES.items():
            if text := environment.get(name):  # Compose and Helm pass on a variable that is not set as an empty one
                keys += _read(name, read, text)
                logger.info("Requests need an API key, as %s is set", name)
    return dataclasses.replace(options, api_key=keys or None)


def _read(source: str, read: Callable[[str], list[str]], text: str) -> list[str]:
    """A source that gives no key stops the start, since the server would be open. No message quotes `text`."""
    try:
        keys = [key for key in read(text) if key.strip()]
    except OSError as error:
        raise OptionError(f"{source} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise OptionError(f"{source} must be saved as UTF-8") from None
    except csv.Error:
        raise OptionError(f"{source} must be one line, with commas between its keys") from None
    if not keys:
        raise OptionError(f"{source} holds no key")
    return keys


class RequireKey:
    """ASGI middleware. It notes in the trace which key a request came with."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_pages: Collection[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]
        self._open_pages = open_pages  # for GET

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (scope["method"] in ("GET", "HEAD") and scope["path"] in self._open_pages):
            trace, index = current_trace(), self._identify(Headers(scope=scope))
            trace.key_id, trace.key_digest = index, self._digests[index]
        await self._app(scope, receive, send)

    def _identify(self, headers: Headers) -> int:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both, of which one is left over from another server.
        sent = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        # Digests have one length, and all are compared, so the time taken says nothing of any key.
        matches = [hmac.compare_digest(_digest(key.encode("latin-1")), own) for key in sent for own in self._digests]
        if not any(matches):
            raise ApiKeyError(
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'"
            )
        return matches.index(True) % len(self._digests)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()

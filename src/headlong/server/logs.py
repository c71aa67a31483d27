"""Logs, as one JSON object a line on standard error. They never hold a prompt, an output or an error's wording."""

import contextlib
import logging
import os
import sys
import time
import traceback
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from typing import Any

import msgspec

from headlong.server.tracing import Trace
from headlong.types.errors import RequestError

logger = logging.getLogger(__name__)

_PER_CONNECTION = ("uvicorn.error", "asyncio", "headlong.server.connections")  # loggers that any client can set off
_REPEAT_SECONDS = 60
_MAX_TEXT = 200  # characters


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):  # its message may quote the request
            line |= {"error": type(error).__name__, "traceback": "".join(traceback.format_tb(error.__traceback__))}
        return msgspec.json.encode(line).decode()


class SkipRepeats(logging.Filter):
    """Lets each message through once a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()
        self._since = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name not in _PER_CONNECTION:
            return True
        if (now := time.monotonic()) - self._since >= _REPEAT_SECONDS:
            self._seen, self._since = set(), now
        is_new = (message := record.getMessage()) not in self._seen
        self._seen.add(message)
        return is_new


class _LogFile(WatchedFileHandler):
    """Follows logrotate. Its base class would raise into the caller if the file cannot be opened again."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # standard error has the line too, and the next line tries again
            super().emit(record)


def log_as_json(level: str, file: str | None = None) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)]
    if file is not None:
        handlers.append(_LogFile(os.path.expanduser(file), encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(JsonFormatter())
        handler.addFilter(SkipRepeats())
    logging.basicConfig(level=max(logging.WARNING, getattr(logging, level.upper())), handlers=handlers, force=True)
    logging.getLogger("headlong").setLevel(level.upper())
    logging.captureWarnings(True)


def log_request(trace: Trace) -> None:
    """Probes and scrapes that succeed are logged only at the debug level."""
    level = logging.INFO if trace.method == "POST" or trace.error else logging.DEBUG
    if not logger.isEnabledFor(level):
        return
    fields = {
        "request_id": trace.id,
        "method": trace.method[:_MAX_TEXT],
        "route": trace.route,
        "status": trace.status,
        "key_id": trace.key_id,
        "seconds": round((trace.ended or trace.began) - trace.began, 4),
        "prompt_tokens": sum(outcome.prompt_tokens for outcome in trace.outcomes),
        "cached_tokens": sum(outcome.cached_tokens for outcome in trace.outcomes),
        "generated_tokens": sum(outcome.generated_tokens for outcome in trace.outcomes),
        "error": trace.error and type(trace.error).__name__,
        "delivered": trace.delivered,
    }
    if trace.route is None and trace.status in (404, 405):
        fields["path"] = _as_short_text(trace.path)
    if isinstance(trace.error, RequestError):
        fields["field"] = _as_short_text(trace.error.field)
    if trace.model is not None:
        fields["model"] = trace.model
    logger.log(level, "request", extra={"fields": fields})


def _as_short_text(text: str) -> str:
    return text[:_MAX_TEXT].encode(errors="replace").decode()

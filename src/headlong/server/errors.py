"""Failures that only a server has, and the status of every failure. Each protocol words them in its own way."""

from starlette.exceptions import HTTPException

from headlong.types.errors import (
    ContextLengthError,
    EngineError,
    HeadlongError,
    ModelError,
    QueueFullError,
    RequestError,
)


class ApiKeyError(HeadlongError):
    """The API key is missing or wrong."""


class ForeignSiteError(HeadlongError):
    """The request's Host or Origin is not allowed."""


class BodyError(HeadlongError):
    """The body is not a JSON object."""


class BodyTooLargeError(HeadlongError):
    """The body is over the server's limit."""


class SlowSenderError(HeadlongError):
    """The client has stopped sending its body."""


class SlowReaderError(HeadlongError):
    """The client has stopped reading its reply."""


class UnknownModelError(HeadlongError):
    """The request names a model that is not served here."""


class NotLoadedError(HeadlongError):
    """One of a server's several models is not loaded, or cannot be."""


class UnknownPreviousResponseError(RequestError):
    """The request goes on from a response that is not stored."""


class DeadEndError(HeadlongError):
    """A request's own grammar, bans or biases left it no way to go on."""


class GenerationError(HeadlongError):
    """One request failed inside an engine that still runs, through no fault of the caller's."""


_STATUSES: dict[type, tuple[int, str | None]] = {
    **dict.fromkeys((RequestError, BodyError, ModelError), (400, None)),
    ContextLengthError: (400, "context_length_exceeded"),
    UnknownPreviousResponseError: (400, "previous_response_not_found"),
    DeadEndError: (400, "dead_end"),
    ApiKeyError: (401, "invalid_api_key"),
    ForeignSiteError: (403, "foreign_site"),
    UnknownModelError: (404, "model_not_found"),
    SlowSenderError: (408, "upload_stalled"),
    BodyTooLargeError: (413, "body_too_large"),
    QueueFullError: (429, "queue_full"),
    HeadlongError: (500, None),
    NotLoadedError: (503, "model_not_loaded"),
    EngineError: (503, "engine_stopped"),
}


def classify(error: Exception) -> tuple[int, str | None, str]:
    """The HTTP status, a code, and a message that is safe to send."""
    if isinstance(error, HTTPException):
        return error.status_code, None, error.detail
    for kind in type(error).__mro__:
        if kind in _STATUSES:
            return *_STATUSES[kind], str(error)
    return 500, None, "the server failed; its log has the details"

"""Failures that only a server has. Each protocol words them in its own way."""

from headlong.types.errors import HeadlongError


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


class DeadEndError(HeadlongError):
    """A request's own grammar, bans or biases left it no way to go on."""


class GenerationError(HeadlongError):
    """One request failed inside an engine that still runs, through no fault of the caller's."""

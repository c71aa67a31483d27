"""TGI's error body, and the status of each failure."""

from starlette.exceptions import HTTPException

from headlong.server.errors import (
    ApiKeyError,
    BodyError,
    BodyTooLargeError,
    DeadEndError,
    ForeignSiteError,
    SlowSenderError,
    UnknownModelError,
)
from headlong.server.responses import JsonResponse
from headlong.types.errors import EngineError, HeadlongError, ModelError, QueueFullError, RequestError


def error_response(error: Exception) -> JsonResponse:
    status, body = describe(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else getattr(error, "headers", None)
    return JsonResponse(body, status, headers)


def describe(error: Exception) -> tuple[int, dict[str, str]]:
    """Clients choose their exception by `error_type`, and some also look at how the message begins."""
    message = str(error)
    match error:
        case RequestError():
            status, kind, message = 422, "validation", f"Input validation error: `{error.field}` {error.problem}"
        case UnknownModelError() | ModelError() | DeadEndError():
            status, kind, message = 422, "validation", f"Input validation error: {error}"
        case BodyError():
            status, kind = 400, "validation"
        case BodyTooLargeError():
            status, kind = 413, "validation"
        case ApiKeyError():
            status, kind = 401, "unauthorized"
        case ForeignSiteError():
            status, kind = 403, "forbidden"
        case SlowSenderError():
            status, kind = 408, "timeout"
        case QueueFullError():
            status, kind, message = 429, "overloaded", "Model is overloaded"
        case EngineError():
            status, kind = 503, "incomplete_generation"
        case HeadlongError():
            status, kind, message = 424, "generation", f"Request failed during generation: {error}"
        case HTTPException():
            status, kind, message = error.status_code, "route", error.detail
        case _:
            status, kind, message = 500, "incomplete_generation", "the server failed; its log has the details"
    return status, {"error": message, "error_type": kind}

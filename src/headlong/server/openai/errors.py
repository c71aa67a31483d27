"""OpenAI's error body, and the status of each failure."""

from typing import Any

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
from headlong.types.errors import (
    ContextLengthError,
    EngineError,
    HeadlongError,
    ModelError,
    QueueFullError,
    RequestError,
)


def error_response(error: Exception) -> JsonResponse:
    status, body = describe(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else getattr(error, "headers", None)
    return JsonResponse(body, status, headers)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    message, param, code = str(error), None, None
    match error:
        case ContextLengthError():
            status, param, code = 400, error.field, "context_length_exceeded"
        case RequestError():
            status, param = 400, error.field
        case BodyError() | ModelError():
            status = 400
        case DeadEndError():
            status, code = 400, "dead_end"
        case ApiKeyError():
            status, code = 401, "invalid_api_key"
        case ForeignSiteError():
            status, code = 403, "foreign_site"
        case SlowSenderError():
            status, code = 408, "upload_stalled"
        case UnknownModelError():
            status, param, code = 404, "model", "model_not_found"
        case BodyTooLargeError():
            status, code = 413, "body_too_large"
        case QueueFullError():
            status, code = 429, "queue_full"
        case EngineError():
            status, code = 503, "engine_stopped"
        case HeadlongError():
            status = 500
        case HTTPException():
            status, message = error.status_code, error.detail
        case _:
            status, message = 500, "the server failed; its log has the details"
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

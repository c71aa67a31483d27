"""Errors whose message is meant for the user. Commands print them without a traceback."""


class HeadlongError(Exception):
    """Base class of every error that Headlong raises on purpose."""


class OptionError(HeadlongError, ValueError):
    """An engine option is unknown, out of range or at odds with another."""


class ModelError(HeadlongError, ValueError):
    """A model is missing, damaged or of a kind that Headlong does not run."""


class RequestError(HeadlongError, ValueError):
    """A request was refused before it reached the engine. `field` names the part at fault."""

    position = 0  # where several requests were submitted together, which of them it is

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


class ContextLengthError(RequestError):
    """A prompt does not fit in the model's context."""

    @classmethod
    def of(cls, field: str, problem: str, limit: int) -> "ContextLengthError":
        # LiteLLM and other clients know an overflow by these words.
        return cls(field, f"{problem}. This model's maximum context length is {limit} tokens (max_model_len={limit})")


class QueueFullError(HeadlongError, RuntimeError):
    """The queue is at `max_queued_requests`. The same request may be submitted again later."""


class EngineError(HeadlongError, RuntimeError):
    """The engine has been closed or has died."""

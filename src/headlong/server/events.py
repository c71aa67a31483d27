"""What a generation produces, in terms that belong to no protocol. Each protocol writes these in its own shapes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from headlong.inputs.text.conversation import Conversation
from headlong.types.outputs import CompletionOutput, RequestOutput


class Part(NamedTuple):
    """A fragment of an answer. A name opens a tool call, to which the arguments that follow belong."""

    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str
    call_index: int = -1
    call_id: str = ""


@dataclass(slots=True)
class Delta:
    """What is new in one choice. Without streaming, that is all of it."""

    index: int  # among the choices of all prompts
    position: int  # of its prompt
    first: RequestOutput  # the first that came for that prompt, which holds the prompt's tokens and log-probs
    completion: CompletionOutput  # the new tokens, their log-probs, and their text as the model wrote it
    parts: list[Part]  # for a chat, that text as it was parsed, in order
    finish_reason: str | None  # the engine's, or "tool_calls"


@dataclass(slots=True)
class TokenUsage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0


class AnswerReader:
    """Follows one choice of a chat."""

    def __init__(self, conversation: Conversation) -> None:
        self._parser = conversation.new_parser()
        self._new_id = conversation.new_call_id
        self._call = (-1, "")  # the index and id of the last tool call

    def read(self, completion: CompletionOutput) -> tuple[list[Part], str | None]:
        """The new parts, and the finish reason."""
        parts, reason = [], completion.finish_reason
        if not self._parser.done:
            for kind, text in self._parser.push(completion.text, last=reason is not None):
                if kind == "name":
                    self._call = self._call[0] + 1, self._new_id()
                parts.append(Part(kind, text, *self._call))
        elif completion.text:
            parts.append(Part("content", completion.text))
        return parts, "tool_calls" if reason == "stop" and self._call[1] else reason

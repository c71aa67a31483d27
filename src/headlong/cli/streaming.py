"""Prints one request's text as it is generated."""

from typing import TYPE_CHECKING, NamedTuple

from headlong.types.errors import EngineError
from headlong.types.outputs import FinishReason

if TYPE_CHECKING:
    from headlong.api.executor import Executor


class Answer(NamedTuple):
    text: str
    total_tokens: int  # including the prompt that it continues
    finish_reason: FinishReason


def print_answer(executor: "Executor", request_id: int) -> Answer:
    from headlong.inputs.text.sources import continued_tokens  # which `--help` need not wait for

    text, num_tokens = "", 0
    while True:
        for update in executor.pull(request_id):
            [piece] = update.outputs
            text += piece.text
            num_tokens += len(piece.token_ids)
            print(piece.text, end="\n" if update.finished else "", flush=True)
            if update.error:
                raise EngineError(update.error)
            if piece.finish_reason:
                return Answer(text, len(continued_tokens(update)) + num_tokens, piece.finish_reason)

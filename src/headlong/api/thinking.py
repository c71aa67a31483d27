"""Turns a request's `thinking_token_budget` into the limit that the engine enforces."""

import dataclasses

from headlong.api import checks
from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.thoughts import find_thought
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.messages import EngineRequest, ThoughtLimit
from headlong.types.requests import Markup, Request

_FIELD = "thinking_token_budget"
_THOUGHT_SHARE = 0.75  # of `max_tokens`, for a budget that would leave no room for an answer


def read_thought_limit(request: Request, made: EngineRequest, tokenizer: Tokenizer | None) -> ThoughtLimit | None:
    """`made` is the request, otherwise checked. None means that there is no budget, or no thought to apply it to."""
    given = request.params.thinking_token_budget
    if given is None or (budget := checks.integer(_FIELD, given, -1)) == -1 or request.answer_prefix:
        return None
    if tokenizer is None:
        raise RequestError(_FIELD, "needs a tokenizer, and this model has no tokenizer.json")
    if (thought := find_thought(made.stops.markup) or _thought_after(made.prompt, tokenizer)) is None:
        return None
    ending = tokenizer.encode(thought.ending, add_special_tokens=False, field="markup")
    room = made.max_tokens - len(ending) - (0 if thought.opened else _count(thought.opener, tokenizer))
    return ThoughtLimit(thought, budget if budget < room else max(int(room * _THOUGHT_SHARE), 0), ending)


def _thought_after(prompt: list[int], tokenizer: Tokenizer) -> Markup | None:
    """A plain prompt's thought has the markers that a chat's would have."""
    try:
        chat = Conversation(tokenizer, [{"role": "user", "content": "Hello"}], ChatOptions(reasoning_effort="high"))
    except RequestError:
        raise RequestError(_FIELD, "needs a chat template, which says how the model marks a thought") from None
    if (thought := find_thought(chat.markup)) is None:
        return None
    text = tokenizer.decode(prompt, skip_special_tokens=False)
    return dataclasses.replace(thought, opened=text.rfind(thought.opener) > text.rfind(thought.closer))


def _count(text: str, tokenizer: Tokenizer) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False, field="markup"))

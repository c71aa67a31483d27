"""Joins a body with the responses that it refers to, and translates the whole into a `Call`."""

import bisect
from collections.abc import Iterator

import msgspec

from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.fitting import context_length
from headlong.server.body import Json
from headlong.server.call import naming_as_sent
from headlong.server.errors import UnknownPreviousResponseError
from headlong.server.openai_responses.body import ReasoningOptions, ResponsesBody
from headlong.server.openai_responses.history import HINTS, ItemReference, read_items
from headlong.server.openai_responses.store import ResponseStore, StoredResponse, locate_item
from headlong.server.openai_responses.tools import Toolbox
from headlong.server.service import Service
from headlong.server.tracing import current_trace
from headlong.server.variants import VariantReader
from headlong.types.errors import ContextLengthError, RequestError

NOT_STORED = "is not stored here: it had store false, has been deleted, or has made room for newer ones"
_ANSWER_SHARE = 4  # truncation leaves max_output_tokens free, but at most one part in this many of the context


def find_previous(body: ResponsesBody, store: ResponseStore) -> StoredResponse | None:
    if body.previous_response_id is None:
        return None
    if (previous := store.get(current_trace().key_id, body.previous_response_id)) is None:
        raise UnknownPreviousResponseError("previous_response_id", f"names a response that {NOT_STORED}")
    return previous


class Turn:
    """Making one may be slow, so it belongs in a thread."""

    def __init__(
        self, service: Service, body: ResponsesBody, store: ResponseStore, previous: StoredResponse | None
    ) -> None:
        self.body, self.store, self.key_id = body, store, current_trace().key_id
        self._service, self._reader = service, VariantReader(HINTS)
        self.items: list[bytes] = []
        """The whole history, as it is stored."""
        self.toolbox = Toolbox(self._reader, body.tools or [])
        self._messages = read_items(
            self._reader, self._gather(previous), self.toolbox, takes_images=service.takes_images
        )
        if body.instructions:
            self._messages.insert(0, {"role": "system", "content": body.instructions})
        reasoning = body.reasoning or ReasoningOptions()
        if reasoning.context == "current_turn":
            self._drop_earlier_thoughts()
        choice = self.toolbox.choose(body.tool_choice)
        self.call = call = body.to_call(service, body.top_logprobs if body.has_logprobs else None)
        call.names |= {"messages": "input items", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
        if body.only_prefills:
            call.request.params.max_tokens = 1
        self._options = ChatOptions(
            tools=call.list_tools(self.toolbox.offered()),
            tool_choice=choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=reasoning.effort,
            add_generation_prompt=None if "continue_final_message" in (body.chat_template_kwargs or {}) else True,
            chat_template_kwargs=body.chat_template_kwargs,
        )

    def set_prompt(self) -> int:
        """Returns its length, as does `count_tokens`."""
        return len(self.call.set_chat(self._truncate(), self._options))

    def count_tokens(self) -> int:
        return self.call.count_chat(self._truncate(), self._options)

    def _gather(self, previous: StoredResponse | None) -> Iterator[tuple[str, Json]]:
        """Each item with its path. What references bring in counts against the limit on a body."""
        for index, piece in enumerate([*previous.input, *previous.output] if previous else []):
            self.items.append(piece)
            yield f"previous_response_id[{index}]", msgspec.json.decode(piece)
        given, size, options = self.body.input, sum(map(len, self.items)), self._service.options
        limit, flag = options.max_body_bytes, "--max-body-bytes"
        if self._service.takes_images and options.max_image_bytes > limit:
            limit, flag = options.max_image_bytes, "--max-image-bytes"
        for index, item in enumerate([{"role": "user", "content": given}] if isinstance(given, str) else given or ()):
            path = f"input[{index}]"
            if item.get("type") == "item_reference" or (item.get("type") is None and item.keys() <= {"id", "type"}):
                item = self._find_item(
                    path, self._reader.read(path, item | {"type": "item_reference"}, ItemReference).id
                )
            self.items.append(msgspec.json.encode(item))
            if (size := size + len(self.items[-1])) > limit:
                problem = f"comes to more than {limit} bytes with what it refers to ({flag})"
                raise RequestError("input", f"{problem}; send the items that still matter, and no previous_response_id")
            yield path, item

    def _find_item(self, path: str, id: str) -> Json:
        response_id, index = locate_item(id)
        if (stored := self.store.get(self.key_id, response_id)) is None or index >= len(stored.output):
            raise RequestError(f"{path}.id", f"names an item whose response {NOT_STORED}")
        return msgspec.json.decode(stored.output[index], type=Json)

    def _drop_earlier_thoughts(self) -> None:
        for message in self._messages[: max(self._turn_starts(), default=0)]:
            if message["role"] == "assistant":
                message["content"] = [part for part in message["content"] if isinstance(part, str)]

    def _turn_starts(self) -> list[int]:
        return [index for index, message in enumerate(self._messages) if message["role"] == "user"]

    def _truncate(self) -> list[Json]:
        """Drops whole turns, so that no result loses its call. The opening system messages and the last turn stay."""
        call, messages, starts = self.call, self._messages, self._turn_starts()
        if self.body.truncation == "disabled" or len(starts) < 2:
            return messages
        context = context_length(self._service.llm.info)
        most = context - max(min(call.request.params.max_tokens or context, context // _ANSWER_SHARE), 1)

        def since(start: int) -> list[Json]:
            return messages[: starts[0]] + messages[start:]

        def fits(start: int) -> bool:
            try:
                with naming_as_sent(call.names):
                    return (
                        len(self._service.llm.read_chat(since(start), self._options, call.request.lora).tokens) <= most
                    )
            except ContextLengthError:
                return False

        return (
            messages if fits(starts[0]) else since(starts[bisect.bisect(starts, False, 1, len(starts) - 1, key=fits)])
        )

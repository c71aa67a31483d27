"""Writes the choices of a chat reply."""

from collections import defaultdict
from collections.abc import Iterator
from typing import ClassVar

from headlong.inputs.text.conversation import Conversation
from headlong.server.body import Json
from headlong.server.openai import logprobs
from headlong.server.openai.call import Call
from headlong.server.openai.reply import ChoiceUpdate
from headlong.types.outputs import CompletionOutput, RequestOutput


class ChatFormat:
    id_prefix: ClassVar[str] = "chatcmpl"
    object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, call: Call, conversation: Conversation, echoed: str, *, has_functions: bool) -> None:
        self._tokenizer = conversation.tokenizer
        self._new_answer = _FunctionAnswer if has_functions else _Answer
        self._top_logprobs: int = call.params["logprobs"] or 0
        self._prompt_logprobs: int | None = call.params.get("prompt_logprobs")
        self._conversation = conversation
        self._echoed = echoed
        # TGI's clients expect these in every delta. OpenAI's would join the repeated role into one long string.
        self._blank: Json = {"role": "assistant", "tool_calls": None} if call.speaks_tgi else {}
        self._answers: dict[int, _Answer] = {}

    def preface(self, output: RequestOutput) -> Json:
        if self._prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": logprobs.for_prompt(self._tokenizer, output, self._prompt_logprobs)}

    def choice(self, update: ChoiceUpdate) -> Json:
        answer, completion = self._new_answer(self._conversation), update.completion
        found = answer.read(completion)
        for call in found.get("tool_calls", []):
            del call["index"]
        content = self._echoed + found.pop("content", "") or (None if answer.num_calls else "")
        return {
            "index": update.index,
            "message": {"role": "assistant", "content": content, "refusal": None, **found},
            "logprobs": logprobs.for_chat(self._tokenizer, completion, self._top_logprobs),
            "finish_reason": answer.finish_reason(completion),
        }

    def chunks(self, update: ChoiceUpdate) -> Iterator[Json]:
        index, completion = update.index, update.completion
        if (answer := self._answers.get(index)) is None:
            answer = self._answers[index] = self._new_answer(self._conversation)
            yield self._chunk(index, {"role": "assistant", "content": self._echoed, "refusal": None})
        if (delta := answer.read(completion)) or completion.logprobs:
            scores = logprobs.for_chat(self._tokenizer, completion, self._top_logprobs)
            yield self._chunk(index, delta or {"content": ""}, scores)
        if completion.finish_reason:
            yield self._chunk(index, {}, finish_reason=answer.finish_reason(completion))

    def _chunk(self, index: int, delta: Json, scores: Json | None = None, finish_reason: str | None = None) -> Json:
        return {"index": index, "delta": self._blank | delta, "logprobs": scores, "finish_reason": finish_reason}


class _Answer:
    """Follows one choice."""

    def __init__(self, conversation: Conversation) -> None:
        self._parser = conversation.new_parser()
        self._style = conversation.style
        self.num_calls = 0

    def read(self, completion: CompletionOutput) -> Json:
        """What an update adds to the message."""
        if self._parser.done:
            return {"content": completion.text} if completion.text else {}
        texts: dict[str, list[str]] = defaultdict(list)
        arguments: dict[int, list[str]] = defaultdict(list)
        names: dict[int, str] = {}
        for kind, text in self._parser.push(completion.text, last=completion.finish_reason is not None):
            if kind == "name":
                names[self.num_calls], arguments[self.num_calls] = text, []
                self.num_calls += 1
            else:
                (arguments[self.num_calls - 1] if kind == "arguments" else texts[kind]).append(text)
        delta: Json = {kind: "".join(parts) for kind, parts in texts.items()}
        if "reasoning" in delta:
            delta["reasoning_content"] = delta["reasoning"]
        if arguments:
            delta["tool_calls"] = [self._call(at, names.get(at), "".join(parts)) for at, parts in arguments.items()]
        return delta

    def finish_reason(self, completion: CompletionOutput) -> str | None:
        return "tool_calls" if self.num_calls and completion.finish_reason == "stop" else completion.finish_reason

    def _call(self, index: int, name: str | None, arguments: str) -> Json:
        """Only a call's first fragment has a name."""
        if name is None:
            return {"index": index, "function": {"arguments": arguments}}
        function = {"name": name, "arguments": arguments}
        return {"index": index, "id": self._style.new_id(), "type": "function", "function": function}


class _FunctionAnswer(_Answer):
    """In OpenAI's older shape. A grammar holds the model to one call."""

    def read(self, completion: CompletionOutput) -> Json:
        delta = super().read(completion)
        for call in delta.pop("tool_calls", []):
            if call["index"] == 0:
                delta["function_call"] = call["function"]
        return delta

    def finish_reason(self, completion: CompletionOutput) -> str | None:
        reason = super().finish_reason(completion)
        return "function_call" if reason == "tool_calls" else reason

"""/v1/chat/completions: its body, and its choices."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, TypeAlias

from fastapi import Response
from msgspec import Meta

from headlong.api.threads import run_by_size
from headlong.inputs.text.chat_prompt import ChatOptions, Effort
from headlong.inputs.text.sources import require_text_input
from headlong.server.body import Body, Json, doc, put
from headlong.server.call import Call
from headlong.server.events import Delta, Part
from headlong.server.generation import Generation
from headlong.server.limits import ReadBack, entries_per_token
from headlong.server.openai import logprobs, shapes
from headlong.server.openai.body import ChoicesBody
from headlong.server.openai.reply import Reply
from headlong.server.schemas import any_of
from headlong.server.service import Service
from headlong.server.tracing import current_trace
from headlong.types.errors import RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.sampling import MAX_LOGPROBS

# These are checked in `inputs/text`, where the Python API's go too, as a template may read further fields of them.
_Message: TypeAlias = Annotated[Json, any_of(shapes.Message)]
_Tool: TypeAlias = Annotated[Json, any_of(shapes.Tool, shapes.Function)]

_OPTIONS = [field.name for field in dataclasses.fields(ChatOptions)]


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    budget_tokens: Annotated[int, Meta(ge=-1), doc("Sets thinking_token_budget")] | None = None

    aliases: ClassVar = {"max_tokens": "budget_tokens"}  # OpenRouter's

    @property
    def switch(self) -> Effort | bool | None:
        return self.effort or (self.type and self.type != "disabled" if self.enabled is None else self.enabled)


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(extra_json_schema={"minItems": 1})]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    add_special_tokens: Annotated[bool, doc("The template writes those that the model expects, BOS included")] = False

    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    tool_prompt: Annotated[str | None, doc("TGI's words to go with the tools")] = None
    functions: Annotated[list[_Tool] | None, doc("The older form of tools, whose reply has room for one call")] = None
    function_call: str | Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Annotated[Json | None, doc("Variables for the chat template")] = None
    mm_processor_kwargs: Annotated[Json | None, doc("Settings of the image processor, such as max_pixels")] = None
    documents: Annotated[list[Json] | None, doc("For a chat template that takes them")] = None

    reasoning_effort: Annotated[Effort | Literal["default"] | None, doc("default is Groq's word for none given")] = None
    include_reasoning: Annotated[bool, doc("False leaves the thought out of the message")] = True
    enable_thinking: Annotated[bool | None, doc("Qwen's")] = None
    think: Annotated[bool | Effort | None, doc("Ollama's")] = None
    reasoning: Annotated[Thinking | None, doc("OpenRouter's")] = None
    thinking: Annotated[bool | Thinking | None, doc("DeepSeek's and Anthropic's")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        budget = self.given(["thinking_token_budget"])
        for name, value in self.given(("reasoning", "thinking")).items():
            put(budget, "thinking_token_budget", getattr(value, "budget_tokens", None), name)
        self.thinking_token_budget = budget.get("thinking_token_budget")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "is allowed only when logprobs is true")
        if self.functions and self.tools:
            raise RequestError("functions", "cannot be combined with tools; list them all in tools")

    @property
    def older_names(self) -> dict[str, str]:
        return {"tools": "functions", "tool_choice": "function_call"} if self.functions else {}

    def chat_options(self) -> ChatOptions:
        options = self.given(_OPTIONS)
        if self.reasoning_effort == "default":
            del options["reasoning_effort"]
        for value in self.given(("enable_thinking", "think", "reasoning", "thinking")).values():
            switch = value.switch if isinstance(value, Thinking) else value
            if isinstance(switch, str):
                options.setdefault("reasoning_effort", switch)
            elif switch is not None:
                options["chat_template_kwargs"] = {"enable_thinking": switch} | options.get("chat_template_kwargs", {})
        if self.documents:
            options["chat_template_kwargs"] = variables = dict(options.get("chat_template_kwargs", {}))
            put(variables, "documents", self.documents, "documents")
        if self.functions:
            options |= {"tools": self.functions, "parallel_tool_calls": False}
        if self.function_call is not None and (self.functions or self.tool_choice is None):
            options["tool_choice"] = self.function_call
        return ChatOptions(**options)


async def chat(service: Service, body: ChatBody) -> Response:
    reply, generation = await start_chat(service, body)
    return await reply.respond(generation)


async def start_chat(service: Service, body: ChatBody) -> tuple[Reply, Generation]:
    call, reply = await run_by_size(current_trace().body_size, _prepare, service, body)
    # Each choice may repeat the prompt's text, and the prompt's log-probs come once.
    copies, scores = call.request.params.n * body.echoes, entries_per_token(call.request.params.prompt_logprobs)
    size, listed = len(call.request.prompt), int(body.return_token_ids)
    return reply, await call.start(ReadBack.of(size, prompt_logprobs=scores, echo=copies, return_token_ids=listed))


def _prepare(service: Service, body: ChatBody) -> tuple[Call, Reply]:
    require_text_input(service.llm.info.model)
    call = body.to_call(service, body.top_logprobs if body.logprobs else None)
    call.names |= body.older_names
    skips = call.request.params.skip_special_tokens  # as asked for: a chat with tools may have to keep them
    prompt = call.set_chat(body.messages, body.chat_options(), add_special_tokens=body.add_special_tokens)
    echoed = call.conversation.continued if call.conversation and body.echo else ""
    if not body.exclude_input_from_output:
        echoed = call.tokenizer.decode(prompt, skip_special_tokens=skips)
    return call, _ChatReply(body, call, echoed)


class _ChatReply(Reply):
    id_prefix, object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, call: Call, echoed: str) -> None:
        super().__init__(body, call)
        self._tokenizer = call.tokenizer
        self._top_logprobs = body.top_logprobs
        self._prompt_logprobs = call.request.params.prompt_logprobs
        self._returns_ids, self._as_ids = body.return_token_ids, body.return_tokens_as_token_ids
        self._includes_reasoning = body.include_reasoning
        self._has_functions = bool(body.functions)
        self._echoed = echoed
        # TGI's clients expect these in every delta. OpenAI's would join the repeated role into one long string.
        self._blank: Json = {"role": "assistant", "tool_calls": None} if body.speaks_tgi(call.service) else {}
        self._begun: set[int] = set()

    def preface(self, output: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": output.prompt_token_ids} if self._returns_ids else {}
        if self._prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.for_prompt(self._tokenizer, output, self._prompt_logprobs)
        return fields

    def choice(self, delta: Delta) -> Json:
        message = self._message(delta.parts)
        for call in message.get("tool_calls", []):
            del call["index"]
        has_calls = "tool_calls" in message or "function_call" in message
        content = self._echoed + message.pop("content", "") or (None if has_calls else "")
        return {
            "index": delta.index,
            "message": {"role": "assistant", "content": content, "refusal": None, **message},
            **self._tokens(delta),
            **self._ending(delta),
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        index, completion = delta.index, delta.completion
        if index not in self._begun:
            self._begun.add(index)
            yield self._chunk(index, {"role": "assistant", "content": self._echoed, "refusal": None})
        if (message := self._message(delta.parts)) or completion.logprobs or self._returns_ids:
            yield self._chunk(index, message or {"content": ""}) | self._tokens(delta)
        if delta.finish_reason:
            yield self._chunk(index, {}) | self._ending(delta)

    def _chunk(self, index: int, message: Json) -> Json:
        return {"index": index, "delta": self._blank | message, "logprobs": None, "finish_reason": None}

    def _tokens(self, delta: Delta) -> Json:
        scores = logprobs.for_chat(self._tokenizer, delta.completion, self._top_logprobs, self._as_ids)
        return {"logprobs": scores} | ({"token_ids": delta.completion.token_ids} if self._returns_ids else {})

    def _message(self, parts: list[Part]) -> Json:
        """What the parts add to a message. Only a call's first fragment has its id and name."""
        if len(parts) == 1 and parts[0].kind == "content":  # nearly every chunk
            return {"content": parts[0].text}
        texts: dict[str, list[str]] = defaultdict(list)
        arguments: dict[int, list[str]] = defaultdict(list)
        calls: dict[int, Json] = {}
        for part in parts:
            kind, text, index = part.kind, part.text, part.call_index
            if kind == "name":
                calls[index] = {"index": index, "id": part.call_id, "type": "function", "function": {"name": text}}
                arguments[index] = []
            elif kind != "reasoning" or self._includes_reasoning:
                (arguments[index] if kind == "arguments" else texts[kind]).append(text)
        for index, pieces in arguments.items():
            calls.setdefault(index, {"index": index, "function": {}})["function"]["arguments"] = "".join(pieces)
        message: Json = {kind: "".join(pieces) for kind, pieces in texts.items()}
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]
        if self._has_functions:  # a grammar holds the model to one call
            return message | ({"function_call": calls[0]["function"]} if 0 in calls else {})
        return message | ({"tool_calls": [calls[index] for index in arguments]} if calls else {})

    def _ending(self, delta: Delta) -> Json:
        reason = "function_call" if self._has_functions and delta.finish_reason == "tool_calls" else delta.finish_reason
        return {"finish_reason": reason, "stop_reason": delta.completion.stop_reason}

"""Calls a server through LiteLLM and LangChain, and prints what came back as one line of JSON."""

import functools
import json
import operator
import sys
from typing import Literal

import litellm
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

URL, KEY, MODEL, PROMPT = sys.argv[1:]
CHAT, HUGE = [{"role": "user", "content": PROMPT}], [{"role": "user", "content": "word " * 5000}]
GREEDY = {"temperature": 0, "max_tokens": 6}


class Town(BaseModel):
    """Looks up a town."""

    name: Literal["Oslo"]


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


def through_litellm(provider):
    server = {"model": f"{provider}/{MODEL}", "api_base": URL, "api_key": KEY}

    def stream(**fields):
        chunks = litellm.completion(
            messages=CHAT, stream=True, stream_options={"include_usage": True}, **server, **fields
        )
        return litellm.stream_chunk_builder(list(chunks))

    streamed = stream(**GREEDY)
    tools = [{"type": "function", "function": {"name": "Town", "parameters": Town.model_json_schema()}}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "Town"}}}
    [call] = litellm.completion(messages=CHAT, temperature=0, **server, **forced).choices[0].message.tool_calls
    [streamed_call] = stream(temperature=0, **forced).choices[0].message.tool_calls
    shaped = litellm.completion(messages=CHAT, temperature=0, response_format=Town, **server)
    return {
        "chat": litellm.completion(messages=CHAT, **server, **GREEDY).choices[0].message.content,
        "stream": streamed.choices[0].message.content,
        "usage": [streamed.usage.prompt_tokens, streamed.usage.completion_tokens],
        "completion": litellm.text_completion(prompt=PROMPT, **server, **GREEDY).choices[0].text,
        "calls": [json.loads(each.function.arguments) for each in (call, streamed_call)],
        "schema": json.loads(shaped.choices[0].message.content),
        "overflow": raises(litellm.ContextWindowExceededError, lambda: litellm.completion(messages=HUGE, **server)),
    }


def through_langchain():
    server = {"model": MODEL, "base_url": URL, "api_key": KEY}
    short, free = ChatOpenAI(**server, **GREEDY), ChatOpenAI(**server, temperature=0)
    forced = free.bind_tools([Town], tool_choice="Town")
    [call], [streamed_call] = (
        forced.invoke(CHAT).tool_calls,
        functools.reduce(operator.add, forced.stream(CHAT)).tool_calls,
    )
    streamed = functools.reduce(operator.add, short.stream(CHAT, stream_usage=True))
    return {
        "chat": short.invoke(CHAT).content,
        "stream": streamed.content,
        "usage": [streamed.usage_metadata[name] for name in ("input_tokens", "output_tokens")],
        "completion": OpenAI(**server, **GREEDY).invoke(PROMPT),
        "calls": [call["args"], streamed_call["args"]],
        "schema": free.with_structured_output(Town).invoke(CHAT).model_dump(),
        "overflow": raises(ContextOverflowError, lambda: free.invoke(HUGE)),
    }


print(json.dumps([through_litellm("hosted_vllm"), through_litellm("openai"), through_langchain()]))

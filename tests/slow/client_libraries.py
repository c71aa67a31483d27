"""Calls a server through LiteLLM and LangChain, and prints what came back as one line of JSON."""

import json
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


def through_litellm():
    server = {"model": f"hosted_vllm/{MODEL}", "api_base": URL, "api_key": KEY}
    chunks = litellm.completion(messages=CHAT, stream=True, **server, **GREEDY)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    tools = [{"type": "function", "function": {"name": "Town", "parameters": Town.model_json_schema()}}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "Town"}}}
    [call] = litellm.completion(messages=CHAT, temperature=0, **server, **forced).choices[0].message.tool_calls
    shaped = litellm.completion(messages=CHAT, temperature=0, response_format=Town, **server)
    return {
        "chat": litellm.completion(messages=CHAT, **server, **GREEDY).choices[0].message.content,
        "stream": streamed,
        "completion": litellm.text_completion(prompt=PROMPT, **server, **GREEDY).choices[0].text,
        "call": json.loads(call.function.arguments),
        "schema": json.loads(shaped.choices[0].message.content),
        "overflow": raises(litellm.ContextWindowExceededError, lambda: litellm.completion(messages=HUGE, **server)),
    }


def through_langchain():
    server = {"model": MODEL, "base_url": URL, "api_key": KEY}
    short, free = ChatOpenAI(**server, **GREEDY), ChatOpenAI(**server, temperature=0)
    [call] = free.bind_tools([Town], tool_choice="Town").invoke(CHAT).tool_calls
    return {
        "chat": short.invoke(CHAT).content,
        "stream": "".join(chunk.content for chunk in short.stream(CHAT)),
        "completion": OpenAI(**server, **GREEDY).invoke(PROMPT),
        "call": call["args"],
        "schema": free.with_structured_output(Town).invoke(CHAT).model_dump(),
        "overflow": raises(ContextOverflowError, lambda: free.invoke(HUGE)),
    }


print(json.dumps({"LiteLLM": through_litellm(), "LangChain": through_langchain()}))

"""A random model with a template that thinks and calls tools. Tests script what it says through `choices`."""

import json
import shutil

from tests.tiny import edit_json

TEMPLATE = r"""
{%- if tools %}[system]Tools:{% for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}[end]{% endif %}
{%- for message in messages %}[{{ message.role }}]
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
    {%- endfor %}[end]
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{{ '<think>' if enable_thinking }}{% endif %}
"""
CONTEXT = 1024
OTHER_KEY = "another-key"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


def save_agent(tiny_model, folder, context=CONTEXT):
    folder = shutil.copytree(tiny_model, folder / "agent")
    edit_json(folder / "config.json", max_position_embeddings=context)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def call(name, arguments):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def saying(api, text, **fields):
    """Extra fields with which the answer is this text, and any thought is all `t`s. It must not start with a call."""
    tokenizer = api.llm.get_tokenizer()
    bias = dict.fromkeys(tokenizer.encode(text[0]), 50) | dict.fromkeys(tokenizer.encode("t"), 100)
    return {"choices": [text], "temperature": 0, "logit_bias": bias, **fields}


def named_events(response):
    """The events of a stream, each of which must be named for its type."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, rest = response.text.split("\n\n")
    found = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert not rest and [frame.partition("\n")[0] for frame in frames] == [f"event: {each['type']}" for each in found]
    return found


def anthropic_refusal(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status, response.text
    body, request_id = response.json(), response.headers["x-request-id"]
    assert body == {
        "type": "error",
        "error": {"type": kind, "message": body["error"]["message"]},
        "request_id": request_id,
    }
    return body["error"]["message"]

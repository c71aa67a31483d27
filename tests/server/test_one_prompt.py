"""Python and the server make the same request of a chat."""

import json

import pytest

from headlong import LLM, SamplingParams
from tests.cli.adapters import save_adapter
from tests.server.harness import CHAT, HELLO, events, refusal, serve_in_thread

SCHEMA = {"type": "object", "properties": {"id": {"type": "integer", "enum": [42]}}, "required": ["id"]}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
BEGUN = [*HELLO, {"role": "assistant", "content": "Well"}]
CALLED = [
    {"role": "developer", "content": "Be brief."},
    *HELLO,
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": '{"id":42}'}}]},
    {"role": "tool", "tool_call_id": "a", "content": None},
]
OWN_TEMPLATE = "Q: {{ messages[-1].content }}"
ADAPTER_FILES = {
    "jinja": {"chat_template.jinja": OWN_TEMPLATE},
    "config": {"tokenizer_config.json": json.dumps({"chat_template": OWN_TEMPLATE})},
    "named": {
        "chat_template.jinja": OWN_TEMPLATE,
        "additional_chat_templates/tool_use.jinja": "{{ tools[0].function.name }}{# tool_calls <tool_call> #}",
    },
    "thinks": {"chat_template.jinja": "{{ messages[-1].content }}<think>{# </think> #}"},
    "short": {"generation_config.json": json.dumps({"max_new_tokens": 2})},
}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folders = {name: save_adapter(tmp_path_factory.mktemp(name) / "lora", 128, 0) for name in ADAPTER_FILES}
    for name, files in ADAPTER_FILES.items():
        for file, text in files.items():
            (folders[name] / file).parent.mkdir(exist_ok=True)
            (folders[name] / file).write_text(text)
    return {"load_format": "dummy", "kv_cache_tokens": 1024, "threads": 1, "lora_modules": folders}


@pytest.fixture(scope="module")
def api(tiny_folder, options):
    with serve_in_thread(tiny_folder, **options) as api:
        yield api


@pytest.fixture(scope="module")
def llm(tiny_folder, options):
    with LLM(tiny_folder, device="cpu", **options) as llm:
        yield llm


def served_prompt(api, **fields):
    """As the chat route ran it, and as TGI's route shows it."""
    reply = api.post(CHAT, prompt_logprobs=0, max_tokens=1, **fields).raise_for_status().json()
    shown = api.http.post("/chat_tokenize", json=fields).raise_for_status().json()
    tokens = [token["id"] for token in shown["tokenize_response"]]
    assert [int(id) for [id] in reply["prompt_logprobs"][1:]] == tokens[1:]
    return tokens


def messages_of(api, **fields):
    """Each choice's reasoning, content and finish reason, on which a stream and a whole reply must agree."""
    fields = {"max_tokens": 60} | fields
    whole = [
        [each["message"].get("reasoning", ""), each["message"]["content"], each["finish_reason"]]
        for each in api.post(CHAT, **fields).raise_for_status().json()["choices"]
    ]
    streamed = [["", "", ""] for _ in whole]
    for [choice] in (event["choices"] for event in events(api.post(CHAT, stream=True, **fields))):
        news = [choice["delta"].get("reasoning"), choice["delta"].get("content"), choice["finish_reason"]]
        streamed[choice["index"]] = [
            old + (new or "") for old, new in zip(streamed[choice["index"]], news, strict=True)
        ]
    assert streamed == whole
    return whole


@pytest.mark.parametrize(
    ("messages", "fields"),
    [
        (HELLO, {"tools": TOOLS}),
        (HELLO, {"chat_template_kwargs": {"tools": TOOLS}}),
        (CALLED, {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "low"}),
        (BEGUN, {}),
        (BEGUN, {"add_generation_prompt": True}),
        (BEGUN, {"add_generation_prompt": False, "chat_template_kwargs": {"continue_final_message": True}}),
        (HELLO, {"continue_final_message": True}),
    ],
)
def test_the_prompt_is_the_servers(api, llm, messages, fields):
    [output] = llm.chat(messages, SamplingParams(max_tokens=1), **fields)
    assert output.prompt_token_ids == served_prompt(api, messages=messages, **fields)


@pytest.mark.parametrize(
    ("name", "tools", "text"), [("jinja", None, "Q: Hi"), ("config", None, "Q: Hi"), ("named", TOOLS, "f")]
)
def test_an_adapter_has_its_own_template(api, llm, options, name, tools, text):
    loras = [name, options["lora_modules"][name], None]
    named, by_path, base = llm.chat([HELLO] * 3, SamplingParams(max_tokens=1), lora_request=loras, tools=tools)
    expected = llm.get_tokenizer().encode(text, add_special_tokens=False)
    assert named.prompt_token_ids == by_path.prompt_token_ids == expected
    assert served_prompt(api, messages=HELLO, model=name, tools=tools) == expected
    assert served_prompt(api, messages=HELLO, tools=tools) == base.prompt_token_ids != expected


def test_an_adapter_has_its_own_defaults(api, llm):
    assert len(llm.chat(HELLO, lora_request="short")[0].outputs[0].token_ids) == 2
    assert api.chat(model="short", max_tokens=None).usage.completion_tokens == 2


@pytest.mark.parametrize("width", [{}, {"n": 2, "temperature": 1, "seed": 1}, {"beam_width": 2}])
def test_stop_strings_apply_to_the_answer(api, llm, width):
    fields = {"choices": ["<think>So: a.\n\nb.</think>\n\nYes. No"], "stop": [".", "\n\n"]} | width
    count = width.get("n", 1)
    assert [each[:2] for each in messages_of(api, **fields)] == [["So: a.\n\nb.", "Yes"]] * count
    [output] = llm.chat(HELLO, SamplingParams(**fields))
    assert [(each.text, each.stop_reason) for each in output.outputs] == [
        ("<think>So: a.\n\nb.</think>\n\nYes", ".")
    ] * count
    assert llm.generate("Hi", SamplingParams(**fields))[0].outputs[0].text == "<think>So: a"


def test_a_thought_that_the_prompt_opens_is_free_of_stops_and_of_the_grammar(api, llm):
    [ha] = llm.get_tokenizer().encode(" ha", add_special_tokens=False)
    fields = {"logit_bias": {ha: 100}, "max_tokens": 3, "temperature": 0}
    for limit in ({"stop": "ha"}, {"stop_words": [[ha, ha]]}, {"choices": ["no"]}):
        assert messages_of(api, model="thinks", **fields, **limit) == [[" ha ha ha", "", "length"]]
        [output] = llm.chat(HELLO, SamplingParams(**fields, **limit), lora_request="thinks")
        assert output.outputs[0].text == " ha ha ha"
    begun = [*HELLO, {"role": "assistant", "content": "<think>Hm"}]
    assert messages_of(api, messages=begun, stop="ha", **fields) == [[" ha ha ha", "", "length"]]
    begun[-1]["content"] += "</think>"
    assert messages_of(api, messages=begun, stop="a", **fields) == [["", " h", "stop"]]
    assert messages_of(api, stop_words=[[ha, ha]], **fields) == [["", " ha ha", "stop"]]


def test_a_stop_string_in_space_that_might_have_preceded_a_thought(api, llm):
    [newline] = llm.get_tokenizer().encode("\n", add_special_tokens=False)
    assert messages_of(api, logit_bias={newline: 100}, max_tokens=2, stop="\n") == [["", "", "stop"]]


def test_stop_strings_leave_a_call_whole(api):
    choice = api.chat(tools=TOOLS, tool_choice="f", stop=["\n", "42"], max_tokens=80).choices[0]
    assert (json.loads(choice.message.tool_calls[0].function.arguments), choice.finish_reason) == (
        {"id": 42},
        "tool_calls",
    )


def test_a_grammar_goes_on_from_a_continued_message(api, llm):
    begun = [*HELLO, {"role": "assistant", "content": "<think>Hm.</think>\n\nLis"}]
    assert messages_of(api, messages=begun, choices=["Lisbon", "Paris"]) == [["", "bon", "stop"]]
    assert llm.chat(begun, SamplingParams(choices=["Lisbon", "Paris"]))[0].outputs[0].text == "bon"
    astray = [*HELLO, {"role": "assistant", "content": "New Jer"}]
    assert refusal(api.post(CHAT, messages=astray, choices=["New York"]))["param"] == "messages"


def test_the_older_functions_get_the_older_reply(api):
    fields = {"functions": [FUNCTION], "function_call": {"name": "f"}, "max_tokens": 80}
    [choice] = api.chat(**fields).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments), choice.finish_reason) == ("f", {"id": 42}, "function_call")
    assert choice.message.content is choice.message.tool_calls is None

    choices = [chunk.choices[0] for chunk in api.chat(stream=True, **fields)]
    pieces = [each.delta.function_call for each in choices if each.delta.function_call]
    assert "".join(piece.name or "" for piece in pieces) == "f"
    assert "".join(piece.arguments for piece in pieces) == call.arguments
    assert (choices[-1].finish_reason, any(each.delta.tool_calls for each in choices)) == ("function_call", False)

    history = [CALLED[0], *HELLO, choice.message.to_dict(), {"role": "function", "name": "f", "content": None}]
    assert served_prompt(api, messages=history, functions=[FUNCTION]) == served_prompt(
        api, messages=CALLED, tools=TOOLS
    )
    assert refusal(api.post(CHAT, functions=[FUNCTION], function_call={"name": "g"}))["param"] == "function_call"
    assert refusal(api.post(CHAT, functions=[{"name": "a b"}]))["param"] == "functions[0].name"
    assert refusal(api.post(CHAT, functions=[FUNCTION], tools=TOOLS))["param"] == "functions"

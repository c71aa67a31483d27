import json
import shutil

import pytest
import tokenizers
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from headlong.inputs.text.chat import ChatTemplate
from tests.server.harness import CHAT, HELLO, MODEL, events, refusal, serve_in_thread
from tests.text import templates
from tests.tiny import edit_json

SCHEMA = {"type": "object", "properties": {"id": {"type": "integer", "enum": [42]}}, "required": ["id"]}
F = {"type": "function", "function": {"name": "f", "description": "Finds é.", "parameters": SCHEMA}}
G = {"type": "function", "function": {"name": "g"}}
ASKED = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"id": 42}'}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": [ASKED]},
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "sunny"}]},
]
TEMPLATES = templates.TEMPLATES | {
    "dump": "{{ {'tools': tools, 'messages': messages} | tojson }}{# tool_calls #}",
    "plain": templates.PLAIN,
    "unreadable": templates.UNREADABLE,
    "effort": "{{ reasoning_effort }}",
    "always thinks": "<think>{# </think> #}",
    "thinks": "{{ messages[-1].content }}{{ '<think></think>' if enable_thinking is false else '<think>\\n' }}",
}


@pytest.fixture(scope="module")
def marked_api(tiny_folder, tmp_path_factory):
    """Random weights, and tokens for markers: special ones as Mistral has, and plain ones as Qwen has."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("marked") / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"])
    backend.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", vocab_size=backend.get_vocab_size())
    with serve_in_thread(folder, load_format="dummy", kv_cache_tokens=1024) as api:
        yield api


@pytest.fixture
def using(marked_api, monkeypatch, tmp_path):
    def using(name):
        template = ChatTemplate(tmp_path, {"chat_template": TEMPLATES[name]}, {})
        monkeypatch.setattr(marked_api.llm.get_tokenizer(), "chat_template", template)
        return marked_api

    return using


def answer(api, **fields):
    """The reasoning, content, calls and finish reason, on which a stream and a whole reply must agree."""
    body = {"model": MODEL, "messages": HELLO, "temperature": 0, "max_tokens": 80}
    whole = ChatCompletion.model_validate(api.post(CHAT, **body | fields).raise_for_status().json())
    with api.openai.chat.completions.stream(**body, extra_body=fields) as stream:
        *_, last = (event.snapshot for event in stream if event.type == "chunk")
    summaries = []
    for [choice] in (whole.choices, last.choices):
        message, calls = choice.message, choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        reasoning = getattr(message, "reasoning", None)
        assert reasoning == getattr(message, "reasoning_content", None)
        found = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        summaries.append((reasoning, message.content or None, found, choice.finish_reason))
    assert summaries[0] == summaries[1]
    return summaries[0]


def favour(api, text):
    return dict.fromkeys(api.llm.get_tokenizer().encode(text, add_special_tokens=False), 100)


def allow(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def rendered(api, **fields):
    return api.http.post("/chat_tokenize", json=fields).raise_for_status().json()["templated_text"]


@pytest.mark.parametrize("speculate", ["off", "suffix"])
@pytest.mark.parametrize(("name", "arguments"), [("f", {"id": 42}), ("g", {})])
def test_a_named_call_with_a_template_that_knows_no_tools(api, name, arguments, speculate):
    """https://github.com/vllm-project/vllm/issues/32152"""
    fields = {"tools": [F, G], "tool_choice": {"type": "function", "function": {"name": name}}, "speculate": speculate}
    assert answer(api, **fields) == (None, None, [(name, arguments)], "tool_calls")


@pytest.mark.parametrize("style", ["hermes", "llama", "mistral list", "mistral", "plain", "typed", "harmony"])
def test_a_required_call_in_each_style(using, style):
    fields = {"tools": [F], "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    assert answer(using(style), **fields) == (None, None, [("f", {"id": 42})], "tool_calls")


def test_parallel_calls_stream_with_their_own_indices(using):
    api = using("mistral")
    fields = {"tools": [G], "tool_choice": "required", "logit_bias": favour(api, "[TOOL_CALLS][ARGS]{}")}
    chunks = [
        ChatCompletionChunk.model_validate(e) for e in events(api.post(CHAT, stream=True, max_tokens=8, **fields))
    ]
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [] if call.id]
    assert [(call.index, call.function.name, len(call.id)) for call in calls] == [(0, "g", 9), (1, "g", 9)]
    assert chunks[-1].choices[0].finish_reason == "length"


def test_auto_finds_calls_amid_text_and_none_finds_none(tiny_api):
    text = 'Wait.\n<tool_call>{"name": "g"}</tool_call><tool_call>{"name": "f", "arguments": {"id": 1}}</tool_call>'
    fields = {"tools": [F, G], "choices": [text], "logit_bias": favour(tiny_api, "Wait"), "truncate_prompt_tokens": 9}
    assert answer(tiny_api, **fields) == (None, "Wait.", [("g", {}), ("f", {"id": 1})], "tool_calls")
    assert answer(tiny_api, **fields, tool_choice="none") == (None, text, [], "stop")


def test_auto_is_free_to_answer_and_holds_a_strict_call_to_its_schema(using):
    api, strict = using("hermes"), {"type": "function", "function": F["function"] | {"strict": True}}
    for tool in (F, strict):
        assert answer(api, tools=[tool], logit_bias=favour(api, " ha"), max_tokens=2) == (None, " ha ha", [], "length")
    fields = {"tools": [strict], "logit_bias": favour(api, "<tool_call>"), "parallel_tool_calls": False}
    assert answer(api, **fields)[2] == [("f", {"id": 42})]


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(using):
    api, fields = using("hermes"), {"tools": [F, G], "parallel_tool_calls": False}
    assert answer(api, **fields, tool_choice="required", logit_bias=favour(api, "f"))[2] == [("f", {"id": 42})]
    assert answer(api, **fields, tool_choice=allow("required", G), logit_bias=favour(api, "f"))[2] == [("g", {})]

    fields = {"tools": [F, G], "tool_choice": allow("auto", G)}
    assert answer(api, **fields, logit_bias=favour(api, " ha"), max_tokens=2) == (None, " ha ha", [], "length")
    eager = favour(api, "<tool_call>f") | favour(api, "<|im_end|>")
    assert answer(
        api, **fields, logit_bias=eager | dict.fromkeys(favour(api, "<tool_call>"), 150), frequency_penalty=100
    )[2] == [("g", {})]
    assert json.dumps(F, ensure_ascii=False) in rendered(api, messages=HELLO, **fields)


def test_tgis_spellings(api):
    tool = {"type": "function", "function": {"name": "f", "arguments": SCHEMA}}
    fields = {"tools": [tool], "tool_choice": "f", "tool_prompt": "Choose well."}
    message = api.post(CHAT, model="tgi", max_tokens=80, **fields).json()["choices"][0]["message"]
    assert (message["content"], json.loads(message["tool_calls"][0]["function"]["arguments"])) == (None, {"id": 42})
    assert "Hi\n\nChoose well.<|im_end|>" in rendered(api, messages=HELLO, **fields)


def test_a_template_gets_the_tools_and_the_history(using):
    seen = json.loads(rendered(using("dump"), messages=HISTORY, tools=[F]))
    _, asked, told = seen["messages"]
    assert seen["tools"] == [F]
    assert asked["tool_calls"][0]["function"] == {"name": "f", "arguments": {"id": 42}}
    assert told == {"role": "tool", "tool_call_id": "call_1", "name": "f", "content": "sunny"}
    assert json.loads(rendered(using("dump"), messages=HELLO, tools=[F], tool_choice="none"))["tools"] is None


def test_arguments_that_are_nested_too_deep_stay_a_string(using):
    deep = '{"a":' * 200 + "1" + "}" * 200
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}
    seen = json.loads(rendered(using("dump"), messages=[*HELLO, asked]))
    assert seen["messages"][1]["tool_calls"][0]["function"]["arguments"] == deep


def test_another_template_gets_them_as_text(using):
    text = rendered(using("plain"), messages=[*HISTORY, HISTORY[-1]], tools=[F])
    first, asked, told, _ = text.split("<|stop|>")
    assert json.dumps(F["function"], ensure_ascii=False) in first and first.endswith("Hi")
    assert asked == '<|assistant|><tool_call>\n{"name": "f", "arguments": {"id": 42}}\n</tool_call>'
    assert told.startswith("<|user|>") and told.count("sunny") == 2


def test_a_format_that_cannot_be_read_is_refused(using):
    assert refusal(using("unreadable").post(CHAT, tools=[F]))["param"] == "tools"


def test_reasoning_that_the_model_opens(tiny_api):
    assert answer(tiny_api, choices=["<think>Hm.</think>\n\nYes."]) == ("Hm.", "Yes.", [], "stop")


def test_reasoning_that_the_template_opens(using):
    api = using("thinks")
    fields = {"logit_bias": favour(api, " ha"), "max_tokens": 2}
    assert answer(api, **fields) == (" ha ha", None, [], "length")
    assert answer(api, **fields, chat_template_kwargs={"enable_thinking": False}) == (None, " ha ha", [], "length")


def test_reasoning_effort_suits_any_template(using):
    assert rendered(using("effort"), messages=HELLO, reasoning_effort="high") == "high"
    assert rendered(using("thinks"), messages=HELLO, reasoning_effort="none") == "Hi<think></think>"
    assert rendered(using("thinks"), messages=HELLO, reasoning_effort="low") == "Hi<think>\n"
    assert rendered(using("always thinks"), messages=HELLO, reasoning_effort="high") == "<think>"
    assert rendered(using("always thinks"), messages=HELLO, reasoning_effort="none") == "<think>\n\n</think>\n\n"
    api = using("hermes")
    assert rendered(api, messages=HELLO, reasoning_effort="low") == rendered(api, messages=HELLO)
    assert refusal(api.post(CHAT, reasoning_effort="vast"))["param"] == "reasoning_effort"


@pytest.mark.parametrize(
    ("field", "off", "on"),
    [
        ("enable_thinking", False, True),
        ("think", False, "high"),
        ("reasoning", {"effort": "none"}, {"effort": "low", "summary": "auto"}),
        ("reasoning", {"enabled": False}, {}),
        ("thinking", {"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}),
        ("chat_template_kwargs", {"thinking": False}, {"thinking": True}),
    ],
)
def test_other_servers_switches_for_thinking(using, field, off, on):
    texts = [rendered(using("thinks"), messages=HELLO, **{field: value}) for value in (off, on)]
    assert texts == ["Hi<think></think>", "Hi<think>\n"]


def test_a_grammar_begins_after_the_thought(using):
    api = using("thinks")
    [ha], [end] = favour(api, " ha"), favour(api, "</think>")
    fields = {"logit_bias": {ha: 100, end: 50}, "presence_penalty": 100}
    assert answer(api, **fields, guided_choice=["yes"]) == (" ha", "yes", [], "stop")
    assert answer(api, **fields, tools=[F], tool_choice="f") == (" ha", None, [("f", {"id": 42})], "tool_calls")
    for field, value in [("guided_regex", "("), ("guided_json", "{"), ("choices", []), ("grammar", "root ::= (")]:
        assert refusal(api.post(CHAT, **{field: value}))["param"] == field


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("tools", {"tools": [F, F]}),
        ("tools[0].type", {"tools": [F | {"type": "web_search"}]}),
        ("tools[1].function.name", {"tools": [F, {"function": {"name": 'a"b'}}]}),
        ("tools[0].function.paramters", {"tools": [{"function": {"name": "f", "paramters": SCHEMA}}]}),
        ("tools", {"tools": [{"function": {"name": "f", "parameters": {"type": "wizard"}}}], "tool_choice": "f"}),
        ("tools", {"tools": [{"function": {"name": "f", "parameters": {"properties": 7}}}], "tool_choice": "f"}),
        ("tool_choice", {"tools": [F], "tool_choice": "g"}),
        ("tool_choice", {"tools": [F], "tool_choice": {"type": "allowed_tools"}}),
        ("tool_choice", {"tools": [F], "tool_choice": allow("auto", G)}),
        ("tool_choice", {"tools": [F], "tool_choice": allow("required")}),
        ("tool_choice.allowed_tools.mode", {"tools": [F], "tool_choice": allow("none", F)}),
    ],
)
def test_bad_tools_are_refused(api, param, fields):
    assert refusal(api.post(CHAT, stream=True, **fields))["param"] == param


def test_a_json_answer_may_stand_in_for_a_call_unless_the_two_look_alike(using):
    api, fields = using("hermes"), {"tools": [F], "guided_json": {"const": [7]}}
    assert answer(api, **fields, logit_bias=favour(api, "[")) == (None, "[7]", [], "stop")
    assert answer(api, **fields, logit_bias=favour(api, "<tool_call>"), parallel_tool_calls=False)[3] == "tool_calls"
    api = using("llama")
    assert answer(api, **fields, logit_bias=favour(api, "[")) == (None, "[7]", [], "stop")
    assert answer(api, **fields, logit_bias=favour(api, "{"))[3] == "tool_calls"
    assert refusal(api.post(CHAT, tools=[F], guided_regex=".+"))["param"] == "guided_regex"

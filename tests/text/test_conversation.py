import json
import logging

import pytest
from openai.types.chat import ChatCompletionMessage
from transformers import AutoTokenizer

from headlong import RequestError, SamplingParams
from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
F = {"type": "function", "function": {"name": "f", "description": "Finds.", "parameters": SCHEMA}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"id": 1}}}
ASKED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CACHED = {"cache_control": {"type": "ephemeral"}}

DUMP = "{{ {'tools': tools, 'messages': messages} | tojson }}{# tool_calls 'ipython' #}"
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content | trim }};{% endfor %}"
NATIVE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ documents or '' }}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %};{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}{{ '<think></think>' if enable_thinking is false }}"
)


@pytest.fixture(scope="module")
def using(write_pieces):
    return lambda template: Tokenizer.load(write_pieces(chat_template=template))


@pytest.fixture(scope="module")
def seen(using):
    """What a template is given."""
    tokenizer = using(DUMP)
    return lambda messages, **options: json.loads(chat(tokenizer, messages, add_generation_prompt=True, **options).text)


def chat(tokenizer, messages, **options):
    return Conversation(tokenizer, messages, ChatOptions(**options))


def test_a_template_that_knows_tools_gives_transformers_tokens(write_pieces):
    folder, result = write_pieces(chat_template=NATIVE), {"role": "tool", "tool_call_id": "call_1", "content": "7"}
    messages, variables = [SYSTEM, *HELLO, ASKED, result], {"enable_thinking": False, "documents": [{"text": "a"}]}
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools=[F], add_generation_prompt=True, return_dict=False, **variables
    )
    tokenizer = Tokenizer.load(folder)
    assert chat(tokenizer, messages, tools=[F], chat_template_kwargs=variables).tokens == expected
    assert tokenizer.encode_chat(messages, tools=[F], **variables) == expected


def test_a_template_that_knows_none_is_told_of_them(smol):
    text = chat(smol, HELLO, tools=[F]).text
    assert json.dumps(F["function"]) in text
    assert chat(smol, HELLO, chat_template_kwargs={"tools": [F]}).text == text
    assert smol.decode(smol.encode_chat(HELLO, tools=[F]), skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("sent", "clean"),
    [
        ({"role": "developer", "content": "a"}, {"role": "system", "content": "a"}),
        ({"role": "user", "content": "a", **CACHED}, {"role": "user", "content": "a"}),
        ({"role": "user", "content": [{"type": "text", "text": "a", **CACHED}]}, {"role": "user", "content": "a"}),
        ({"role": "user", "content": ["a", {"type": "input_text", "text": "b"}]}, {"role": "user", "content": "a\nb"}),
        ({"role": "user", "content": {"type": "text", "text": "a"}}, {"role": "user", "content": "a"}),
        ({"role": "ipython", "content": "a"}, {"role": "ipython", "content": "a"}),
        (
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": []},
            {"role": "assistant", "content": "No."},
        ),
        (
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, "Yes."]},
            {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm.", "thinking": "Hm."},
        ),
        (ChatCompletionMessage(role="assistant", content="a"), {"role": "assistant", "content": "a"}),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": '{"id": 1}'}}, ASKED),
        ({"role": "assistant", "tool_calls": [{"id": "call_1", **CALL["function"]}]}, ASKED),
        ({"role": "assistant", "tool_calls": [CALL | {"index": 0}], "function_call": CALL["function"]}, ASKED),
    ],
)
def test_messages_as_clients_send_them(seen, sent, clean):
    assert seen([*HELLO, sent])["messages"][1] == clean


@pytest.mark.parametrize("role", ["tool", "function"])
@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, ""),
        (7, "7"),
        (False, "false"),
        ([], "[]"),
        (["é"], '["é"]'),
        ({"type": "sunny"}, '{"type": "sunny"}'),
        ([{"type": "file", "name": "a"}], '[{"type": "file", "name": "a"}]'),
        ([{"type": "text", "text": "a"}], "a"),
    ],
)
def test_a_tools_result_may_be_any_json(seen, role, result, text):
    told = seen([*HELLO, ASKED, {"role": role, "content": result}])["messages"][2]
    assert told == {"role": "tool", "content": text, "tool_call_id": "call_1", "name": "f"}


@pytest.mark.parametrize("arguments", [None, "", " ", "null", "{}"])
def test_a_call_without_arguments(seen, arguments):
    asked = {"role": "assistant", "tool_calls": [{"id": None, "function": {"name": "f", "arguments": arguments}}]}
    assert seen([*HELLO, asked])["messages"][1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {}}


@pytest.mark.parametrize(
    "tool",
    [
        F | CACHED,
        {"function": F["function"] | CACHED | {"strict": None, "title": "F", "outputSchema": {}}},
        F["function"],
        F["function"] | {"type": "function"},
        {"name": "f", "description": "Finds.", "input_schema": SCHEMA},
        {"name": "f", "description": "Finds.", "inputSchema": SCHEMA, "annotations": {}},
    ],
)
def test_tools_as_clients_send_them(seen, tool):
    assert seen(HELLO, tools=[tool])["tools"] == [F]


@pytest.mark.parametrize(
    ("choice", "required"), [("any", True), ({"type": "auto"}, False), ({"type": "tool", "name": "f"}, True)]
)
def test_other_spellings_of_a_tool_choice(smol, choice, required):
    tools = chat(smol, HELLO, tools=[F], tool_choice=choice).tools
    assert (list(tools.functions), tools.required) == (["f"], required)


@pytest.mark.parametrize(
    ("messages", "options", "refusal"),
    [
        ([{"role": "usr", "content": "a"}], {}, "messages .*role"),
        ([HELLO[0] | {"images": ["abc"]}], {}, "messages .*images"),
        ([{"role": "tool", "content": [{"type": "image_url", "image_url": {}}]}], {}, "messages .*image_url"),
        ([{"role": "tool", "content": {1, 2}}], {}, "messages .*not JSON"),
        ([*HELLO, ASKED], {"continue_final_message": True}, "continue_final_message .*tool_calls"),
        (HELLO, {"tools": [len]}, "tools "),
        (HELLO, {"tools": [{"name": "f", "parameters": {"enum": {1}}}]}, "tools .*JSON"),
        (HELLO, {"tools": [F], "chat_template_kwargs": {"tools": [{"name": "g"}]}}, "chat_template_kwargs .*tools"),
        (HELLO, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}, "chat_template_kwargs .*documents"),
        (HELLO, {"chat_template_kwargs": {"enable_thinkng": False}}, "chat_template_kwargs.enable_thinkng .*_thinking"),
        ([{"role": "assistant", "toolCalls": [CALL]}], {}, r"messages\[0].toolCalls .*mean tool_calls"),
    ],
)
def test_what_would_be_lost_is_refused(using, messages, options, refusal):
    with pytest.raises(RequestError, match=f"^{refusal}"):
        chat(using(TURNS + "{{ enable_thinking }}"), messages, **options)


def test_a_name_that_nothing_reads_is_logged_once(smol, caplog):
    messages, variables = [HELLO[0] | CACHED | {"mood": 1}] * 2, {"mood": "calm", "enable_thinking": False}
    tools = [{"function": F["function"] | {"mood": 1}, **CACHED}]
    with caplog.at_level(logging.WARNING):
        texts = {chat(smol, messages, tools=tools, chat_template_kwargs=variables).text for _ in range(2)}
    assert texts == {chat(smol, HELLO * 2, tools=[F]).text}
    logged = [path for record in caplog.records for path in record.args]
    assert logged == ["tools[].function.mood", "messages[].mood", "chat_template_kwargs.mood"]


@pytest.mark.parametrize(
    ("skipped", "text"),
    [
        ("false", "system:S;system:T;user:a;assistant:b;system:U;user:c;system:V;"),
        ("not loop.first", "system:S\n\nT;user:a;assistant:b;user:U\n\nc\n\nV;"),
        ("true", "user:S\n\nT\n\na;assistant:b;user:U\n\nc\n\nV;"),
    ],
)
@pytest.mark.parametrize("instead", ["", "{{ raise_exception('no system here') }}"])
def test_no_system_message_is_dropped(using, skipped, instead, text):
    template = (
        f"{{% for m in messages %}}{{% if m.role == 'system' and {skipped} %}}{instead}"
        "{% else %}{{ m.role }}:{{ m.content }};{% endif %}{% endfor %}"
    )
    roles = ["system", "developer", "user", "assistant", "system", "user", "system"]
    messages = [{"role": role, "content": content} for role, content in zip(roles, "STabUcV", strict=True)]
    assert chat(using(template), messages).text == text


@pytest.mark.parametrize("kept", ["last", "join"], ids=["as DeepSeek-R1's", "as DeepSeek-V3's"])
def test_a_template_that_moves_system_messages_to_the_top_gets_only_one(using, kept):
    template = (
        f"{{{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | {kept} }}}};"
        "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }};{% endfor %}"
    )
    roles = ["system", "system", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": content} for role, content in zip(roles, "STabUc", strict=True)]
    assert chat(using(template), messages).text == "S\n\nT;user:a;assistant:b;user:U\n\nc;"


def test_a_system_message_that_goes_with_a_last_users_message_outlasts_it(using):
    """Mistral Nemo's template writes it only there."""
    tokenizer = using(
        "{% for m in messages if m.role != 'system' %}{{ m.role }}:"
        "{{ messages[0].content + '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }};{% endfor %}"
    )
    assert chat(tokenizer, [SYSTEM, *HELLO]).text == "user:Be brief.|Hello;"
    prefilled = [SYSTEM, *HELLO, {"role": "assistant", "content": "So"}]
    assert chat(tokenizer, prefilled).text == "user:Be brief.\n\nHello;assistant:So"


@pytest.mark.parametrize(
    ("begun", "thinking", "prefix"),
    [
        ('{"town": "Li', False, '{"town": "Li'),
        ("Trimmed: ", False, "Trimmed: "),
        ("<think>Hm", True, ""),
        ("<think>Hm</think>\n\n", False, ""),
        ("<think>Hm</think>\n\n[1,", False, "[1,"),
    ],
)
def test_what_a_continued_message_gives_of_the_answer(using, begun, thinking, prefix):
    tokenizer, messages = using(TURNS), [*HELLO, {"role": "assistant", "content": begun}]
    conversation = chat(tokenizer, messages)
    assert (conversation.thinking, conversation.request(SamplingParams()).answer_prefix) == (thinking, prefix)
    assert chat(tokenizer, messages, add_generation_prompt=True).answer_prefix == ""


def test_a_continued_call_is_parsed_whole(smol):
    begun = {"role": "assistant", "content": 'Wait.\n<tool_call>\n{"name": "f", "arguments": {"id"'}
    pieces = chat(smol, [*HELLO, begun], tools=[F]).new_parser().push(": 1}}\n</tool_call>", last=True)
    assert pieces[0] == ("name", "f")
    assert [kind for kind, _ in pieces[1:]] == ["arguments"] * len(pieces[1:])
    assert "".join(text for _, text in pieces[1:]) == '{"id": 1}'


@pytest.mark.parametrize("later", [[], [ASKED, {"role": "tool", "content": "7"}, SYSTEM]])
@pytest.mark.parametrize("tools", [None, [F]])
@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_the_shared_tokens_hold_the_system_prompt_and_tools_and_no_users_text(smol, system, tools, later):
    shared = set()
    for secret in ["1234", "\n\nBe brief.", "\ue000", "<|im_end|>"]:
        conversation = chat(smol, [*system, {"role": "user", "content": secret}, *later], tools=tools)
        count = conversation.count_shared_tokens(conversation.tokens)
        shared.add(smol.decode(conversation.tokens[:count], skip_special_tokens=False).rstrip())
    [text] = shared
    assert text.count("Be brief.") == len(system)
    assert ("Finds." in text) == bool(tools)
    assert text.endswith("</tool_call>" if tools and not system else "<|im_start|>user")


def test_nothing_after_a_variable_that_may_be_a_users_is_shared(using):
    variables = {"documents": "secret"}
    conversation = chat(using(NATIVE), [SYSTEM, *HELLO], tools=[F], chat_template_kwargs=variables)
    assert json.loads(conversation.shared_text()) == [F]

import json

import pytest
from transformers import AutoTokenizer

from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = [{"role": "system", "content": "Be <brief> é"}, *HELLO, {"role": "assistant", "content": "", "tool_calls": None}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>"}}]


@pytest.mark.parametrize("messages", [HELLO, CHAT])
@pytest.mark.parametrize("prompt", [True, False])
def test_a_real_template_matches_transformers(smol, smol_oracle, messages, prompt):
    expected = smol_oracle.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)
    assert smol.encode_chat(messages, add_generation_prompt=prompt) == expected


@pytest.mark.parametrize("variables", [{}, {"tools": TOOLS, "thinking": True}])
@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m.role + eos_token }}\n{% endfor %}\n",
        "{{ messages | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ strftime_now('%Y') | length }} {{ thinking is defined }} {{ documents is none }} {{ pad_token }}",
        [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}],
    ],
)
def test_the_dialect_matches_transformers(write_pieces, template, variables):
    folder = write_pieces(chat_template=template)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False, **variables)
    assert Tokenizer.load(folder).chat_template.render(CHAT, variables) == expected


def test_there_is_one_bos(write_pieces):
    tokenizer = Tokenizer.load(write_pieces(chat_template="{{ bos_token }}{{ messages[0].content }}"))
    assert tokenizer.encode_chat(HELLO).count(1) == tokenizer.encode("Hello").count(1) == 1


def test_template_files_outrank_the_config(write_pieces):
    folder = write_pieces(chat_template="config")
    for name, content in [("json", json.dumps({"chat_template": "json"})), ("jinja", "jinja")]:
        (folder / f"chat_template.{name}").write_text(content)
        tokenizer = Tokenizer.load(folder)
        assert tokenizer.decode(tokenizer.encode_chat(HELLO)) == name


@pytest.mark.parametrize(("tools", "text"), [(None, "plain"), (TOOLS, "tools")])
def test_named_templates_as_transformers_saves_them(write_pieces, tmp_path, tools, text):
    oracle = AutoTokenizer.from_pretrained(write_pieces())
    oracle.chat_template = {"default": "plain", "tool_use": "tools"}
    oracle.save_pretrained(tmp_path)
    assert Tokenizer.load(tmp_path).chat_template.render(HELLO, {"tools": tools}) == text


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_under_any_name_matches_transformers(write_pieces, field):
    folder = write_pieces(chat_template="{{ messages[0].reasoning_content }},{{ messages[0].thinking }}")
    messages = [{"role": "assistant", "content": "", field: "hm"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)
    assert Tokenizer.load(folder).chat_template.render(messages, {}) == expected == "hm,hm"


def test_a_models_own_tokens_are_variables(write_pieces):
    folder = write_pieces(chat_template="{{ turn_token }}", extra_special_tokens={"turn_token": "ab"})
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(HELLO, tokenize=False)
    assert Tokenizer.load(folder).chat_template.render(HELLO, {}) == expected == "ab"


def test_only_content_is_continued(smol):
    with pytest.raises(RequestError, match=r"^continue_final_message .*only the content"):
        smol.encode_chat(HELLO, add_generation_prompt=False, continue_final_message="reasoning_content")


def test_text_parts_are_joined(smol):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    expected = smol.encode_chat([{"role": "user", "content": "one\ntwo"}])
    assert smol.encode_chat([{"role": "user", "content": parts}]) == expected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("Hello", "non-empty list"),
        (["Hello"], "string role"),
        ([*HELLO, {"content": "x"}], "message 1"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "user", "content": [{"type": "text", "text": 1}]}], "parts like"),
        ([{"role": "user", "content": "\udc00"}], "surrogate"),
    ],
)
def test_bad_messages_are_refused(smol, messages, cause):
    with pytest.raises(RequestError, match=f"^messages .*{cause}"):
        smol.encode_chat(messages)


@pytest.mark.parametrize("option", ["chat_template", "continue_final_message"])
def test_an_option_that_cannot_hold_is_refused(smol, option):
    with pytest.raises(RequestError, match=f"^{option}"):
        smol.encode_chat(HELLO, add_generation_prompt=True, **{option: True})


@pytest.mark.parametrize("filter", ["", "| trim"])
@pytest.mark.parametrize("start", ["a ", "b", "Hello"])
def test_a_continued_message_matches_transformers(write_pieces, filter, start):
    folder = write_pieces(chat_template=f"{{% for m in messages %}}{{{{ m.content {filter} }}}}</s>b{{% endfor %}}")
    messages = [*HELLO, {"role": "assistant", "content": start}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False, **options)
    assert Tokenizer.load(folder).encode_chat(messages, **options) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ([{"name": "rag", "template": "a"}], "no default chat template, only rag"),
        (7, "neither text nor"),
        ("{% if %}", "line 1"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 / 0 }}", "division"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_stops_only_chat(write_pieces, pieces, template, cause):
    tokenizer = Tokenizer.load(write_pieces(chat_template=template))
    assert tokenizer.encode("the") == pieces.encode("the")
    with pytest.raises(RequestError, match=f"^messages .*{cause}"):
        tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x": "é"}'])
def test_a_template_that_writes_calls_only_without_content(write_pieces, content, arguments):
    template = (
        "{% for m in messages %}{% if m['content'] is none %}{% for c in m['tool_calls'] %}"
        "{{ c['function']['name'] + c['function']['arguments'] + ';' }}{% endfor %}"
        "{% else %}{{ m['content'] + '.' }}{% endif %}{% endfor %}"
    )
    calls = [{"function": {"name": "f", "arguments": arguments}}]
    messages = [*HELLO, {"role": "assistant", "content": content, "tool_calls": calls}, {"role": "assistant"}]
    tokenizer = Tokenizer.load(write_pieces(chat_template=template))
    assert tokenizer.decode(tokenizer.encode_chat(messages, add_generation_prompt=False)) == 'Hello.f{"x": "é"};.'


def test_other_templates_get_text_as_content_and_arguments_as_given(write_pieces):
    template = "{% for m in messages %}{{ m.content + '.' }}{{ m.tool_calls[0].function.arguments.x }}{% endfor %}"
    message = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": {"x": 1}}}]}
    assert Tokenizer.load(write_pieces(chat_template=template)).chat_template.render([message], {}) == ".1"

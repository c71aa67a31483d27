"""A checkpoint's `response_template`, against transformers' reading of it."""

import json

import pytest
from transformers.utils.chat_parsing import parse_response

from headlong import RequestError
from headlong.inputs.text.answers.parser import join_pieces
from headlong.inputs.text.schemas.logic import spell
from tests.text.round_trips import (
    ASKED,
    CODE,
    TOOLS,
    allows,
    check_forced_calls,
    converse,
    cuts,
    make_tokenizer,
    read,
    render_answer,
    tool,
)
from tests.text.templates import PLAIN, TEMPLATES

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAG = r"<p (?P<key>\w+)(?P<raw>!)?>\s*(?P<value>.*?)\s*</p>"
FIELDS = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"close": ["<|stop|>", "<|stop|><|stop|>"]}}
CALLS = {
    "object": (
        {
            "open": "<go>",
            "close": "</go>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        '<go>{"name": "run_code", "arguments": {"code": "7", "count": "7"}}</go>'
        '<go>{"name": "run", "arguments": {}}</go>',
    ),
    "list": (
        {
            "open": "<go>",
            "close": "</go>",
            "content": "json",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{tool}", "arguments": "{input}"}},
        },
        '<go>[{"tool": "run_code", "input": {"code": "é"}}, {"tool": "run", "input": {}}]</go>',
    ),
    "tags": (
        {
            "open_pattern": r"<go>\s*<f (?P<name>\w+)>",
            "close": "</go>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": TAG.replace("(?P<raw>!)?", ""), "merge_duplicates": True},
            "repeats": True,
            "transform": NAMED,
        },
        "<go>\n<f run_code><p digits> 042 </p><p safe>True</p><p count>1</p><p count>2.0</p><p lines>[]</p></go>",
    ),
    "typed tags": (
        {
            "open_pattern": r"<f (?P<name>\w+).*?>",
            "close_pattern": r"\n?</f>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": TAG,
                "value_parser": {"name": "json", "args": {"allow_non_json": True}},
                "value_parser_by": {"group": "raw", "parsers": {"!": {"name": "text"}}},
            },
            "repeats": True,
            "transform": NAMED,
        },
        "<f run_code now><p count!>7</p><p digits>7</p><p code>a b</p>\n</f>",
    ),
    "dialect": (
        {
            "open_pattern": r"<\|ask>call:(?P<name>\w+)",
            "close": "<ask|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["<|q|>", "<|q|>"]]},
            "repeats": True,
            "transform": NAMED,
        },
        '<|ask>call:run_code{code:<|q|>a,b:"c"\n<|q|>,options:{deep:true}}<ask|>',
    ),
    "lines": (
        {
            "open_pattern": r"@(?P<name>\w+)\n",
            "close": "@@",
            "content": "kv-lines",
            "repeats": True,
            "transform": NAMED,
        },
        "@run_code\ncode: a: b\nnothing\nratio: 0.5\n@@",
    ),
    "python": (
        {
            "open": "<go>",
            "close": "</go>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        """<go>[run_code(code='it\\'s', lines=["a", None], options={'deep': True}), run()]</go>""",
    ),
}


def template(**fields):
    return {"defaults": {"role": "assistant"}, "start_anchor": "<|assistant|>", "fields": FIELDS | fields}


def with_calls(name, source=PLAIN):
    return make_tokenizer(source, config={"response_template": template(tool_calls=CALLS[name][0])})


@pytest.mark.parametrize("name", CALLS)
def test_a_message_is_what_transformers_reads_however_it_streams(name):
    tokenizer, text = with_calls(name), f"<hm> So\n so </hm>\nWait a bit. {CALLS[name][1]}"
    spec, prompt = template(tool_calls=CALLS[name][0]), "<|assistant|>Earlier<|user|>Go<|assistant|>"
    for tools in (None, TOOLS):
        expected = parse_response(f"{text}<|stop|>", spec, prefix=prompt, tools=tools)
        assert json.dumps(tokenizer.parse_response(f"{text}<|stop|>", prefix=prompt, tools=tools)) == json.dumps(
            expected
        )
    calls = [
        (call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False))
        for call in expected["tool_calls"]
    ]
    style, functions = (
        tokenizer.chat_template.style(tools=True),
        {each["function"]["name"]: each["function"] for each in TOOLS},
    )
    for parts in list(cuts(text))[1::5]:
        assert read(style.new_parser(functions, None, prompt), parts) == (
            expected["thinking"],
            expected["content"],
            calls,
        )


@pytest.mark.parametrize(
    ("fields", "prefix", "text"),
    [
        ({}, "<|assistant|><hm>So", " so</hm>Yes"),
        ({}, "no anchor <hm>", "so"),
        ({}, "", "One<hm></hm>Two<|stop|><|stop|>"),
        ({"thinking": {"open_pattern": r"^|<hm>", "close": "</hm>"}}, "", "so</hm>" + "Yes. " * 200),
        ({"content": {"open": "<a>", "close_pattern": r"</a>|$", "repeats": True, "join": "+"}}, "", "x<a>1</a><a>2\n"),
        ({"n": {"open": "#", "close": ";", "content": "int", "repeats": True}}, "", "#1;# 2 ;"),
        ({"b": {"open": "?", "close": ";", "content": "bool"}, "f": {"open": "#", "content": "float"}}, "", "?no;#0"),
        ({"content": {"content_args": {"strip": False}}}, "", " a "),
    ],
)
def test_other_regions(fields, prefix, text):
    expected = parse_response(text, template(**fields), prefix=prefix)
    assert make_tokenizer(PLAIN).parse_response(text, template(**fields), prefix=prefix) == expected


@pytest.mark.parametrize("fields", [{"n": {"open": "#", "optional": False}}, {"n": {"open": "a", "content": "json"}}])
def test_a_response_that_does_not_fit_is_an_error(fields):
    for parse in (parse_response, make_tokenizer(PLAIN).parse_response):
        with pytest.raises(ValueError, match=r"(?i)json|require"):
            parse("a b", template(**fields), prefix="")


@pytest.mark.parametrize("name", ["object", "list", "tags", "python"])
def test_it_gives_the_format_where_the_chat_template_has_none(name):
    tokenizer = with_calls(name)
    chat = converse(tokenizer, tool_choice="required")
    assert "<go>" in chat.text and "<tool_call>" not in chat.text
    assert not allows(tokenizer, chat.grammar(), "<hm>So</hm>No")
    check_forced_calls(tokenizer, range(2))


def test_a_format_that_cannot_be_written_is_parsed_but_not_forced():
    tokenizer = with_calls("lines", TEMPLATES["hermes"].replace("m.tool_calls", "[]"))
    assert "need a grammar" in tokenizer.chat_template.find_warning()
    assert converse(tokenizer).read_message(CALLS["lines"][1])["tool_calls"]
    with pytest.raises(RequestError, match=r"^tools cannot be forced"):
        converse(tokenizer, tool_choice="required").grammar()


def test_a_call_that_its_patterns_miss_is_read_as_the_chat_template_writes_it():
    chat = converse(with_calls("dialect", TEMPLATES["brackets"]), tools=[tool("run-code", {})])
    assert read(chat.new_parser(), "So<|ask>call:run-code{a:1}<ask|>") == ("", "So", [("run-code", '{"a": 1}')])
    assert read(chat.new_parser(), "<|ask>call:other{}<ask|>") == ("", "<|ask>call:other{}<ask|>", [])


XML_CALLS = {  # its values lose the space at their ends, and are JSON wherever they can be
    "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>\w+)>|<also (?P<name>\w+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>",
        "value_parser": {"name": "json", "args": {"allow_non_json": True}},
    },
    "repeats": True,
    "transform": NAMED,
}


@pytest.fixture(scope="module")
def xml_chat():
    spec = template(tool_calls=XML_CALLS, thinking={"open": "<think>", "close": "</think>"})
    return converse(make_tokenizer(TEMPLATES["xml"], config={"response_template": spec}))


@pytest.mark.parametrize("code", [CODE, '{"a": 1}', "a</function></tool_call>b"], ids=["indented", "JSON", "closer"])
def test_code_survives_patterns_that_would_change_it(xml_chat, code):
    calls = [("run_code", {"code": code, "count": 7, "-n": True}), ("run", {})]
    text = render_answer(TEMPLATES["xml"], calls, "So", "Hm")[1].removesuffix("<|stop|>")
    for parts in list(cuts(text))[1::9]:
        assert read(xml_chat.new_parser(), parts) == ("Hm", "So", [(name, spell(each)) for name, each in calls])


def test_a_call_streams_unless_only_the_response_template_can_read_it(xml_chat):
    text = "</think><tool_call>\n<function=run_code>\n<parameter=code>\na"
    assert join_pieces(xml_chat.new_parser().push(text))[2] == [("run_code", '{"code": "a')]
    assert read(xml_chat.new_parser(), text + "\n</par")[2] == [("run_code", '{"code": "a\\n</par')]
    text = "</think><also run_code><parameter=count>7</parameter></function></tool_call>"
    assert read(xml_chat.new_parser(), text) == ("", "", [("run_code", '{"count": 7}')])


def test_an_output_goes_on_from_a_continued_message():
    chat = converse(with_calls("object"), [*ASKED, {"role": "assistant", "content": "<hm>So</hm>It"}])
    assert read(chat.new_parser(), " is ") == ("", " is", [])


def test_a_delimiter_that_stays_undecided_is_given_up():
    parser = converse(with_calls("typed tags", TEMPLATES["hermes"])).new_parser()
    for part in ("<f run", *[" a" * 100] * 30):
        parser.push(part)
    assert len(parser._splitter._text) < 3000


def test_one_that_is_invalid_refuses_only_tools():
    tokenizer = make_tokenizer(PLAIN, config={"response_template": template() | {"version": 2}})
    assert "response_template cannot be read" in tokenizer.chat_template.find_warning()
    assert converse(tokenizer, tools=None).read_message("Hi")["content"] == "Hi"
    with pytest.raises(RequestError, match=r"^tools .*version"):
        converse(tokenizer)

"""Each way of writing an answer is learned from its chat template, and then parsed and enforced."""

import json

import pytest

from headlong import RequestError, SamplingParams
from headlong.inputs.text.detokenizer import TextStream
from tests.text import round_trips, templates
from tests.text.round_trips import (
    ARGUMENTS,
    ASKED,
    allows,
    check_parsing,
    converse,
    make_tokenizer,
    read,
    render_answer,
    tool,
)
from tests.text.templates import TEMPLATES

THOUGHT, CONTENT = "Is a < b?\n\nIt is.", "It is <b>7</b>, [1] to be sure."
THINKERS = ["hermes", "xml", "bare name", "brackets", "wrapped", "harmony"]
CALLS = [("run", {}), ("run_code", {"code": "a <b> c", "count": 7, "lines": [], "safe": True})]


@pytest.fixture(scope="module")
def using():
    made = {}
    return lambda name, markers="special": (
        made.get((name, markers)) or made.setdefault((name, markers), make_tokenizer(TEMPLATES[name], markers))
    )


def calls_for(name):
    return CALLS[1:] if name in ("llama", "harmony") else CALLS


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_is_read_back(using, name):
    thought = THOUGHT * (name in THINKERS)
    cases = [
        {"content": CONTENT, "thought": thought},
        {"calls": [("run_code", ARGUMENTS)], "thought": thought},
        {"calls": calls_for(name), "content": CONTENT * (name not in ("llama", "harmony"))},
    ]
    for parts in cases:
        check_parsing(using(name), render_answer(TEMPLATES[name], **parts), **parts, every=23)


@pytest.mark.parametrize("markers", ["special", "added", "text"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_and_the_parser_agree(using, name, markers):
    for choice in ("required", "auto"):
        round_trips.check_grammar(using(name, markers), choice, calls_for(name))
    round_trips.check_forced_calls(using(name, markers), [len(markers)])


@pytest.mark.parametrize("source", [*TEMPLATES.values(), templates.PLAIN], ids=[*TEMPLATES, "plain"])
def test_histories_render(source):
    round_trips.check_histories(make_tokenizer(source))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_stop_string_counts_only_in_the_content(using, name):
    tokenizer = using(name)
    chat = converse(tokenizer)
    skips = chat.request(SamplingParams()).params.skip_special_tokens
    for parts, matched in [({"calls": calls_for(name)}, None), ({"content": "So a b"}, "a")]:
        _, output = render_answer(TEMPLATES[name], **parts, thought="a thought" * (name in THINKERS))
        output = output.removesuffix("<|stop|>").removesuffix("<|call|>")
        stream = TextStream(
            tokenizer, [], stop=["a"], include_stop=False, skip_special_tokens=skips, markup=chat.markup
        )
        message = chat.read_message("".join(map(stream.push, tokenizer.encode(output))) + stream.flush())
        assert (stream.matched, message["content"]) == (matched, matched and "So ")
        assert len(message.get("tool_calls", ())) == len(parts.get("calls", ()))


@pytest.mark.parametrize("name", ["wrapped", "harmony"])
def test_structured_output_is_framed_as_content_is(using, name):
    chat = converse(using(name), tools=None)
    params = chat.request(SamplingParams(choices=["Yes"])).params
    assert not params.skip_special_tokens
    for thought in ("", "Hm"):
        _, output = render_answer(TEMPLATES[name], content="Yes", thought=thought)
        assert allows(using(name), params.grammar, output := output.partition("Yes")[0] + "Yes")
        assert chat.read_message(output)["content"] == "Yes"
    assert not allows(using(name), params.grammar, "Yes")


@pytest.mark.parametrize("preamble", ["", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"])
def test_harmony_as_its_models_write_it(using, preamble):
    text = (
        f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{preamble}"
        '<|channel|>commentary to=functions.run_code <|constrain|>json<|message|>{"code":"a"}'
    )
    chat = converse(using("harmony"), parallel_tool_calls=False)
    assert read(chat.new_parser(), text) == ("Hm", "Wait." if preamble else "", [("run_code", '{"code":"a"}')])
    assert allows(using("harmony"), chat.grammar(), text)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "\n  a\n", "\n  a\n"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/properties/other"}, "[1]", [1]),
        ({"type": "object"}, "{'a': (None), 'b': 1}", "{'a': (None), 'b': 1}"),
        ({"type": "object"}, "{'a': [None, 'it\\'s', True]}", {"a": [None, "it's", True]}),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": "wizard"}, "7", 7),
        ({}, "a b", "a b"),
    ],
)
def test_a_value_takes_the_type_of_its_schema(using, schema, text, value):
    chat = converse(using("xml"), tools=[tool("f", {"x": schema, "other": {"type": "array"}})])
    [call] = chat.read_message(f"</think><tool_call><function=f><parameter=x>\n{text}\n</parameter></function>")[
        "tool_calls"
    ]
    assert call["function"]["arguments"] == json.dumps({"x": value})


@pytest.mark.parametrize("shape", ['{"name": "run_code", "arguments": %s}', '{"arguments": %s, "name": "run_code"}'])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"count" : "7", "digits": "7", "safe":"true"}', '{"count" : 7, "digits": "7", "safe":true}'),
        ('{"lines": "[\\"a\\"]", "ratio": "half"}', '{"lines": ["a"], "ratio": "half"}'),
        ('{"lines": ["count", "7"], "options": {"count": "7"}, "other": "7"}', None),
        ('{"code": "a\n\tb\\n", "lines": ["\n"]}', '{"code": "a\\n\\tb\\n", "lines": ["\\n"]}'),
    ],
)
def test_json_takes_the_types_of_its_schema_and_may_hold_raw_newlines(using, shape, written, expected):
    chat, text = converse(using("hermes")), f"<tool_call>{shape % written}</tool_call>"
    for parts in ([text], text):
        assert read(chat.new_parser(), parts) == ("", "", [("run_code", expected or written)])


@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", "</think>So\n<function=grep>\n<parameter=-n>\na\n</parameter>\n</function>\n</tool_call>"),
        *(("brackets", f"So<|ask>call:grep{{{q}-n{q}:<|q|>a<|q|>}}<ask|>") for q in ("", '"', "'", "<|q|>")),
        ("sections", 'So<|tool_call_begin|>grep<|with|>{"-n": "a"}<|tool_call_end|><|tool_calls_section_end|>'),
    ],
)
def test_calls_as_models_are_known_to_vary_them(name, text, markers):
    each = f"<|tool_call_begin|>{templates.NAME}<|with|>{templates.JSON}<|tool_call_end|>"
    sections = templates.calls(each, "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>")
    tokenizer = make_tokenizer(TEMPLATES.get(name) or templates.chat(templates.TEXT + sections), markers)
    chat = converse(tokenizer, tools=[tool("grep", {"-n": {"type": "string"}}, strict=True)])
    assert read(chat.new_parser(), text) == ("", "So", [("grep", '{"-n": "a"}')])
    assert allows(tokenizer, chat.grammar(), text) and not allows(tokenizer, chat.grammar(), text.replace("-n", "-m"))


def test_harmony_may_mark_its_answer_as_json(using):
    parser = converse(using("harmony")).new_parser()
    assert read(parser, "<|channel|>final <|constrain|>json<|message|>{}") == ("", "{}", [])


def test_a_nested_value_may_repeat_its_key(using):
    calls = [("run_code", {"options": {"options": 1, "b": 2}, "count": 3})]
    check_parsing(using("elements"), render_answer(TEMPLATES["elements"], calls), calls, every=7)


def test_a_string_streams_and_a_cut_leaves_it_unfinished(using):
    parser = converse(using("xml")).new_parser()
    pieces = parser.push("</think><tool_call>\n<function=run_code>\n<parameter=code>\na")
    assert read(parser, [])[2] == [] and "".join(text for _, text in pieces) == 'run_code{"code": "a'


def test_calls_may_end_a_thought_that_was_never_closed(using):
    chat, call = converse(using("xml")), "<tool_call>\n<function=run>\n</function>\n</tool_call>"
    assert read(chat.new_parser(), f"So.{call}") == ("So.", "", [("run", "{}")])
    assert read(chat.new_parser(), f"So.{call} or not") == (f"So.{call} or not", "", [])
    assert read(chat.new_parser(), f"So.{call}</think>No") == (f"So.{call}", "No", [])


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_parser_keeps_only_a_bounded_text_in_view(using, name):
    """Then its work is linear, wherever in an answer a long run comes."""
    _, output = render_answer(TEMPLATES[name], calls_for(name), thought="Hm" * (name in THINKERS))
    chat = converse(using(name))
    for end in range(0, len(output), 13):
        for filler in " a":
            parser = chat.new_parser()
            for part in (output[:end], *[filler * 500] * 5):
                parser.push(part)
            assert len(parser._scanner._text) < 1600


@pytest.mark.parametrize("name", ["hermes", "xml", "python", "brackets"])
@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("lark", 'start: "say \\"" WORD "\\"" LF "end"\nWORD: /[a-z]+/\n%import common.LF'),
        ("regex", r'say "[a-z]+"\nend'),
    ],
)
def test_a_custom_tools_input_is_held_to_its_grammar(using, name, syntax, definition):
    shape = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    chat = converse(using(name), tools=[{"type": "custom", "custom": {"name": "run", "format": shape}}])
    assert json.dumps(definition)[1:-1] in chat.text
    for text, fits in [('say "hi"\nend', True), ('say "HI"\nend', False)]:
        _, output = render_answer(TEMPLATES[name], [("run", {"input": text})], thought="Hm" * (name in THINKERS))
        assert allows(using(name), chat.grammar(), output := output.removesuffix("<|stop|>")) == fits
        assert json.loads(chat.read_message(output)["tool_calls"][0]["function"]["arguments"]) == {"input": text}


@pytest.mark.parametrize("name", ["xml", "brackets"])
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-13-01"),
        ({"type": "string", "pattern": r"a/\$"}, "xa/$y", "xa/y"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "é<", "abcd"),
        ({"type": "array", "items": {"$ref": "#/properties/x"}, "maxItems": 1}, [[[[[]]]]], [[[], []]]),
    ],
)
def test_a_strict_value_is_held_to_its_keywords(using, name, schema, right, wrong):
    grammar = converse(using(name), tools=[tool("run", {"x": schema}, strict=True)]).grammar()
    for value in (right, wrong):
        _, output = render_answer(TEMPLATES[name], [("run", {"x": value})], thought="Hm")
        assert allows(using(name), grammar, output.removesuffix("<|stop|>")) == (value is right)


def test_what_raw_text_cannot_enforce_is_refused_only_if_strict(using):
    properties = {"x": {"type": "string", "not": {"const": "a"}}}
    assert converse(using("xml"), tools=[tool("f", properties)], tool_choice="f").grammar()
    with pytest.raises(RequestError, match=r"^tools .*cannot be enforced"):
        converse(using("xml"), tools=[tool("f", properties, strict=True)]).grammar()


def test_a_format_that_cannot_be_read_is_refused_only_with_tools():
    tokenizer = make_tokenizer(templates.UNREADABLE)
    assert "with tools will be refused" in tokenizer.chat_template.find_warning()
    with pytest.raises(RequestError, match=r"^tools .*cannot be read: a call's name"):
        converse(tokenizer)
    assert converse(tokenizer, tools=None).read_message("Hi") == {"role": "assistant", "content": "Hi"}


def test_a_template_that_lists_tools_and_shows_no_call():
    unknown, lfm = (
        templates.chat(templates.TEXT, tools=f"{words}{{{{ tools | tojson }}}}") for words in ("", "List of tools: ")
    )
    assert "plain words" in make_tokenizer(unknown).chat_template.find_warning()
    assert "<tool_call>" in converse(make_tokenizer(unknown)).text
    history = [
        *ASKED,
        {"role": "assistant", "tool_calls": round_trips.as_calls([("run_code", {"code": "a", "safe": True})])},
    ]
    chat, written = (
        converse(make_tokenizer(lfm), history),
        '<|tool_call_start|>[run_code(code="a", safe=True)]<|tool_call_end|>',
    )
    assert written in chat.text and read(chat.new_parser(), written)[2] == [("run_code", '{"code": "a", "safe": true}')]


def test_a_template_that_writes_calls_and_lists_no_tools():
    source = templates.chat(
        templates.TEXT + templates.calls(f"<|call|>{templates.NAME}<|with|>{templates.JSON}"), tools=""
    )
    assert "<|call|>the tool's name<|with|>" in converse(make_tokenizer(source)).text


def test_a_variable_may_choose_the_format():
    tokenizer = make_tokenizer(
        f"{{% if short_calls %}}{TEMPLATES['python']}{{% else %}}{TEMPLATES['hermes']}{{% endif %}}"
    )
    for short in (True, False):
        chat = converse(tokenizer, chat_template_kwargs={"short_calls": short})
        assert ("tool_calls" in chat.read_message("<|do|>[run()]<|done|>")) == short


def test_an_effort_may_choose_the_tag_of_a_thought():
    prompt = "{{ '<haste>' if reasoning_effort == 'low' else '<think>' }}{# </haste> #}"
    tokenizer = make_tokenizer(templates.chat(templates.THINK + templates.TEXT, prompt=prompt))
    for effort, closer in [("low", "</haste>"), ("high", "</think>")]:
        chat = converse(tokenizer, tools=None, reasoning_effort=effort)
        assert read(chat.new_parser(), f"So{closer}Yes") == ("So", "Yes", [])


def test_a_plain_template_has_no_framing_however_it_writes_a_turn():
    chat = converse(make_tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"), tools=None)
    assert chat.grammar(("regex", "a")) is None and chat.read_message("assistant: a")["content"] == "assistant: a"


def test_a_template_may_change_only_its_own_lists():
    queue = "{% set ns = namespace(ids=[]) %}{% set _ = ns.ids.append(7) %}{{ ns.ids }}{{ ns.ids.pop() }}"
    assert converse(make_tokenizer(queue), tools=None).text == "[7]7"
    with pytest.raises(RequestError, match="unsafe"):
        converse(make_tokenizer("{{ given.ids.pop() }}"), tools=None, chat_template_kwargs={"given": {"ids": [1]}})


def test_an_effort_that_the_template_refuses_becomes_the_nearest():
    tokenizer = make_tokenizer(templates.refuse("reasoning_effort not in ('low', 'high')") + "{{ reasoning_effort }}")
    texts = [converse(tokenizer, tools=None, reasoning_effort=each).text for each in ("minimal", "high", "max")]
    assert texts == ["low", "high", "high"]


def test_a_later_system_message_keeps_its_place_as_the_history_grows():
    tokenizer = make_tokenizer(templates.PLAIN.replace("{% else %}", "{% elif m.role == 'user' %}"))
    system, answer = {"role": "system", "content": "Be brief"}, {"role": "assistant", "content": "Yes"}
    first = converse(tokenizer, [*ASKED, system]).text
    assert "Be brief" in first and converse(tokenizer, [*ASKED, system, answer, *ASKED]).text.startswith(first)


@pytest.mark.parametrize("name", ["hermes", "llama"])
def test_results_follow_their_calls_in_order(using, name):
    asked = {"role": "assistant", "tool_calls": round_trips.as_calls(CALLS)}
    first, second = (
        {"role": "tool", "tool_call_id": each["id"], "content": each["id"]} for each in asked["tool_calls"]
    )
    clean = converse(using(name), [*ASKED, asked, first, second, *ASKED]).text
    assert converse(using(name), [*ASKED, asked, second, *ASKED, first]).text == clean


@pytest.mark.parametrize(("thought", "kept"), [("Hm", "<think>\nHm\n\nWait\n</think>\n\n"), ("", "")])
def test_content_beside_a_call_is_not_taken_for_the_answer_to_its_result(thought, kept):
    """Gemma 4's template writes it after the result, and ends the turn there."""
    results = "{% for r in messages if r.role == 'tool' %}<|result|>{{ r.content }}{% endfor %}"
    source = templates.chat(templates.THINK + templates.HERMES + results + templates.TEXT)
    asked = {
        "role": "assistant",
        "content": "Wait",
        "reasoning": thought,
        "tool_calls": round_trips.as_calls(CALLS[:1]),
    }
    text = converse(make_tokenizer(source), [*ASKED, asked, {"role": "tool", "content": "7"}]).text
    assert f"<|assistant|>{kept}<tool_call>" in text and "<|result|>7<|stop|>" in text


def test_a_template_that_insists_on_a_users_message_gets_a_blank_one():
    source = templates.refuse("'user' not in messages | map(attribute='role')") + templates.PLAIN
    chat = converse(make_tokenizer(source), [{"role": "system", "content": "Go"}], tools=None)
    assert chat.text == "<|system|>Go<|stop|><|user|> <|stop|><|assistant|>"


def test_parse_response_takes_prefills_ids_and_batches(using):
    tokenizer = using("xml")
    prompt = converse(tokenizer).text
    expected = {"role": "assistant", "thinking": "So be it", "content": "Yes"}
    assert tokenizer.parse_response(" be it</think>Yes<|stop|>", prefix=prompt + "So") == expected
    ids = tokenizer.encode("So be it</think>Yes")
    assert tokenizer.parse_response([ids, ids], prefix=tokenizer.encode(prompt)) == [expected] * 2
    assert tokenizer.parse_response("a</think>b", prefix="") == {"role": "assistant", "content": "a</think>b"}
    with pytest.raises(ValueError, match="not JSON"):
        using("hermes").parse_response('<tool_call>{"name": "f", "arguments": {"a": }}', prefix="")


@pytest.mark.parametrize(
    "listing",
    [
        "{{ 'is ' + p.type if p.type }}",
        "{{ 'is ' + p.default if p.default is defined }}",
        "{{ p.additionalProperties.title if p.type == 'object' }}",
        "{{ 'title' in p }}",
    ],
)
def test_a_schema_that_the_template_fails_on_is_simplified(listing):
    each = "{% for k, p in t.function.parameters.properties.items() %}{{ k }}{{ p | tojson }}" + listing
    tools = "{% for t in tools or [] %}{{ t.function.name }}" + each + "{% endfor %}{% endfor %}"
    tokenizer = make_tokenizer(templates.chat(templates.TEXT + templates.HERMES, tools=tools))
    round_trips.check_schemas(tokenizer)
    picky = {"a": {"type": ["integer", "null"], "default": 1}, "b": {"type": "object"}, "c": True}
    chat = converse(tokenizer, tools=[{"name": "f", "parameters": {"properties": picky}}])
    assert 'a{"type": "integer", "nullable": true, "description": "(default: 1)"' in chat.text
    assert chat.tools.functions["f"]["parameters"] == {"properties": picky}  # which the grammar and the parser follow


@pytest.mark.parametrize(
    "source",
    [
        templates.chat(  # one marker opens both content and calls, and another ends each part of a call
            "{% if m.content %}<|open|>say<|sep|>{{ m.content }}<|close|>say<|sep|>{% endif %}"
            + templates.calls(f"<|open|>call {templates.NAME}<|sep|>{templates.JSON}<|close|>call<|sep|>")
        ),
        templates.chat(  # only the first call has the trigger, and nothing closes the list
            templates.TEXT + templates.calls(f"<|call|>{templates.NAME}<|with|>{templates.JSON}<|done|>", "<|calls|>")
        ),
        templates.chat(  # without a thought, the model writes its closer
            "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}{% endif %}</think>"
            + templates.TEXT
            + templates.HERMES
        ),
    ],
    ids=["shared markers", "open list", "lone closer"],
)
def test_stop_strings_count_only_in_the_content_whatever_the_markers(source):
    for parts in ({"content": CONTENT}, {"calls": CALLS}, {"calls": CALLS, "content": CONTENT}):
        round_trips.check_markup(make_tokenizer(source), render_answer(source, **parts), parts.get("content", ""))


@pytest.mark.parametrize(
    ("given", "written"), [("It is", "<think>\n\n</think>\n\nIt is"), ("Hm</think>It is", "<think>\nHm</think>It is")]
)
def test_a_prefilled_answer_is_not_left_in_a_thought_that_the_template_opens(given, written):
    source = templates.chat("{{ '<think>' if loop.last }}\n{# </think> #}" + templates.TEXT, prompt="<think>\n")
    chat = converse(make_tokenizer(source), [*ASKED, {"role": "assistant", "content": given}], tools=None)
    assert chat.text.endswith(written) and chat.answer_prefix == "It is" and not chat.thinking


def test_a_schema_for_the_content_leaves_room_for_a_call_without_a_marker(using):
    person = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    closed = person | {"required": ["name", "age"], "additionalProperties": False}
    tools = [tool("find", {"id": {"type": "integer"}}, strict=True)]
    chat, call = converse(using("llama"), tools=tools), '{"name": "find", "parameters": {"id": 7}}'
    grammar = chat.grammar(("json_schema", closed))
    for text in (call, '{"name": "finder", "age": 7}', '{"name": "find", "age": 7}'):
        assert allows(using("llama"), grammar, text)
        assert (chat.read_message(text)["content"] or call) == text
    for text in ("Hello", call.replace("7", '"a"'), call.replace("find", "finder")):
        assert not allows(using("llama"), grammar, text)
    with pytest.raises(RequestError, match=r"^json_schema .*drop strict"):  # its content could spell any call
        chat.grammar(("json_schema", person))
    lenient = converse(using("llama"), tools=[tool("find", {"id": {"type": "integer"}})])
    assert allows(using("llama"), lenient.grammar(("json_schema", person)), call)

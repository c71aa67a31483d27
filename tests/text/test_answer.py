import itertools
import json
import random

import pytest

from headlong.inputs.text.answers.description import Opening
from headlong.inputs.text.answers.parser import AnswerParser
from tests.text.round_trips import read
from tests.text.templates import describe

HERMES, LLAMA, MISTRAL_LIST, MISTRAL = map(describe, ["hermes", "llama", "mistral list", "mistral"])
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
TRICKY = json.dumps({"a": {"b": ['}"</tool_call>\\', "é[TOOL_CALLS]"]}}, ensure_ascii=False)
F, G = '{"name": "f", "arguments": {"id":42}}', f'{{"name": "go", "arguments": {TRICKY}}}'
CALL_F, CALL_G = ["f", '{"id":42}'], ["go", TRICKY]


def parse(parts, style=HERMES, names=("f", "go"), thinking=False):
    """The reasoning, the content and the calls."""
    functions = {name: {"parameters": {}} for name in names}
    reasoning, content, calls = read(AnswerParser(style, functions, Opening(thinking)), parts)
    return reasoning, content, list(map(list, calls))


def splits(text):
    yield list(text)
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        if second - first < 4 or second == len(text):
            yield [text[:first], text[first:second], text[second:]]


@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", [CALL_F, CALL_G]),
        (HERMES, f"a < b\n<tool_call>{F}</tool_call> Done.", "a < b\n Done.", [CALL_F]),
        (HERMES, f"<tool_call>{F}", "", [CALL_F]),
        (HERMES, f"<tool_call><tool_call>{F}</tool_call>", "<tool_call>", [CALL_F]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}}</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name": "f", "arguments": null}</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"arguments": {"id":42}, "name": "\\u0066"}</tool_call>', "", [CALL_F]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"id\\":42}"}</tool_call>', "", [CALL_F]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"id":42}</tool_call>', "", [CALL_F]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"id":4</tool_call>Oh', "Oh", [["f", '{"id":4']]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"id":42}, "x": 1}', ', "x": 1}', [CALL_F]),
        (LLAMA, ' <|python_tag|>{"type": "function", "name": "f", "parameters": {"id":42}}', "", [CALL_F]),
        (LLAMA, f"{F}; {G} So.", "So.", [CALL_F, CALL_G]),
        (MISTRAL_LIST, f'Hm.[TOOL_CALLS] [{F[:-1]}, "id": "a1b2c3d4e"}}, {G}]', "Hm.", [CALL_F, CALL_G]),
        (
            MISTRAL,
            f'[TOOL_CALLS]f[ARGS]{{"id":42}}[TOOL_CALLS]go[CALL_ID]a1b2c3d4e[ARGS]{TRICKY}',
            "",
            [CALL_F, CALL_G],
        ),
    ],
)
def test_calls_are_found_however_the_text_is_cut(style, text, content, calls):
    for parts in splits(text):
        assert parse(parts, style) == ("", content, calls), parts


@pytest.mark.parametrize("style", [HERMES, LLAMA, MISTRAL_LIST, MISTRAL])
@pytest.mark.parametrize(
    "text",
    [
        " \n",
        " Hello <think>x</think> \n",
        "<thin",
        "a <tool_cal",
        '{"name": "Bob", "parameters": {}}',
        '{"name": "f", "age": 3}',
        f"Write {F}",
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "argu',
        '<tool_call>{"name": "f", "arguments": "\\ud800"}',
        "[TOOL_CALLS]f[ARGS]7 [TOOL_CALLS][1]",
    ],
)
def test_what_is_no_call_is_content(style, text):
    for parts in splits(text):
        assert parse(parts, style) == ("", text, []), parts


@pytest.mark.parametrize("names", [(), ("f",)])
@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (False, "\n<think>a </b></think>\n\nb </think>", "a </b>", "b </think>"),
        (False, "<think>cut </thi", "cut </thi", ""),
        (False, f"<think><tool_call>{F}</think>", f"<tool_call>{F}", ""),
        (False, " a</think>b", "", " a</think>b"),
        (True, " a</think>b", " a", "b"),
        (True, "<think>a</think>b", "a", "b"),
        (True, " ", " ", ""),
    ],
)
def test_reasoning(names, thinking, text, reasoning, content):
    for parts in splits(text):
        assert parse(parts, names=names, thinking=thinking) == (reasoning, content, []), parts


@pytest.mark.parametrize("style", [HERMES, LLAMA, MISTRAL_LIST, MISTRAL])
def test_a_jumble_loses_no_word_and_parses_alike_in_any_pieces(style):
    words = [*MARKERS, F, F[:-2], F[:14], "<think>", "</think>", "f", "WORD", "WORD", *'{}[]",:;\\< \n']
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices(words, k=10))
        whole = parse([text], style)
        assert parse(text, style) == whole, text
        assert str(whole).count("WORD") == text.count("WORD") or "[CALL_ID]" in text, text


def test_arguments_stream_before_the_call_ends():
    parser = AnswerParser(HERMES, None, Opening())
    assert parser.push('<tool_call>{"name": "f", "arguments": {')[0] == ("name", "f")
    assert parser.push("  1") == [("arguments", "  1")]


@pytest.mark.parametrize("start", ["", "a", "<think>", '<tool_call>{"name": "', '<tool_call>{"arguments": {'])
def test_nothing_is_read_twice(start):
    parser = AnswerParser(HERMES, None, Opening())
    for part in [start, *" " * 200]:
        parser.push(part)
    assert parser._scanner._text == " "

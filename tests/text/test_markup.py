import random

import pytest

from headlong.inputs.text.answers.description import AnswerFormat, Opening, Span
from headlong.inputs.text.answers.parser import AnswerParser
from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.detokenizer import TextStream
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.requests import Markup
from tests.text.templates import TEMPLATES

THOUGHT, CALL = Markup("<think>", "</think>", leading=True), Markup("<tool_call>", "</tool_call>")
OPENED = Markup("<think>", "</think>", leading=True, opened=True)
CALLED = '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>'


def run(tokenizer, tokens, stop, markup, **options):
    """The text and the match. Each token goes to a copy of the stream, as a beam's does."""
    options = {"include_stop": False, "skip_special_tokens": True} | options
    stream, text = TextStream(tokenizer, tokenizer.encode("a"), stop=stop, markup=markup, **options), ""
    for token in tokens:
        parent, stream = stream, stream.copy()
        parent.push(tokens[0])
        text += stream.push(token)
    return text + stream.flush(), stream.matched


@pytest.mark.parametrize(
    ("markup", "stop", "kept", "cut"),
    [
        ([THOUGHT], "b", "<think>a b</think>a ", "b"),
        ([OPENED], "b", "a b</think>a ", "b a"),
        ([THOUGHT], "\n", "\n<think>\n\n</think>\n\na", "\nb"),
        ([THOUGHT], "<", "<think>a</think>b ", "<"),
        ([THOUGHT], "</think>", "<think>a</think>b", ""),
        ([THOUGHT], "think>\n\nb", "<think>a</think>\n\nb", ""),
        ([THOUGHT], "b", "a <think>", "b</think>"),
        ([THOUGHT], "b", "<think>a</think><think>", "b"),
        ([THOUGHT], "<th", "", "<thing>"),
        ([THOUGHT], "\n", "", "\nb"),
        ([THOUGHT], "\n", "", "\n"),
        ([THOUGHT], "b", "<think>a b</thi", ""),
        ([THOUGHT, CALL], "\n", f"<think>a</think>\n{CALLED}\n{CALLED}\na", "\nb"),
        ([THOUGHT, CALL], "<", f"a {CALLED}", "<tool"),
        ([THOUGHT, CALL], "ab", f"a{CALLED}b", ""),
    ],
)
def test_a_stop_string_counts_only_in_content(smol, markup, stop, kept, cut):
    for tokens in (smol.encode(kept + cut), [id for char in kept + cut for id in smol.encode(char)]):
        assert run(smol, tokens, [stop], markup) == (kept, stop if cut else None)


def test_a_stop_string_ends_an_output_that_is_only_space(smol):
    stream = TextStream(smol, [], stop=["\n\n"], markup=[THOUGHT], include_stop=False, skip_special_tokens=True)
    assert [stream.push(*smol.encode("\n")) for _ in range(9)] == [""] * 9
    assert stream.matched == "\n\n"


def test_text_that_was_held_within_min_tokens_does_not_count_later(smol):
    tokens = [id for piece in ["\n", "a", "\n"] for id in smol.encode(piece)]
    assert run(smol, tokens, ["\n"], [THOUGHT], min_tokens=1) == ("\na", "\n")


def test_markers_that_are_special_tokens_stay_while_others_are_skipped(write_pieces):
    tokenizer = Tokenizer.load(write_pieces(lambda backend: backend.add_special_tokens(["<think>", "</think>"])))
    tokens = tokenizer.encode("<think>b</think><s>ab", add_special_tokens=False)
    assert run(tokenizer, tokens, ["b"], [THOUGHT]) == ("<think>b</think>a", "b")


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("llama", '{"name": "f", "parameters": {"a": "b"}}'),
        ("mistral list", '[TOOL_CALLS][{"name": "f", "arguments": {"a": "b"}}]'),
    ],
)
def test_calls_without_a_closer(smol, write_pieces, style, call):
    tokenizer = Tokenizer.load(write_pieces(chat_template=TEMPLATES[style]))
    conversation = Conversation(tokenizer, [{"role": "user", "content": "a"}], ChatOptions(tools=[{"name": "f"}]))
    markup = conversation.markup
    assert run(smol, smol.encode(call), ["b"], markup) == (call, None)
    assert run(smol, smol.encode('{"a": "b"}'), ["b"], markup) == ('{"a": "', "b")


@pytest.mark.parametrize("thinking", [False, True])
def test_the_content_is_cut_as_a_search_of_the_parsers_content_would(smol, thinking):
    def parse(text):
        pieces = AnswerParser(AnswerFormat(thought=Span("<think>", "</think>")), {}, Opening(thinking)).push(
            text, last=True
        )
        return ["".join(text for kind, text in pieces if kind == wanted) for wanted in ("reasoning", "content")]

    rng, words = random.Random(0), ["<think>", "</think>", "<", "think", ">", "\n", " ", "a", "b"]
    for _ in range(1000):
        pieces, stop = rng.choices(words, k=rng.randrange(8)), "".join(rng.choices(words, k=rng.randint(1, 2)))
        reasoning, content = parse("".join(pieces))
        tokens = [id for piece in pieces for id in smol.encode(piece)]
        text, matched = run(smol, tokens, [stop], [OPENED if thinking else THOUGHT], include_stop=True)
        assert parse(text) == [reasoning, "".join(content.partition(stop)[:2])]
        assert matched == (stop if stop in content else None)

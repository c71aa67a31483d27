"""The parser of thoughts and tool calls, on answers that are well formed, damaged or jumbled."""

import json
import re

from hypothesis import event, given, settings
from hypothesis import strategies as st

from tests.text.round_trips import render_answer
from tests.text.templates import TEMPLATES, describe
from tests.text.test_answer import parse

WORD = "Ж"  # is part of no marker, key or name
STYLES = {name: describe(name) for name in TEMPLATES}
NAMES = st.sampled_from(list(TEMPLATES))
MARKERS = sorted({"<|python_tag|>", "[CALL_ID]", *re.findall(r"<[^<>\s{]+>|\[[A-Z_]+\]", "".join(TEMPLATES.values()))})
SCRAPS = st.sampled_from(
    [WORD] * 40
    + [*MARKERS, *(marker[:-2] for marker in MARKERS), *'{}[]",:;\\< \n\u2028f', "null", "\\ud800", "\\u0066"]
    + ['"name": "f"', '"arguments": ', '"parameters": {}', f', "other": "{WORD}"', f'"{{\\"{WORD}\\": 1}}"']
)
JUMBLES = st.lists(SCRAPS, max_size=8).map("".join)
# A format with raw strings cannot hold its own markers in every place, nor every key.
TEXTS = st.text(WORD + "{}[]\"',:;\\<> \n=)", max_size=8).map(lambda text: WORD + text)
KEYS = st.sampled_from(["é", "a b", "-x"])
ARGUMENTS = st.dictionaries(
    KEYS, st.recursive(st.integers() | TEXTS, lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=3)
)
CALLS = st.lists(st.tuples(st.sampled_from(["f", "go"]), ARGUMENTS), min_size=1, max_size=3)
many = settings(max_examples=2 * settings().max_examples)


@st.composite
def answers(draw):
    """A format's name, a well-formed answer in it, and what that holds."""
    name = draw(NAMES)
    style = STYLES[name]
    calls = draw(CALLS)[: None if style.calls.next_heads else 1]
    thought = draw(TEXTS) + WORD if style.thinks else ""
    content = draw(st.sampled_from(["", f"{WORD} < [{WORD}"])) if style.calls.next_heads else ""
    prompt, text = render_answer(TEMPLATES[name], calls, content, thought)
    return (
        name,
        prompt.partition("<|stop|>")[2].removeprefix("<|assistant|>")
        + text.removesuffix("<|stop|>").removesuffix("<|call|>"),
        (thought, content, calls),
    )


@st.composite
def damaged_answers(draw):
    style, text, _ = draw(answers())
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.sampled_from([match.start() for match in re.finditer(r"\W|$", text)]))
        text = text[:at] + draw(SCRAPS | st.just("")) + text[at + draw(st.sampled_from([0, 0, 1, 5, len(text)])) :]
    return style, text


def splits(text):
    cuts = st.lists(st.integers(0, len(text)), max_size=6).map(sorted)
    return cuts.map(lambda at: [text[start:end] for start, end in zip([0, *at], [*at, None], strict=True)])


@given(answers(), st.data())
def test_a_well_formed_answer_is_read_back(answer, data):
    style, text, expected = answer
    thought, content, calls = parse(data.draw(splits(text)), STYLES[style])
    assert (thought, content, [(name, json.loads(arguments)) for name, arguments in calls]) == expected


@many
@given(damaged_answers() | st.tuples(NAMES, JUMBLES | st.text()), st.booleans(), st.data())
def test_any_text_parses_alike_in_any_pieces_and_loses_nothing(answer, thinking, data):
    style, text = STYLES[answer[0]], answer[1]
    thinking &= style.thought.closer.strip() in text or len(text) < 20  # or most answers would be one long thought
    reasoning, content, calls = whole = parse([text], style, thinking=thinking)
    event("calls", len(calls))
    assert parse(text, style, thinking=thinking) == parse(data.draw(splits(text)), style, thinking=thinking) == whole
    assert {name for name, _ in calls} <= {"f", "go"}
    without_ids = re.sub(
        r'(?:\[CALL_ID\]|id": "|n="|functions\.\w+:)[^"<[]*', "", text
    )  # the server gives each call an id of its own
    assert without_ids.count(WORD) <= str(whole).count(WORD) <= text.count(WORD)
    if not (calls or thinking or style.openers or text.lstrip().startswith(tuple(map(str.strip, style.thought)))):
        assert (reasoning, content) == ("", text)

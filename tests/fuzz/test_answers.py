"""The parser of thoughts and tool calls, on answers that are well formed, damaged or jumbled."""

import json
import re

from hypothesis import event, given, settings
from hypothesis import strategies as st

from headlong.inputs.text.tool_styles import HERMES, LLAMA, LLAMA_TAG, MISTRAL, MISTRAL_LIST
from tests.text.test_answer import parse

WORD = "Ж"  # is part of no marker, key or name
STYLES = st.sampled_from([HERMES, LLAMA, MISTRAL_LIST, MISTRAL])
MARKERS = ["<think>", "</think>", LLAMA_TAG, *HERMES.markers, *MISTRAL.markers]
SCRAPS = st.sampled_from(
    [WORD] * 8
    + [*MARKERS, *(marker[:-2] for marker in MARKERS), *'{}[]",:;\\< \n\u2028f', "null", "\\ud800", "\\u0066"]
    + ['"name": "f"', '"arguments": ', '"parameters": {}', f', "other": "{WORD}"', f'"{{\\"{WORD}\\": 1}}"']
)
JUMBLES = st.lists(SCRAPS, max_size=8).map("".join)
ARGUMENTS = st.dictionaries(
    JUMBLES,
    st.recursive(
        st.none() | st.integers() | JUMBLES, lambda inner: st.dictionaries(JUMBLES, inner, max_size=2), max_leaves=3
    ),
    max_size=2,
).map(lambda value: json.dumps(value, ensure_ascii=False))
CALLS = st.lists(st.tuples(st.sampled_from(["f", "go"]), ARGUMENTS).map(list), min_size=1, max_size=3)
many = settings(max_examples=2 * settings().max_examples)


@st.composite
def answers(draw):
    """A style, a well-formed answer in it, and what that holds."""
    style, calls, space = draw(STYLES), draw(CALLS), draw(st.sampled_from(["", " ", "\n"]))
    written = []
    for name, arguments in calls:
        members = draw(st.permutations([f'"name":{space}"{name}"', f'"{style.arguments_key}":{space}{arguments}']))
        written.append(f"{{{space}{', '.join(members)}{space}}}" if style.arguments_key else f"{name}[ARGS]{arguments}")
    if style.listed:
        text = f"{style.opener}{space}[{', '.join(written)}]"
    else:
        text = (space if style.opener else "; ").join(f"{style.opener}{space}{c}{space}{style.closer}" for c in written)
    thought = draw(JUMBLES.filter(lambda text: "</think>" not in text))
    content = draw(st.sampled_from(["", f"{WORD} < [{WORD}"])) if style.opener else ""
    return style, (f"<think>{thought}</think>{space}" if thought else "") + content + text, (thought, content, calls)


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
    assert parse(data.draw(splits(text)), style) == expected


@many
@given(damaged_answers() | st.tuples(STYLES, JUMBLES | st.text()), st.booleans(), st.data())
def test_any_text_parses_alike_in_any_pieces_and_loses_nothing(answer, thinking, data):
    style, text = answer
    thinking &= "</think>" in text or len(text) < 20  # or most answers would be one long thought
    reasoning, content, calls = whole = parse([text], style, thinking=thinking)
    event("calls", len(calls))
    assert parse(text, style, thinking=thinking) == parse(data.draw(splits(text)), style, thinking=thinking) == whole
    assert {name for name, _ in calls} <= {"f", "go"}
    without_ids = re.sub(r"(?<=\[CALL_ID\])[\w.:/-]+", "", text)  # the server gives each call an id of its own
    assert without_ids.count(WORD) <= str(whole).count(WORD) <= text.count(WORD)
    if not (calls or thinking or text.lstrip().startswith("<think>")):
        assert (reasoning, content) == ("", text)

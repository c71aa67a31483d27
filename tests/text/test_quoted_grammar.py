"""A quoted grammar allows the JSON spelling of just those texts that llguidance allows under the grammar itself."""

import json
import random

import pytest

from headlong.inputs.text.quoted_grammar import quote_grammar
from headlong.inputs.text.tokenizer import Tokenizer
from tests.text.grammars import Grammars
from tests.tiny import save_byte_tokenizer

GRAMMARS = {
    "lines": """
start: "begin" LF change+ "end" LF?
change: ("+" | "-") /(.*)/ LF -> line  // a comment
      | "@" /(.+)/ LF
%import common.LF
""",
    "regex": r'start: /^(?i:ab)"[^a\n]{1,3}(?s:.)\\\/\d+?$/',
    "classes": r'start: /[\s&&[^\t]][[:punct:]]\x{22}[]"]\p{L}/ "a".."e" "B\n"i{1,2} ["\\"]',
    "nested lines": r"""
?start: "(" (start | /[^()\n]*/ NEWLINE)* ")"
%import common.NEWLINE
""",
    "nested values": r"""
start: "[" [value ("," value)*] "]"
value: start | STRING | INT | NOTE "\u0001"
NOTE: "@" /[^\x01]*/
%import common.ESCAPED_STRING -> STRING
%import common (INT, WS)
%ignore WS
""",
    "ignored": 'start: "a" ("\\"" | "b"){1,2} "e"\n%ignore /[ \\n]/',
}
ALPHABET = 'abBdegin1 ()[],+-@/"\\\n\t\x01é'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(save_byte_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, 256)


def after(state, tokenizer, text):
    """None if the grammar does not allow it."""
    state = state.copy()
    for token in tokenizer.encode(text):
        if not state.masks(None)[-1][token // 8] >> token % 8 & 1:
            return None
        state.push(token)
    return state


def sample(rng, state, tokenizer, spell):
    text = ""
    while len(text) < 40 and not (state.satisfied and rng.random() < 0.5):
        steps = ((char, after(state, tokenizer, spell(char))) for char in rng.sample(ALPHABET, len(ALPHABET)))
        if (step := next((step for step in steps if step[1]), None)) is None:
            break
        text, state = text + step[0], step[1]
    return text if state.satisfied else None


def escape(text):
    return json.dumps(text, ensure_ascii=False)[1:-1]


@pytest.mark.parametrize("name", GRAMMARS)
def test_the_two_grammars_have_the_same_texts(grammars, tokenizer, name):
    lark, rng = GRAMMARS[name], random.Random(0)
    plain, quoted = (grammars.start("grammar", each) for each in (lark, quote_grammar(lark)))
    in_string = grammars.start("grammar", f'start: "\\"" inner "\\"}}"\ninner: %lark {{\n{quote_grammar(lark)}\n}}')
    texts = ['begin\n+a"\\\n@\t\n-\nend\n'] * (name == "lines") + list(
        filter(None, (sample(rng, plain, tokenizer, str) for _ in range(40)))
    )
    assert any(escape(text) != text for text in texts)
    for text in texts:
        assert (state := after(in_string, tokenizer, f'"{escape(text)}"}}')) and state.satisfied, text
    for text in filter(None, (sample(rng, quoted, tokenizer, escape) for _ in range(40))):
        text = text.rstrip() if "%ignore" in lark else text  # which Lark allows at the end, and llguidance does not
        assert (state := after(plain, tokenizer, text)) and state.satisfied, text


@pytest.mark.parametrize("text", ['"', "\n", "\\x", "\\n", "\\u0041"])
def test_only_valid_json_is_allowed(grammars, tokenizer, text):
    assert after(grammars.start("grammar", quote_grammar("start: /.*/")), tokenizer, text) is None


@pytest.mark.parametrize(
    ("lark", "problem"),
    [
        ("start: other", "does not define other"),
        ("", "does not define start"),
        ('start: ("a"', "not expected"),
        ("start: %json {}", "not expected"),
        ('start[lazy]: "a"', "not expected"),
        ("start: /(?=a)/", "not supported"),
        ("start: /(a/", "not closed"),
        ("start: /[z-a]/", "not a valid class"),
        ('start: A\nA: "a" A', "refers to itself"),
        ("start: A\n%import common.A", "common has no A"),
        ("start: A0\n" + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(60)) + 'A60: "a"', "too long"),
    ],
    ids=range(11),
)
def test_what_cannot_be_quoted_is_refused(lark, problem):
    with pytest.raises(ValueError, match=problem):
        quote_grammar(lark)

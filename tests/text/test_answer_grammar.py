import re

import pytest
import tokenizers

from headlong.inputs.text.answers.description import Opening
from headlong.inputs.text.answers.grammar import AnswerGrammar
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.inputs.text.tools import Tools
from tests.text.grammars import Grammars
from tests.text.test_answer import HERMES, LLAMA, MISTRAL, MISTRAL_LIST

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
SCHEMA = {"$defs": {"id": {"enum": [42]}}, "properties": {"id": {"$ref": "#/$defs/id"}}, "required": ["id"]}
FUNCTIONS = [{"name": "f", "parameters": SCHEMA}, {"name": "fg", "parameters": {"properties": {}}}]
F, G = '{"name": "f", "arguments": {"id": 42}}', '{"name": "fg", "arguments": {}}'
ID = ', "id": "a1b2c3d5e"}'
ONE_AND_TWO = [
    (HERMES, f"<tool_call>\n{F}\n</tool_call>", f"<tool_call>\n{G}\n</tool_call>\n<tool_call>\n{F}\n</tool_call>"),
    (LLAMA, F.replace("arguments", "parameters"), None),
    (MISTRAL_LIST, f"[TOOL_CALLS][{F[:-1]}{ID}]", f"[TOOL_CALLS] [{G[:-1]}{ID}, {F[:-1]}{ID}]"),
    (MISTRAL, '[TOOL_CALLS]f[ARGS]{"id":42}', "[TOOL_CALLS]fg[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]fg[ARGS]{}"),
]


@pytest.fixture(scope="module", params=["text", "added", "special"])
def allows(request, smol_model, tmp_path_factory):
    """Models differ in what kind of token a marker is."""
    backend, folder = tokenizers.Tokenizer.from_file(str(smol_model / "tokenizer.json")), tmp_path_factory.mktemp("t")
    if request.param != "text":
        backend.add_tokens([tokenizers.AddedToken(marker, special=request.param == "special") for marker in MARKERS])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.load(folder)
    grammars = Grammars(tokenizer, backend.get_vocab_size())

    def allows(asked, text, thinking=False, may_think=False, prefix=""):
        style, tools, constraint = asked
        grammar = AnswerGrammar(tokenizer, style, tools, prefix)
        lark = grammar.write(Opening(thinking, bool(prefix)), constraint, may_think=may_think)
        state = grammars.start("grammar", lark, prefix)
        for token in tokenizer.encode(text):
            if not state.masks(None)[-1][token // 8] >> token % 8 & 1:
                return False
            state.push(token)
        return state.satisfied

    return allows


def calls(style, several=False, prose=False):
    return style, Tools.read(FUNCTIONS, "auto" if prose else "required", several=several), None


@pytest.mark.parametrize(("style", "one", "two"), ONE_AND_TWO, ids=range(4))
def test_required_calls(allows, style, one, two):
    assert allows(calls(style), one)
    for wrong in ("Hello", one[:-1], one.replace("42", "43"), one.replace("42", '42, "more": 1')):
        assert not allows(calls(style), wrong)
    if two:
        assert allows(calls(style, several=True), two) and not allows(calls(style), two)


@pytest.mark.parametrize(("style", "one", "two"), ONE_AND_TWO, ids=range(4))
def test_optional_calls(allows, style, one, two):
    optional = calls(style, prose=True)
    assert allows(optional, "a < b [c]") and allows(optional, one)
    assert not allows(optional, one.replace("42", "43"))
    if two:
        assert allows(optional, f"Wait.\n{one}") and not allows(optional, f"Wait.\n{two}")


@pytest.mark.parametrize("framing", ["[", " [ ", "<|python_tag|>"])
def test_prose_cannot_hide_a_bare_call(allows, framing):
    optional = calls(LLAMA, prose=True)
    assert allows(optional, framing + "1]") and not allows(optional, framing + F.replace("42", "43"))


@pytest.mark.parametrize(("style", "one", "two"), ONE_AND_TWO, ids=range(4))
def test_a_call_goes_on_from_a_prefix_however_that_is_spaced(allows, style, one, two):
    write = calls(style, several=True)
    for text in (two or one, one.replace(": ", ":").replace("\n", ""), one.replace('{"', '{\n    "')):
        for end in (match.end() for match in re.finditer(r'_call>|CALLS]|{\s*|"na|4|}', text)):
            assert allows(write, text[end:], prefix=text[:end]), text[:end]
    assert not allows(write, "3" + one.partition("42")[2], prefix=one.partition("42")[0] + "4")


@pytest.mark.parametrize(
    ("field", "value", "text"),
    [
        ("json_schema", SCHEMA, '{"id": 42}'),
        ("json_schema", '{"const": 7}', "7"),
        ("regex", r"\d/\d", "1/2"),
        ("choices", ["é", '"'], "é"),
        ("grammar", 'start: "a" b\nb: "b"', "ab"),
        ("grammar", 'root ::= "a" [b-c]', "ab"),
    ],
)
def test_a_thought_may_precede_a_constraint(allows, field, value, text):
    write = HERMES, Tools.read([], None, several=True), (field, value)
    assert allows(write, f"So.\n</think>\n\n{text}", thinking=True)
    assert not allows(write, text, thinking=True) and not allows(write, "So.</think>No", thinking=True)
    assert allows(write, text, may_think=True) and allows(write, f"<think>So.</think>{text}", may_think=True)

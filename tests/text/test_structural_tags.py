"""Each format allows exactly the short texts that a Python pattern does."""

import itertools
import json
import re

import pytest
import tokenizers

from headlong.inputs.text.structural_tags import lower_structural_tag
from headlong.inputs.text.tokenizer import Tokenizer
from tests.text.grammars import Grammars
from tests.tiny import save_byte_tokenizer

LETTERS, LONGEST = ["a", "b", "1", "<t>"], 5  # the last is a special token, which a pattern calls T


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def of(kind, *elements):
    return {"type": kind, "elements": list(elements)}


def repeat(content, least, most):
    return {"type": "repeat", "content": content, "min": least, "max": most}


def triggered(trigger, *tags, **options):
    return {"type": "triggered_tags", "triggers": [trigger], "tags": list(tags), **options}


ANY, ONE = {"type": "any_text"}, {"type": "json_schema", "json_schema": {"const": 1}}
CALL = tag("ab", ONE, "b")
CASES = {
    "a literal": (const("a<t>b"), "aTb"),
    "alternatives that begin alike": (of("or", const("ab"), of("sequence", const("a"), const("b1"))), "ab|ab1"),
    "free text": (ANY, "[ab1]*"),
    "free text without a word": (ANY | {"excludes": ["ab"]}, "(?!.*ab)[ab1]*"),
    "free text in a tag": (tag("1", ANY, "aa"), "1((?!aa)[ab1])*aa"),
    "a literal after a tag": (of("sequence", tag("", ANY, "a"), const("b")), "[b1]*ab"),
    "an end that is excluded": (of("sequence", tag("", ANY | {"excludes": ["a", "1"]}, "a"), const("b")), "b*ab"),
    "a literal that holds what is excluded": (of("sequence", ANY | {"excludes": ["a"]}, const("1ab")), "[b1]*1ab"),
    "two ends": (of("sequence", tag("", ANY, ["a", "b"]), ONE), "1*[ab]1"),
    "an end that is a token": (of("sequence", tag("", ANY, "a<t>"), const("b")), "[ab1]*aTb"),
    "a regex before a literal": (tag("", {"type": "regex", "pattern": ".+"}, "b"), "[ab1][a1]*b"),
    "a grammar": (tag("a", {"type": "grammar", "grammar": 'root ::= "1" | "b" root'}, "a"), "ab*1a"),
    "an option": (of("sequence", {"type": "optional", "content": const("a")}, ONE), "a?1"),
    "repeats": (of("sequence", {"type": "plus", "content": const("a")}, {"type": "star", "content": ONE}), "a+1*"),
    "a counted repeat": (of("sequence", repeat(const("a"), 2, 3), repeat(ONE, 1, -1)), "a{2,3}1+"),
    "no repeat": (of("sequence", repeat(const("a"), 0, 0), repeat(const("b"), 0, 1)), "b?"),
    "every field, as XGrammar writes them": (
        of(
            "sequence",
            ONE | {"style": "json", "any_order": False, "max_whitespace_cnt": None, "excludes": []},
            {"type": "grammar", "grammar": 'root ::= "a"', "syntax": "ebnf"},
            ANY | {"excludes": [], "max_tokens": None, "max_chars": None},
        ),
        "1a[ab1]*",
    ),
    "triggers": (triggered("a", CALL, tag("a1", ONE, "")), "([b1]|ab1b|a11)*"),
    "a longer trigger": (triggered("ab", CALL), "((?!ab)[ab1]|ab1b)*"),
    "a token as trigger": (triggered("<t>", tag("<t>", ONE, "<t>")), "([ab1]|T1T)*"),
    "a trigger inside a token": (triggered("<", tag("<t>", ONE, "")), "([ab1]|T1)*"),
    "at least one": (triggered("a", CALL, at_least_one=True), "ab1b([b1]|ab1b)*"),
    "at most one": (triggered("a", CALL, stop_after_first=True), "[b1]*(ab1b)?"),
    "exactly one": (triggered("a", CALL, at_least_one=True, stop_after_first=True), "ab1b"),
    "triggers in a tag": (tag("", triggered("a", tag("a", ONE, "")), "b"), "(1|a1)*b"),
    "a separator": ({"type": "tags_with_separator", "tags": [tag("a", ONE, "")], "separator": "b"}, "(a1(ba1)*)?"),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = save_byte_tokenizer(tmp_path_factory.mktemp("bytes")) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.add_special_tokens([LETTERS[-1]])
    backend.save(str(path))
    return Tokenizer.load(path.parent)


def allowed_texts(tokenizer, value):
    ids = dict(zip("ab1T", tokenizer.convert_tokens_to_ids(LETTERS), strict=True))

    def walk(state, text):
        mask = int.from_bytes(state.masks(None)[-1], "little")
        if state.satisfied:
            yield text
        for letter, id in ids.items() if len(text) < LONGEST else ():
            if mask >> id & 1:
                (following := state.copy()).push(id)
                yield from walk(following, text + letter)

    return set(walk(Grammars(tokenizer, len(tokenizer)).start("grammar", lower_structural_tag(value, tokenizer)), ""))


@pytest.mark.parametrize("case", CASES)
def test_a_format_allows_what_its_pattern_does(tokenizer, case):
    format, pattern = CASES[case]
    texts = ("".join(each) for length in range(LONGEST + 1) for each in itertools.product("ab1T", repeat=length))
    expected = {text for text in texts if re.fullmatch(pattern, text)}
    assert allowed_texts(tokenizer, {"type": "structural_tag", "format": format}) == expected != set()


def test_the_older_form_means_triggered_tags(tokenizer):
    older = {"structures": [{"begin": "ab", "schema": {"const": 1}, "end": "b"}], "triggers": ["a"]}
    assert allowed_texts(tokenizer, json.dumps(older)) == allowed_texts(tokenizer, {"format": triggered("a", CALL)})


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"triggers": ["a"]}, "either a format"),
        ({"format": triggered("b", CALL)}, "exactly one of the triggers"),
        ({"format": of("sequence", ANY, ONE)}, "free text must come last"),
        ({"format": {"type": "qwen_xml_parameter"}}, "qwen_xml_parameter"),
        ({"format": ONE | {"style": "qwen_xml"}}, "qwen_xml"),
        ({"format": ANY | {"max_chars": 5}}, "max_chars"),
        ({"format": ONE | {"excludes": ["a"]}}, "excludes"),
        ({"format": repeat(ONE, 2, 1)}, "below its min"),
        ({"format": ANY | {"exclude": ["a"]}}, "unknown field `exclude`"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tokenizer, value, cause):
    with pytest.raises(ValueError, match=cause):
        lower_structural_tag(value, tokenizer)

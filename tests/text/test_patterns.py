"""Patterns with look-arounds, rewritten without them."""

import itertools
import random
import re

import pytest

from headlong.inputs.text.schemas import lookarounds, patterns
from headlong.inputs.text.schemas.budget import Budget, OverBudgetError

TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("ab-", repeat=length)]


def rewritten(pattern):
    tree, exact = patterns.parse(pattern)
    assert exact
    written = [lookarounds.write_exactly(part, Budget(10**6)) for part in lookarounds.split(tree)]
    assert not any(re.search(r"\(\?[=!<]", each) for each in written)
    compiled = [re.compile(patterns.to_python(each)) for each in written]
    return lambda text: all(each.search(text) for each in compiled)


def draw(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "-", ".", "[ab]", "[^a]", "^", "$", r"\b", "(?<=a)", "(?<!-b)"])
    one, other = draw(rng, depth - 1), draw(rng, rng.randrange(depth))
    repeated = f"(?:{one}){rng.choice(['*', '+', '?', '{2}', '{1,2}?'])}{other}"
    return rng.choice([one + other, f"(?:{one}|{other})", f"(?={one}){other}", f"{other}(?!{one})", repeated])


def test_a_rewritten_pattern_matches_the_same_texts():
    rng = random.Random(0)
    for _ in range(200):
        pattern = rng.choice(["", "^"]) + draw(rng, 3) + rng.choice(["", "$"])
        ours, theirs = rewritten(pattern), re.compile(pattern)
        assert [text for text in TEXTS if ours(text)] == [text for text in TEXTS if theirs.search(text)], pattern


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        (r"^(?!x)[\w-.]+$", "a-.", "é"),
        (r"^(?!x)[^]$", "\n", "ab"),
        (r"^(?!x)[[a]{,2}$", "[a", "aaa"),
        (r"^(?!x)(?<n>\u{1F992})\d$", "🦒1", "🦒\u0661"),
        (r"^(?!\p{Lu})\p{L}$", "é", "É"),
        (r"(?i)^(?!x)[a-z]$", "A", "X"),
        (r"^(?!x)a$", "a", "a\n"),
    ],
)
def test_each_dialects_spellings(pattern, right, wrong):
    matches = rewritten(pattern)
    assert matches(right) and not matches(wrong)


def test_an_automaton_that_would_be_huge_is_given_up():
    with pytest.raises(OverBudgetError):
        rewritten("^(?![ab]*a[ab]{30}$)")

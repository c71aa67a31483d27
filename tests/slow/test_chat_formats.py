"""The chat templates of published models, as llama.cpp has collected them.

LLAMA_CPP_SOURCE must name a copy of llama.cpp's source.
"""

import os
from pathlib import Path

import pytest

from tests.text import round_trips
from tests.text.round_trips import ARGUMENTS, check_parsing, make_tokenizer, render_answer

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="needs LLAMA_CPP_SOURCE")

PATHS = sorted(Path(SOURCE, "models", "templates").glob("*.jinja")) if SOURCE else []
NO_CHAT = ("tts", "translategemma", "ASR")  # they take no plain conversation
# These render an answer otherwise than their model writes it, so that it says nothing of the parser.
UNLIKE_AN_OUTPUT = {
    "command-r-plus": ("content", "call", "parallel", "required", "auto"),  # an instruction precedes only a new turn
    "Nemotron-Nano-v2": ("content", "parallel"),  # the last turn's content is put in an open thought
    "R1-Distill-Llama": ("required", "auto"),  # a list of one call is not closed
    "R1-Distill-Qwen": ("parallel",),  # content beside calls becomes a turn of its own
    "llm-jp": ("parallel",),  # content beside calls becomes a thought
}
THOUGHT, CONTENT = "Let me see: a < b.\n\nSo it is.", "It is <b>7</b>.\n\n[1] to be sure"


@pytest.fixture(
    scope="module", params=[p for p in PATHS if not any(w in p.stem for w in NO_CHAT)], ids=lambda p: p.stem
)
def tokenizer(request):
    return make_tokenizer(request.param.read_text())


@pytest.fixture(autouse=True)
def _expect_differences(request):
    name, _, case = request.node.callspec.id.rpartition("-")
    if any(word in name and case in cases for word, cases in UNLIKE_AN_OUTPUT.items()):
        request.applymarker(pytest.mark.xfail(strict=True, raises=AssertionError))


def rendered(tokenizer, **parts):
    found = render_answer(tokenizer.chat_template.source(tools=True), **parts)
    return found or pytest.skip("transformers does not render this with the template")


@pytest.mark.parametrize(
    "parts",
    [
        {"content": CONTENT},
        {"calls": [("run_code", ARGUMENTS)]},
        {"calls": [("run", {}), ("run_code", {"code": "a"})], "content": CONTENT},
        {"content": CONTENT, "thought": THOUGHT},
        {"calls": [("run", {})], "thought": THOUGHT},
    ],
    ids=["content", "call", "parallel", "thought", "thought and call"],
)
def test_an_answer_is_read_back(tokenizer, parts):
    check_parsing(tokenizer, rendered(tokenizer, **parts), **parts)


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_allows_what_the_template_writes(tokenizer, choice):
    rendered(tokenizer, calls=(calls := [("run_code", {"code": "a <b> c", "count": 7, "lines": [], "safe": True})]))
    round_trips.check_grammar(tokenizer, choice, calls)


def test_forced_calls_fit_their_schema(tokenizer):
    round_trips.check_forced_calls(tokenizer, range(3))


def test_histories_render(tokenizer):
    round_trips.check_histories(tokenizer)

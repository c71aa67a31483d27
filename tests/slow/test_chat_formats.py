"""The chat templates of published models, as llama.cpp has collected them.

LLAMA_CPP_SOURCE must name a copy of llama.cpp's source.
"""

import os
import re
from pathlib import Path

import pytest

from tests.text import round_trips
from tests.text.round_trips import ARGUMENTS, ASKED, check_parsing, converse, make_tokenizer, render_answer

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="needs LLAMA_CPP_SOURCE")

PATHS = sorted(Path(SOURCE, "models", "templates").glob("*.jinja")) if SOURCE else []
NO_CHAT = ("tts", "translategemma", "ASR")  # they take no plain conversation
THOUGHT, CONTENT = "Let me see: a < b.\n\nSo it is.", "It is <b>7</b>.\n\n[1] to be sure"
TURN, CALL_END, CALLS_END = "<|CHATBOT_TOKEN|>", *(f"<\uff5ctool\u2581{s}\u2581end\uff5c>" for s in ("call", "calls"))
# For templates that render a past turn otherwise than their model writes it: from the prompt and the one to the other.
AS_WRITTEN = {
    # An instruction precedes a new turn, and follows a past one.
    "command-r-plus": lambda prompt, output: (prompt + TURN, output.removeprefix(TURN).split("<|START_")[0]),
    # The last turn's content is put in an open thought.
    "Nemotron-Nano-v2": lambda prompt, output: (prompt, "</think>" * prompt.endswith("<think>\n") + output),
    # A list of one call is not closed.
    "R1-Distill-Llama": lambda prompt, output: (prompt, output + CALLS_END * output.endswith(CALL_END)),
}
# These make a thought or another turn of the content beside calls, so their parallel calls are tried without any.
CALLS_ALONE = ("Nemotron-Nano-v2", "R1-Distill-Qwen", "llm-jp")


@pytest.fixture(
    scope="module", params=[p for p in PATHS if not any(w in p.stem for w in NO_CHAT)], ids=lambda p: p.stem
)
def path(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(path):
    return make_tokenizer(path.read_text())


@pytest.fixture
def render(path):
    mend = next((mend for word, mend in AS_WRITTEN.items() if word in path.stem), lambda *both: both)
    return lambda *given, **parts: (found := render_answer(*given, **parts)) and mend(*found)


def rendered(render, path, **parts):
    return render(path.read_text(), **parts) or pytest.skip("transformers does not render this with the template")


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
def test_an_answer_is_read_back(path, tokenizer, render, parts):
    if "calls" in parts and any(word in path.stem for word in CALLS_ALONE):
        parts = parts | {"content": ""}
    check_parsing(tokenizer, answer := rendered(render, path, **parts), **parts)
    round_trips.check_markup(tokenizer, answer, parts.get("content", ""))


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_allows_what_the_template_writes(path, tokenizer, render, choice):
    rendered(render, path, calls=(calls := [("run_code", {"code": "a <b> c", "count": 7, "lines": [], "safe": True})]))

    def on_one_line(*given, **parts):
        """As a grammar writes the arguments, which Command R+'s template indents."""
        found = render(*given, **parts)
        return found and (found[0], re.sub(r"\n {12}|\n {8}(?=\})", "", found[1]))

    round_trips.check_grammar(tokenizer, choice, calls, on_one_line if "command-r-plus" in path.stem else render)


def test_forced_calls_fit_their_schema(tokenizer):
    round_trips.check_forced_calls(tokenizer, range(3))


def test_histories_render(tokenizer):
    round_trips.check_histories(tokenizer)


def test_ordinary_schemas_are_listed(tokenizer):
    round_trips.check_schemas(tokenizer)


def test_a_prefilled_answer_goes_on_outside_any_thought(tokenizer):
    chat = converse(tokenizer, [*ASKED, {"role": "assistant", "content": "It is"}])
    opener, closer = (marker.strip() for marker in chat.style.described.thought)
    turn = chat.text.rpartition(ASKED[0]["content"])[2]
    assert turn.endswith("It is") and turn.rfind(opener) <= turn.rfind(closer)

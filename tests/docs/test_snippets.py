"""Each page's Python and curl lines, run from the page itself."""

import contextlib
import re
import shlex
import sys

import pytest

from tests.audio.files import KINDS, convert
from tests.docs.pages import PAGES, ROOT, script, shell_lines
from tests.docs.running import ADDRESS, run, served
from tests.speech import speak

# What a page takes as given.
PRELUDES = {"docs/scaling.md": "from headlong import LLM; MODEL = 'distilbert/distilgpt2'"}  # its heads divide by 2
# What the output holds, where a page tells or a reader would expect it.
PRINTED = {
    "README.md": [" Paris", '"role":"assistant"'],
    "docs/audio.md": ["00:00:00,000 --> ", "weather"],
    "docs/embeddings.md": ["384 dimensions", '"embedding":[', '"results":[{"index":0'],
    "docs/encoder-decoders.md": ["Das Haus ist schön."],
    "docs/speculation.md": [" four, five, six"],
    "docs/tgi.md": [" Paris"],
}


@pytest.fixture(scope="module")
def folder(adapters, tmp_path_factory):
    """Has the files that the pages name."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "adapters").symlink_to(adapters)
    speech = speak("Hello. The weather is nice today.", folder / "hello.wav")
    (folder / "talk.mp3").write_bytes(convert(speech.read_bytes(), *KINDS["mp3"]))
    return folder


def server_arguments(page):
    """Those of the page's own first server, unless its model is a placeholder; or else those of `make serve`."""
    [model] = re.findall(r"(?m)^MODEL \?= (.*)", (ROOT / "Makefile").read_text())
    own = [shlex.split(line)[1:] for line in shell_lines(page, "headlong (?:serve|tgi)")]
    return next((arguments for arguments in own if "MODEL" not in arguments), ["serve", model])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script(page) or shell_lines(page, "curl") or page in PRINTED]
)
def test_the_snippets_run(page, folder):
    program, curls = PRELUDES.get(page, "") + script(page), shell_lines(page, "curl")
    assert all(map(ADDRESS.search, curls)), "a curl line must name a server on this machine"
    is_client = curls or ADDRESS.search(program)
    with served(server_arguments(page)) if is_client else contextlib.nullcontext("") as url:
        (folder / "snippets.py").write_text(ADDRESS.sub(url, program))
        printed = run(sys.executable, "snippets.py", cwd=folder)
        for line in curls:
            printed += run(*shlex.split(ADDRESS.sub(url, line)), "--fail-with-body", cwd=folder)
    for text in PRINTED.get(page, []):
        assert text in printed

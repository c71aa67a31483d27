"""The sdist, built into a wheel and installed in a new environment with only the declared dependencies."""

import json
import shlex
import sys
from importlib import metadata

import httpx
import pytest

from tests.docs.pages import ROOT, script, shell_lines
from tests.docs.running import ADDRESS, run, served
from tests.server.harness import FRANCE, MODEL
from tests.speech import speak

STATIC = ROOT / "src/headlong/server/playground/static"
GREEDY = ["--temperature", "0", "--max-tokens", "16"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A virtual environment outside the checkout."""
    home = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-c", f"from scikit_build_core import build; build.build_sdist({str(home)!r})", cwd=ROOT)
    run(sys.executable, "-m", "venv", ".", cwd=home)
    run("bin/pip", "wheel", "--no-deps", "--no-cache-dir", *home.glob("*.tar.gz"), cwd=home)
    torch = metadata.version("torch").partition("+")[0]
    run("bin/pip", "install", f"torch=={torch}", *home.glob("*.whl"), cwd=home)
    return home


def test_the_readmes_snippet(home):
    assert " Paris" in run("bin/python", "-c", script("README.md"), cwd=home)


def test_serve_answers_the_readmes_curl_line_and_has_the_playground(home):
    [curl] = shell_lines("README.md", "curl")
    with served(["serve", MODEL], "bin/python", home) as url, httpx.Client(base_url=url, trust_env=False) as http:
        reply = json.loads(run(*shlex.split(ADDRESS.sub(url, curl)), cwd=home))
        assert reply["choices"][0]["message"]["content"]
        for file in STATIC.iterdir():
            route = "/playground" if file.name == "index.html" else f"/playground/{file.name}"
            assert http.get(route).content == file.read_bytes()


def test_generate(home):
    assert " Paris" in run("bin/headlong", "generate", MODEL, "--prompt", FRANCE, *GREEDY, cwd=home)


def test_chat(home):
    assert "Paris" in run("bin/headlong", "chat", MODEL, *GREEDY, stdin="What is the capital of France?\n", cwd=home)


def test_bench(home):
    sizes = ["--input-len", "8", "--output-len", "4", "--num-prompts", "2"]
    run("bin/headlong", "bench", MODEL, *sizes, "--json", "report.json", cwd=home)
    assert json.loads((home / "report.json").read_text())["output_tokens_per_s"] > 0


def test_audio_names_its_missing_extra(home):
    speak("Hello", home / "hello.wav")
    with served(["serve", "openai/whisper-tiny"], "bin/python", home) as url:
        assert "headlong[audio]" in run("curl", f"{url}/v1/audio/transcriptions", "-F", "file=@hello.wav", cwd=home)

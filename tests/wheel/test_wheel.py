"""The wheel of `make wheel`, in new environments that have only its declared dependencies, and no compiler."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import httpx
import pytest

from tests.docs.pages import ROOT, script, shell_lines
from tests.docs.running import ADDRESS, run, served
from tests.server.harness import FRANCE, MODEL

STATIC = ROOT / "src/headlong/server/playground/static"
GREEDY = ["--temperature", "0", "--max-tokens", "16"]
CURL = shutil.which("curl")
# The package's own import of the module would need PyTorch, which is too large to install for each Python.
USE_THE_NATIVE_MODULE = """
import sys, sysconfig
sys.path.insert(0, sysconfig.get_path("platlib") + "/headlong/kernels/cpu")
import _native, numpy
logits = numpy.full((1, 16), 30, numpy.float32)
context = _native.Context(2, _native.usable_isas()[0])
context.launch("soft_cap", {"x": logits, "cap": 2.0})
try:
    context.launch("no such op", {})
except Exception as error:
    print(round(float(logits.sum())), error)
"""


def each_python():
    """One of each supported version on the PATH or in pyenv, with that of the tests."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {f"3.{sys.version_info.minor}": sys.executable}
    for version in (f"3.{minor}" for minor in range(11, 20)):
        for path in filter(None, [shutil.which(f"python{version}"), *pyenv.glob(f"versions/*/bin/python{version}")]):
            if subprocess.run([path, "-c", "import venv"], capture_output=True).returncode == 0:
                found.setdefault(version, str(path))
    return [pytest.param(path, id=version) for version, path in found.items()]


def install(python, home, *requirements):
    """By the tests' own pip, since a new environment takes seconds to set one up."""
    run(python, "-m", "venv", "--without-pip", ".", cwd=home)
    pip = [sys.executable, "-m", "pip", "--python", home]
    run(*pip, "install", "--no-compile", "--only-binary", ":all:", *requirements, cwd=home)


@pytest.fixture(scope="module")
def wheel():
    [path] = ROOT.glob("dist/headlong-*-cp311-abi3-manylinux*.whl")
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory, wheel):
    """A virtual environment outside the checkout. Its programs are the only ones on the PATH."""
    home = tmp_path_factory.mktemp("wheel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(home / "bin"))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        install(sys.executable, home, f"torch=={metadata.version('torch').partition('+')[0]}", wheel)
        yield home
    shutil.rmtree(home)


@pytest.mark.parametrize("python", each_python())
def test_its_kernels_run_in_each_python(python, wheel, tmp_path):
    install(python, tmp_path, "--no-deps", wheel, "nanobind-backend", "numpy")
    assert run("bin/python", "-c", USE_THE_NATIVE_MODULE, cwd=tmp_path).startswith("32 no such op")


def test_the_sdist_has_all_that_a_build_reads(tmp_path):
    run(sys.executable, "-c", f"from scikit_build_core import build; build.build_sdist({str(tmp_path)!r})", cwd=ROOT)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    needed = [ROOT / "CMakeLists.txt", ROOT / "README.md", *ROOT.glob("csrc/**/*.*"), *STATIC.iterdir()]
    assert {path.relative_to(ROOT).as_posix() for path in needed} <= packed


def test_the_readmes_snippet(home):
    assert " Paris" in run("bin/python", "-c", script("README.md"), cwd=home)


def test_serve_answers_the_readmes_curl_line_and_has_the_playground(home):
    [curl] = shell_lines("README.md", "curl")
    with served(["serve", MODEL], "bin/python", home) as url, httpx.Client(base_url=url, trust_env=False) as http:
        reply = json.loads(run(CURL, *shlex.split(ADDRESS.sub(url, curl))[1:], cwd=home))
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
    (home / "hello.wav").write_bytes(b"RIFF")
    with served(["serve", "openai/whisper-tiny"], "bin/python", home) as url:
        assert "headlong[audio]" in run(CURL, f"{url}/v1/audio/transcriptions", "-F", "file=@hello.wav", cwd=home)

import re
import shlex
import sys

import pytest
from PIL import Image

from tests.docs.pages import ROOT
from tests.docs.running import ADDRESS, run, served

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(request, tmp_path):
    """Runs the example that the test is named after, and the server that it asks for."""
    source = (EXAMPLES / f"{request.node.name.removeprefix('test_')}.py").read_text()

    def run_with(code, arguments):
        (tmp_path / "example.py").write_text(code)
        return run(sys.executable, "example.py", *arguments, cwd=tmp_path)

    def start(*arguments):
        if not (line := re.search(r"(?m)^headlong (serve .*)", source)):
            return run_with(source, arguments)
        with served(shlex.split(line[1])) as url:
            return run_with(ADDRESS.sub(url, source), arguments)

    return start


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_batch(example):
    printed = example()
    assert "Paris" in printed
    assert len(printed.splitlines()) == 4 + 6  # questions, and answers


def test_streaming(example):
    assert re.fullmatch(r"(?s).*lighthouse.*\n\(cancelled\)\n", example())


def test_async_streaming(example):
    printed = example()
    assert all(text in printed for text in ["Tuesday, Wednesday", "three, four", "C, D"])


def test_openai_client(example):
    assert example() == "City(name='Paris', continent='Europe')\nGetWeather(city='Paris')\n"


def test_lora(example, adapters):
    answers = dict(line.split(": ", 1) for line in example(adapters / "sql", adapters / "poems").splitlines())
    assert list(answers) == ["base", "sql", "poems"]
    assert len(set(answers.values())) == 3


def test_images(example, tmp_path):
    Image.new("RGB", (300, 200), "red").save(tmp_path / "red.jpg")
    first, second = example("red.jpg").splitlines()
    assert "(0 of" in first and "(80 of" in second and "red" in second.lower()


def test_retrieval(example):
    assert re.fullmatch(r"How does a hive.*\n  Bees keep warm.*\nDoes the boat.*\n  The ferry.*\n", example())


def test_speculation(example):
    printed = example()
    plain, drafted = map(int, re.findall(r"(\d+) steps", printed))
    assert drafted < plain
    assert "Same answer: True" in printed

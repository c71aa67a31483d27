"""Reads the README and the pages of docs/."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    lines_before: int
    code: str


def blocks(page):
    text = (ROOT / page).read_text()
    return [
        Block(
            fence["language"],
            text.count("\n", 0, fence.start("code")),
            re.sub(f"(?m)^{fence['indent']}", "", fence["code"]),
        )
        for fence in _FENCE.finditer(text)
    ]


def prose(page):
    return _FENCE.sub("", (ROOT / page).read_text())


def script(page):
    """A page's Python blocks as one program, each at its own line, so that a traceback points into the page."""
    program = ""
    for block in blocks(page):
        if block.language == "python":
            program += "\n" * (block.lines_before - program.count("\n")) + block.code
    return program


def shell_lines(page, program):
    """The page's command lines that run `program`, from its name on."""
    code = "".join(block.code for block in blocks(page) if block.language in ("", "sh"))
    return re.findall(rf"(?m)(?:^(?:\w+=\S+ )*| -m )({program} .*?)(?: +#.*)?$", code.replace("\\\n", ""))

import re
import shlex

import pytest

from headlong.cli.main import make_parser, read_command_line
from headlong.server.options import ServerOptions
from headlong.types.options import EngineOptions
from tests.docs.pages import PAGES, prose, shell_lines

LINES = [line for page in PAGES for line in shell_lines(page, "headlong")]
SYNOPSES = [line for line in LINES if re.search(r" [\[(]", line)]
MENTIONS = sorted({line for page in PAGES for line in re.findall(r"`(headlong [a-z][^`]*)`", prose(page))})


@pytest.mark.parametrize("line", [line for line in LINES if line not in SYNOPSES])
def test_a_command_line_parses(line):
    args = read_command_line(shlex.split(line)[1:])
    if args.command == "serve":
        ServerOptions.parse(args.server)
    if args.command == "tgi":
        EngineOptions.parse(args.options)


@pytest.mark.parametrize("line", SYNOPSES + MENTIONS)
def test_a_partial_line_names_a_command_and_its_flags(line, capsys):
    with pytest.raises(SystemExit, match="0"):
        make_parser().parse_args([line.split()[1], "--help"])
    assert flags(line) <= flags(capsys.readouterr().out)


def test_the_lines_are_found():
    assert SYNOPSES and MENTIONS and len(LINES) > len(SYNOPSES)


def flags(text):
    return set(re.findall(r"--[\w-]+", text))

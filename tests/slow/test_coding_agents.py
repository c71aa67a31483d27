"""Codex CLI and Claude Code themselves, set up as docs/agents.md says. Needs npm, ip, and user namespaces."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT
from tests.server.agents.model import TEMPLATE, call
from tests.server.conftest import tiny_folder  # noqa: F401 (a fixture)
from tests.tiny import edit_json

PACKAGES = ["@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358"]
NOTE, LAST_WORDS = "The parcel is behind the gate.", "Found it."


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Installed without their scripts, since a package for each platform holds the program itself."""
    folder = tmp_path_factory.mktemp("npm")
    subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", *PACKAGES], check=True)
    (folder / "codex").symlink_to(folder / "node_modules/.bin/codex")
    (folder / "claude").symlink_to(next(folder.glob("node_modules/@anthropic-ai/claude-code-linux-*/claude")))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def turn(programs, tiny_folder, tmp_path):  # noqa: F811
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "work" / "note.txt").write_text(NOTE + "\n")

    def turn(client, *calls, model="local"):
        answers = json.dumps([*("Looking." + each for each in calls), LAST_WORDS])
        inside = [sys.executable, "-m", "tests.slow.coding_agents", client, programs, folder, tmp_path, model, answers]
        printed = subprocess.run(
            ["unshare", "--map-root-user", "--net", *inside], cwd=ROOT, stdout=subprocess.PIPE, check=True
        ).stdout
        seen = json.loads(printed)
        print(f"The share of each of {client}'s prompts that was cached: {seen['hits']}")
        assert (seen["exit"], seen["printed"].strip()) == (0, LAST_WORDS)
        return seen

    return turn


def test_codex_runs_a_command(turn):
    seen = turn("codex", call("exec_command", {"cmd": "cat note.txt"}), call("goals__get_goal", {}))
    assert seen["statuses"] == [200] * 3 and min(seen["hits"][1:]) >= 0.9
    assert NOTE in seen["prompts"][1].rpartition("[tool]")[2]
    assert '"goal"' in seen["prompts"][2].rpartition("[tool]")[2]  # it knew the tool by its namespace


def test_codex_applies_a_patch(turn, tmp_path):
    """It offers this custom tool, with its Lark grammar, to models whose names it knows."""
    patch = '*** Begin Patch\n*** Add File: reply.txt\n+"Thanks" \\o/\n*** End Patch\n'
    seen = turn("codex", call("apply_patch", {"input": patch}), model="gpt-5.5")
    assert seen["statuses"] == [200] * 2 and seen["hits"][1] >= 0.9
    assert (tmp_path / "work" / "reply.txt").read_text() == '"Thanks" \\o/\n'


def test_claude_code_reads_a_file(turn, tmp_path):
    seen = turn("claude", call("Read", {"file_path": str(tmp_path / "work" / "note.txt")}))
    assert seen["statuses"] == [200] * 2 and seen["hits"][1] >= 0.9
    assert NOTE in seen["prompts"][1].rpartition("[tool]")[2]
    assert "[assistant]<think>tttt</think>Looking." in seen["prompts"][1]  # which only its signature held


def test_claude_code_gives_a_subagent_our_model_whichever_it_asks_for(turn):
    task = {"description": "Look", "prompt": "Look", "model": "fable", "run_in_background": False}
    assert turn("claude", call("Agent", task))["statuses"] == [200] * 3


def test_claude_code_loads_a_deferred_tool(turn):
    seen = turn("claude", call("ToolSearch", {"query": "select:NotebookEdit"}))
    assert ['"name": "NotebookEdit"' in prompt for prompt in seen["prompts"]] == [False, True]


def test_claude_code_goes_on_after_an_image_is_refused(turn, tmp_path):
    image = tmp_path / "work" / "dot.gif"
    image.write_bytes(bytes.fromhex("47494638396101000100800000000000ffffff2c00000000010001000002024401003b"))
    assert turn("claude", call("Read", {"file_path": str(image)}))["statuses"] == [200, 400, 200]

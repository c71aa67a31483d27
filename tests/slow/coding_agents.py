"""Runs a coding agent for one turn against a server in this process, and prints what the server saw.

It must be started in a network namespace of its own. The model has random weights, so its answers are forced: the
requests are the agent's own, to which `choices` is added.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

from headlong.server.service import Service
from headlong.types.messages import Pause, Resume
from tests.docs.pages import blocks
from tests.server import harness
from tests.server.agents.model import saying

PAGE, ADDRESS = "docs/agents.md", "http://127.0.0.1:8000"
STALL_SECONDS = 12  # longer than Codex is told to wait for an event


def codex(programs, home, url, model):
    [config] = [block.code for block in blocks(PAGE) if block.language == "toml"]
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(config.replace(ADDRESS, url))
    quiet = ["analytics.enabled=false", "feedback.enabled=false", "otel.metrics_exporter=none"]
    own = ["check_for_update_on_startup=false", "model_providers.headlong.stream_idle_timeout_ms=9000"]
    settings = [word for each in quiet + own for word in ("-c", each)]
    command = [programs / "codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", "-m", model, *settings]
    return command, {"HEADLONG_API_KEY": harness.KEY}


def claude(programs, home, url, model):
    lines = [line for block in blocks(PAGE) for line in block.code.splitlines() if line.startswith("export ")]
    variables = dict(line.removeprefix("export ").replace(ADDRESS, url).split("=") for line in lines)
    quiet = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING")
    return [programs / "claude", "-p"], variables | dict.fromkeys(quiet, "1") | {"ANTHROPIC_AUTH_TOKEN": harness.KEY}


@contextlib.contextmanager
def scripted(api, answers):
    """Yields a list that gets each prompt that runs."""
    prompts, read, submit = [], Service.read, api.llm.submit

    def read_with_script(self, request, reader, **options):
        script = saying(api, answers[min(len(prompts), len(answers) - 1)], thinking_token_budget=4)
        return read(self, request, lambda sent: reader(sent | script), **options)

    async def note_prompt(request, **options):
        stream = await submit(request, **options)
        if not prompts:  # as if its prefill were long
            api.llm._client.send_if_open(Pause(stream.request_id))
            stream.loop.call_later(STALL_SECONDS, api.llm._client.send_if_open, Resume(stream.request_id))
        prompts.append(api.llm.get_tokenizer().decode(request.prompt))
        return stream

    with mock.patch.object(Service, "read", read_with_script), mock.patch.object(api.llm, "submit", note_prompt):
        yield prompts


def main(client, programs, folder, scratch, model, answers):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the agent must have no network"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home, traces = Path(scratch) / "home", []
    with (
        mock.patch.object(harness, "MODEL", model),
        mock.patch("headlong.server.state.log_request", traces.append),
        harness.serve_in_thread(folder, load_format="dummy", threads=1, max_model_len=65536) as api,
        scripted(api, json.loads(answers)) as prompts,
    ):
        command, variables = {"codex": codex, "claude": claude}[client](Path(programs), home, api.url, model)
        done = subprocess.run(
            [*command, "Look at the note."],
            cwd=Path(scratch) / "work",
            env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=900,
        )
    posts = [trace for trace in traces if trace.method == "POST"]
    seen = {
        "exit": done.returncode,
        "printed": done.stdout,
        "prompts": prompts,
        "statuses": [trace.status for trace in posts],
        "hits": [outcome.cached_tokens / outcome.prompt_tokens for trace in posts for outcome in trace.outcomes],
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])

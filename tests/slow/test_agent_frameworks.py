"""Agent frameworks finish a tool loop on a small model whose chat template knows nothing of tools.

AGENT_FRAMEWORKS_PYTHON must name a Python that has langchain, langchain-openai, pydantic-ai-slim[openai], openai-agents
and llama-index-llms-openai-like.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.server.harness import KEY, MODEL, serve_in_thread

PYTHON = os.environ.get("AGENT_FRAMEWORKS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs AGENT_FRAMEWORKS_PYTHON")

QUIET = {"no_proxy": "127.0.0.1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}


def test_each_calls_the_tool_once_and_then_answers():
    options = {"quantization": "int8", "max_model_len": 1024, "kv_cache_tokens": 4096}
    with serve_in_thread("HuggingFaceTB/SmolLM2-1.7B-Instruct", **options) as api:
        command = [PYTHON, Path(__file__).with_name("weather_agents.py"), f"{api.url}/v1", KEY, MODEL]
        printed = subprocess.check_output(command, env=os.environ | QUIET, text=True)
    runs = [json.loads(line) for line in printed.splitlines() if line.startswith("[")]
    assert len(runs) == 4
    for framework, towns, answer in runs:
        assert towns == ["Paris"] and "23" in answer and "<" not in answer, framework

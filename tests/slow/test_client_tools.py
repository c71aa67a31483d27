"""The libraries and load generators that people point at vLLM's server, unchanged.

CLIENT_TOOLS_PYTHON must name a Python that has litellm, langchain-openai and guidellm, and VLLM_PYTHON one with vllm.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.server.harness import CHAT, COMPLETIONS, FRANCE, KEY, MODEL, serve_in_thread

QUIET = {"no_proxy": "127.0.0.1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}
QUIET |= dict.fromkeys(("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
QUIET |= {  # or LiteLLM would download these
    f"LITELLM_LOCAL_{name}": "True"
    for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "AUTOROUTER_PRESETS", "POLICY_TEMPLATES")
}
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 16, 5


def needs(variable):
    return pytest.mark.skipif(variable not in os.environ, reason=f"needs {variable}")


def run(variable, *arguments, cwd):
    command, environment = [os.environ[variable], *map(str, arguments)], os.environ | QUIET | {"OPENAI_API_KEY": KEY}
    return subprocess.check_output(command, env=environment, cwd=cwd, text=True)


@pytest.fixture(scope="module")
def api(smol_model):
    with serve_in_thread(smol_model, max_model_len=1024, kv_cache_tokens=4096) as api:
        yield api


@needs("CLIENT_TOOLS_PYTHON")
def test_litellm_and_langchain_get_what_openais_client_does(api, tmp_path):
    script = Path(__file__).with_name("client_libraries.py")
    printed = run("CLIENT_TOOLS_PYTHON", script, f"{api.url}/v1", KEY, MODEL, FRANCE, cwd=tmp_path)
    reply = api.chat([{"role": "user", "content": FRANCE}], max_tokens=6)
    answer = reply.choices[0].message.content
    expected = {"chat": answer, "stream": answer, "completion": api.complete(max_tokens=6).choices[0].text}
    expected |= {"calls": [{"name": "Oslo"}] * 2, "schema": {"name": "Oslo"}, "overflow": True}
    expected |= {"usage": [reply.usage.prompt_tokens, reply.usage.completion_tokens]}
    assert json.loads(printed.splitlines()[-1]) == [expected] * 3


@needs("CLIENT_TOOLS_PYTHON")
def test_guidellm_counts_every_token(api, smol_model, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={api.url},api_key={KEY}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": f"kind=max_requests,count={REQUESTS}",
        "--data": f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "--tokenizer": f"kind=huggingface_auto,model={smol_model}",
        "--output": "kind=json,path=report.json",
    }
    run(
        "CLIENT_TOOLS_PYTHON",
        "-m",
        "guidellm",
        "run",
        *(word for pair in options.items() for word in pair),
        cwd=tmp_path,
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert [each["output_tokens"] for each in benchmark["requests"]["successful"]] == [OUTPUT_TOKENS] * REQUESTS
    assert not benchmark["requests"]["errored"]


@needs("VLLM_PYTHON")
@pytest.mark.parametrize(("backend", "route"), [("vllm", COMPLETIONS), ("openai-chat", CHAT)])
def test_vllm_bench_serve_loses_no_event_to_a_keep_alive(api, smol_model, tmp_path, monkeypatch, backend, route):
    monkeypatch.setattr("headlong.server.openai.reply.KEEP_ALIVE_SECONDS", 0.005)
    arguments = f"""bench serve --backend {backend} --base-url {api.url} --endpoint {route} --model {MODEL}
        --tokenizer {smol_model} --dataset-name random --random-input-len {PROMPT_TOKENS} --num-prompts {REQUESTS}
        --random-output-len {OUTPUT_TOKENS} --ignore-eos --temperature 0 --save-result --save-detailed
        --result-filename report.json"""
    run("VLLM_PYTHON", "-m", "vllm.entrypoints.cli.main", *arguments.split(), cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["completed"], report["output_lens"]) == (REQUESTS, [OUTPUT_TOKENS] * REQUESTS), report["errors"]
    assert all(report["generated_texts"])

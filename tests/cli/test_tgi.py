import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from headlong.server.tgi.launcher import FLAGS
from tests.server.harness import PATIENCE


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    for name in (*FLAGS, "log_level", "prefix_caching", "attention"):
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def launch(command, monkeypatch):
    """Returns what `serve` would have been given, and the notes."""

    def run(line="", **variables):
        calls = []
        monkeypatch.setattr("headlong.server.run.serve", lambda *arguments: calls.append(arguments))
        monkeypatch.setattr(os, "environ", {"MODEL_ID": "org/model", **os.environ, **variables})
        status, _, err = command("tgi", *line.split())
        assert status == 0, err
        [([listed], server)] = calls
        return listed.model, listed.engine, server, err

    return run


def test_defaults_are_tgis_but_open_no_door(launch):
    model, engine, server, notes = launch(HOSTNAME="3f2a9c1b", ENV="production", PORT="", TRUST_REMOTE_CODE="false")
    assert (model, engine, notes) == ("org/model", {}, "")
    assert (server.host, server.port, server.metrics_port, server.allowed_origins) == ("127.0.0.1", 3000, 9000, None)
    assert (server.max_concurrent_requests, server.max_best_of, server.max_stop_sequences) == (128, 2, 4)


@pytest.mark.parametrize(
    ("line", "engine"),
    [
        ("--max-total-tokens 64 --max-batch-size 2", {"max_model_len": 64, "max_num_seqs": 2}),
        ("--quantize eetq --dtype float16", {"quantization": "int8", "dtype": "float16"}),
        ("--kv-cache-dtype fp8_e4m3fn", {"kv_cache_dtype": "fp8"}),
        ("--cuda-memory-fraction 0.5", {"gpu_memory_utilization": 0.46}),
        ("--num-shard 2", {"tensor_parallel_size": 2}),
        ("--sharded true --num-shard 4", {"tensor_parallel_size": 4}),
        ("--sharded false", {}),
        ("--speculate 0", {"speculate": "off"}),
        ("--speculate 3", {"num_speculative_tokens": 3}),
        ("--max-batch-size 2 --max-num-seqs 3 --threads 1", {"max_num_seqs": 3, "threads": 1}),
    ],
)
def test_engine_options(launch, line, engine):
    assert launch(line)[1] == engine


def test_sharded_alone_takes_the_visible_gpus(launch):
    _, engine, _, notes = launch(SHARDED="true", CUDA_VISIBLE_DEVICES="0,2,3", MASTER_PORT="29500")
    assert (engine, notes) == ({"tensor_parallel_size": 3}, "")


def test_flags_outrank_variables(launch):
    variables = {"PORT": "80", "MAX_INPUT_LENGTH": "9", "PREFIX_CACHING": "0", "LOG_LEVEL": "router=debug,warn"}
    _, engine, server, _ = launch("-p 81 --cors-allow-origin a --cors-allow-origin b", HOSTNAME="::1", **variables)
    assert engine == {"enable_prefix_caching": False}
    assert (server.host, server.port, server.max_input_tokens) == ("::1", 81, 9)
    assert (server.log_level, server.allowed_origins) == ("warning", ["a", "b"])


def test_keys_and_hosts_add_up(launch):
    server = launch("--api-key a,b --api-key c k --allowed-hosts d,e --allowed-hosts f", API_KEY="g")[2]
    assert (server.api_key, server.allowed_hosts) == (["a,b", "c", "k"], ["d", "e", "f"])
    server = launch(API_KEY="g", ALLOWED_HOSTS="h")[2]
    assert (server.api_key, server.allowed_hosts) == (["g"], None)


def test_the_container_image_listens_on_every_interface(launch):
    lines = (Path(__file__).parents[2] / "Dockerfile").read_text().splitlines()
    variables = dict(line.removeprefix("ENV ").split("=") for line in lines if line.startswith("ENV "))
    assert launch(**variables)[2].host == "0.0.0.0"


def test_settings_without_effect_are_named_but_not_their_values(launch):
    notes = launch("--shard-uds-path /a --disable-custom-kernels --json-output", NGROK_AUTHTOKEN="secret")[3]
    names = ["--disable-custom-kernels", "--shard-uds-path", "NGROK_AUTHTOKEN"]
    assert notes.splitlines() == [f"headlong: {name} has no effect here" for name in names]


@pytest.mark.parametrize("method", ["awq", "gptq", "marlin", "compressed-tensors"])
def test_a_quantized_checkpoint_is_not_rounded_again(launch, method):
    _, engine, _, notes = launch(f"--quantize {method}")
    assert (engine, notes) == ({}, "headlong: --quantize has no effect here\n")


def test_the_older_name_of_the_hubs_token(launch):
    launch(HF_API_TOKEN="older", HF_TOKEN="newer")
    assert os.environ["HF_TOKEN"] == "older"


def test_adapters(launch, monkeypatch):
    monkeypatch.setattr("headlong.loader.hub.fetch", lambda repo, revision, *_: f"/cache/{repo}/{revision}")
    engine = launch("--lora-adapters a=/data/a,org/b@v2")[1]
    assert engine["lora_modules"] == {"a": "/data/a", "org/b": "/cache/org/b/v2"}


@pytest.mark.parametrize(
    "line",
    [
        "--rope-scaling linear",
        "--quantize bitsandbytes-nf4",
        "--kv-cache-dtype fp8_e5m2",
        "--tokenizer-config-path a.json",
        "--max-best-of many",
        "--sharded false --num-shard 2",
        "--sharded true --num-shard 1",
        "--port 70000",
        "--lora-adapters a=b=c",
        "--max-input-tokens 8 --max-total-tokens 8",
    ],
)
def test_refusals_name_the_flag(command, line):
    status, _, err = command("tgi", "--model-id", "./none", "--hostname", "127.0.0.1", "--port", 0, *line.split())
    assert (status, err.split()[1]) == (1, line.split()[0])


@pytest.mark.parametrize("metrics_port_is_free", [True, False])
def test_a_real_launch(tiny, metrics_port_is_free):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        metrics_port = 0 if metrics_port_is_free else taken.getsockname()[1]
        flags = f"--hostname 127.0.0.1 --port 0 --prometheus-port {metrics_port} --disable-grammar-support".split()
        line = [sys.executable, "-m", "headlong", "tgi", "--model-id", *tiny, *flags]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server, httpx.Client(trust_env=False) as http:
            try:
                log = {}
                while "url" not in log:
                    entry = next(server.stderr)
                    log |= json.loads(entry) if entry.startswith("{") else {}

                def post(url, **parameters):
                    body = {"inputs": "a", "parameters": {"max_new_tokens": 2} | parameters}
                    return http.post(f"{url}/generate", json=body, timeout=PATIENCE).status_code

                assert post(log["url"]) == 200
                assert post(log["url"], best_of=3, do_sample=True) == 422
                assert post(log["url"], grammar={"type": "regex", "value": "a"}) == 422
                assert ("metrics_url" in log) == metrics_port_is_free
                if metrics_port_is_free:
                    assert "\ntgi_request_success 1.0\n" in http.get(log["metrics_url"]).text
                    assert post(log["metrics_url"]) == 405
            finally:
                server.terminate()
            assert server.wait(PATIENCE) == 0

"""`serve` as a process of its own."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from headlong import OptionError
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.port import Port
from headlong.server.run import serve
from tests.server.harness import COMPLETIONS, KEY, PATIENCE, Api, refusal, wait_until
from tests.server.sockets import connect, status, upload

SCRIPT = """
import sys
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.run import serve
options = {"device": "cpu", "load_format": "dummy", "max_num_seqs": 1, "max_queued_requests": 1, "threads": 1}
serve([ListedModel(sys.argv[1], options, ["tiny"])], ServerOptions(port=0, drain_seconds=5))
assert "torch" not in sys.modules
"""
ENDLESS = {"max_tokens": 100_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def process(tiny_folder):
    command = [sys.executable, "-c", SCRIPT, tiny_folder]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        yield process
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def remote(process):
    greeting = next(json.loads(line) for line in process.stdout if "Serving tiny at http://127.0.0.1:" in line)
    with contextlib.closing(Api(greeting["url"], "tiny")) as api:
        yield api


def assert_ends_cleanly(process, signal_number):
    [engine] = process.children() or [None]
    process.send_signal(signal_number)
    assert process.wait(PATIENCE) == 0
    log = process.stdout.read()
    assert {json.loads(line)["level"] for line in log.splitlines()} <= {"info"}
    assert "secret" not in log
    assert engine is None or not engine.is_running()


def test_a_signal_ends_open_streams_with_an_error_and_leaves_nothing(process, remote):
    refusal(remote.post(COMPLETIONS, prompt="a secret", top_p=-1))
    remote.send(COMPLETIONS, prompt="a secret").close()
    with remote.complete("a secret", stream=True, **ENDLESS) as stream, ThreadPoolExecutor() as pool:
        reading = pool.submit(list, stream)
        assert_ends_cleanly(process, signal.SIGTERM)
        with pytest.raises(openai.APIError, match="the engine was closed"):
            reading.result()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_loading_leaves_nothing(process, signal_number):
    wait_until(lambda: any(child.num_threads() > 1 for child in process.children()))
    assert_ends_cleanly(process, signal_number)


def test_a_killed_engine_is_logged_and_ends_open_requests_and_the_server(process, remote):
    with remote.chat(stream=True, **ENDLESS) as stream, ThreadPoolExecutor() as pool, connect(remote) as stalled:
        stalled.sendall(upload(100))
        # The queue has one place, so once one of these is refused the other is in it.
        queued = [pool.submit(remote.post, COMPLETIONS) for _ in range(2)]
        wait_until(lambda: any(future.done() for future in queued))
        [engine] = process.children()
        engine.kill()
        with pytest.raises(openai.APIError, match="the engine process") as caught:
            list(stream)
        assert status(stalled) == 503
    assert sorted(future.result().status_code for future in queued) == [429, 503]
    assert process.wait(PATIENCE) == 1
    [error] = [json.loads(line)["message"] for line in process.stdout if '"level":"error"' in line]
    assert error == f"The engine has stopped, so the server exits: {caught.value.message}"


def test_a_signal_lets_an_open_request_finish(process, remote):
    with remote.complete(
        stream=True, max_tokens=60, stream_options={"include_usage": True}, extra_body={"ignore_eos": True}
    ) as stream:
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 60
    assert process.wait(PATIENCE) == 0


def test_a_key_in_the_environment_protects_the_server(monkeypatch, request):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    remote = request.getfixturevalue("remote")
    assert remote.post(COMPLETIONS).status_code == 200
    refusal(remote.http.post(COMPLETIONS, json={"prompt": "a"}, headers={"Authorization": "Bearer wrong"}), 401)


def serve_nothing(**settings):
    """The model does not exist, so any other error shows that it came before loading."""
    serve([ListedModel("./no-such-model")], ServerOptions.parse({"port": 0} | settings))


def test_a_port_in_use_is_reported_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(OptionError, match=f"cannot listen on 127.0.0.1:{port}: Address already in use"):
            serve_nothing(port=port)


def test_of_two_servers_loading_on_one_port_the_slower_is_told():
    with contextlib.closing(Port("127.0.0.1", 0)) as faster, pytest.raises(OptionError, match="already in use"):
        number = int(faster.url.rpartition(":")[2])
        with contextlib.closing(Port("127.0.0.1", number)) as slower:
            faster.listen()
            slower.listen()


@pytest.mark.parametrize(("name", "value"), [("port", -1), ("port", 65536), ("api_key", [""])])
def test_bad_settings_are_reported_before_loading(name, value):
    with pytest.raises(OptionError, match=name):
        serve_nothing(**{name: value})

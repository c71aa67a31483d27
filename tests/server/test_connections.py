"""Clients that hold a connection without finishing a request, and more clients than the server has files for."""

import contextlib
import json
import resource
import select
import sys
from collections import Counter

import httpx
import psutil
import pytest

from tests.faults.harness import engine_in_a_thread
from tests.server.harness import COMPLETIONS, PATIENCE, Api, serve_in_thread, wait_until
from tests.server.sockets import BODY, connect, status, upload
from tests.server.test_operations import scrape

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
FILES, CLIENTS = 128, 150
SCRIPT = f"""
import resource, sys
from headlong.cli.main import main
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES // 2}, {FILES}))
sys.exit(main(["serve", sys.argv[1], "--port=0", "--device=cpu", "--threads=1", "--load-format=dummy",
               "--max-num-seqs=1", "--slow-sender-seconds=600"]))
"""


@pytest.fixture(scope="module")
def impatient(tiny_model):
    with engine_in_a_thread(), serve_in_thread(tiny_model, threads=1, slow_sender_seconds=0.5) as api:
        yield api


def read_to_end(connection):
    with connection.makefile("rb") as file:
        return file.read()


def test_a_client_that_stops_sending_is_counted_and_dropped(impatient):
    starts = {
        b"": [],
        b"POST /v1/comp": [b"408"],
        upload(100) + b"{": [b"408"],
        upload(100).replace(b"Content-Length: 100", b"Transfer-Encoding: chunked") + b"1\r\n{\r\n": [b"408"],
    }
    before = scrape(impatient)
    with contextlib.ExitStack() as stack:
        connections = {start: stack.enter_context(connect(impatient)) for start in starts}
        for start, connection in connections.items():
            connection.sendall(start)
        assert {start: read_to_end(connections[start]).split()[1:2] for start in starts} == starts
    after = scrape(impatient)
    for name in ("headlong_dropped_connections_total", "slow_sender"), ("headlong_http_requests_total", "other", "408"):
        assert after[name] - before.get(name, 0) == 2
    assert after[("headlong_pending_uploads",)] == 0


@pytest.mark.parametrize(
    "start",
    [b"GET /", HEALTH + b"GET /", upload(10**6), upload(10**6, "wrong"), upload(10**9)],
    ids=["head", "second head", "body", "body after a 401", "body after a 413"],
)
def test_a_trickle_does_not_keep_a_connection(impatient, start):
    with connect(impatient) as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        wait_until(lambda: not connection.send(b"a"))


def test_a_slow_upload_and_an_idle_connection_are_kept(impatient):
    with connect(impatient) as idle, connect(impatient) as slow:
        idle.sendall(HEALTH)
        assert idle.recv(4096).startswith(b"HTTP/1.1 200")
        slow.sendall(upload(20 * 1024 + len(BODY)))
        for _ in range(20):  # twice the deadline in all
            slow.sendall(b" " * 1024)
            assert select.select([slow, idle], [], [], 0.05)[0] == []
        slow.sendall(BODY)
        idle.sendall(HEALTH)
        assert (status(slow), status(idle)) == (200, 200)


@pytest.fixture(scope="module")
def cramped(tiny_folder, tmp_path_factory):
    """A server with few files, its process, and its log."""
    log = tmp_path_factory.mktemp("cramped") / "log"

    def entries():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1] if line.startswith("{")]

    with log.open("w") as sink, psutil.Popen([sys.executable, "-c", SCRIPT, tiny_folder], stderr=sink) as process:
        try:
            wait_until(lambda: any("url" in entry for entry in entries()))
            [url] = [entry["url"] for entry in entries() if "url" in entry]
            with contextlib.closing(Api(url, str(tiny_folder))) as api:
                yield api, process, entries
        finally:
            process.terminate()
        assert process.wait(PATIENCE) == 0


def health(api):
    return httpx.get(f"{api.url}/health", timeout=PATIENCE, trust_env=False).status_code


def problems(entries):
    return Counter(entry["message"] for entry in entries() if entry["level"] != "info")


def test_the_soft_limit_on_files_is_raised(cramped):
    _, process, _ = cramped
    assert process.rlimit(resource.RLIMIT_NOFILE) == (FILES, FILES)


@pytest.mark.parametrize(
    "start", [b"", upload(100), HEALTH, b"nonsense\r\n\r\n"], ids=["mute", "upload", "idle", "bad"]
)
def test_at_the_limit_those_that_send_nothing_give_way(cramped, start):
    api, _, entries = cramped
    with contextlib.ExitStack() as stack:
        for _ in range(CLIENTS):
            stack.enter_context(connect(api)).sendall(start)
        assert health(api) == 200
        with api.send(COMPLETIONS) as connection:
            assert status(connection) == 200
    assert set(problems(entries).values()) <= {1, 2}


def test_at_the_limit_requests_are_refused_and_none_hangs(cramped):
    api, _, entries = cramped
    endless = {"max_tokens": 100_000, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(api.send(COMPLETIONS, **endless)) for _ in range(CLIENTS)]
        assert Counter(map(status, connections)) == {200: 56, 429: CLIENTS - 56}
        assert health(api) == 200
    assert set(problems(entries).values()) <= {1, 2}


def test_a_server_that_has_lost_its_files_recovers(cramped):
    api, process, entries = cramped
    message = "A connection cannot be accepted: Too many open files"
    process.rlimit(resource.RLIMIT_NOFILE, (3, FILES))
    with connect(api) as connection:
        connection.sendall(HEALTH)
        wait_until(lambda: problems(entries)[message])
        assert select.select([connection], [], [], 0.3)[0] == []
        process.rlimit(resource.RLIMIT_NOFILE, (FILES, FILES))
        assert status(connection) == 200
    assert problems(entries)[message] <= 2

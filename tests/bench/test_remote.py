import contextlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headlong import OptionError
from headlong.bench.endpoint import Endpoint
from headlong.bench.remote import measure_server
from headlong.bench.workload import Workload
from headlong.cli.main import main
from tests.server.harness import KEY, MODEL, PATIENCE, serve_in_thread

SIZES = "--input-len", "43", "--output-len", "3", "--num-prompts", "6"
WARM_UPS = 4
USAGE = {"prompt_tokens": 43, "completion_tokens": 3}


def text(piece, finish_reason=None):
    return {"choices": [{"text": piece, "finish_reason": finish_reason}]}


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def stream(*events):
    lines = (event if isinstance(event, str) else f"data: {json.dumps(event)}" for event in events)
    return 200, "".join(f"{line}\r\n\r\n" for line in lines)


GOOD = stream(text("a"), text("b"), text("c", "length"), {"choices": [], "usage": USAGE}, "data: [DONE]")


@contextlib.contextmanager
def mock_server(answer):
    """`answer` takes a body and how many came before it, and gives a status and a reply."""
    bodies, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                index = len(bodies)
                bodies.append(body)
            status, reply = answer(body, index)
            with contextlib.suppress(OSError):  # the client may have given up
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


@pytest.fixture
def bench(tmp_path, capsys):
    def run(url, *flags):
        path = tmp_path / "report.json"
        status = main(["bench", MODEL, "--url", url, *SIZES, *flags, "--json", str(path)])
        return status, json.loads(path.read_text()) if path.exists() else None, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def our_url(tiny_model):
    with serve_in_thread(tiny_model, threads=1) as api:
        yield api.url


@pytest.mark.parametrize("flags", [(), ("--chat",), ("--request-rate", "100")])
def test_our_own_server(bench, our_url, flags):
    status, report, out = bench(our_url, "--api-key", KEY, "--output-len", "20", "--input-len", "44", *flags)
    assert (status, report["completed"], report["output_tokens"], report["floors"]) == (0, 6, 6 * 20, None)
    assert report["prompt_tokens"] == 6 * (44 if "--chat" in flags else 43)  # whole words, of four tokens each here
    assert report["url"].endswith("/v1/chat/completions" if "--chat" in flags else "/v1/completions")
    assert "no floors" in out
    assert KEY not in out + json.dumps(report)


def test_a_refused_key_is_named_and_the_environment_may_hold_one(bench, our_url, monkeypatch):
    status, report, err = bench(our_url, "--api-key", "wrong")
    assert (status, report) == (1, None)
    assert "HTTP 401" in err
    monkeypatch.setenv("HEADLONG_API_KEY", KEY)
    assert bench(our_url)[0] == 0


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        stream(": ping", text("a", ""), text("", ""), text("c", "length") | {"usage": USAGE}),
        stream(text("a"), text("b"), text("c"), text("", "length") | {"usage": USAGE}, "data: [DONE]"),
        stream(
            delta(role="assistant", content=None),
            *(delta(reasoning_content="a"), delta(content="b"), delta(content="c"), delta("length")),
            "data:" + json.dumps({"choices": [], "usage": USAGE}),
        ),
    ],
    ids=["as vLLM", "as TGI", "as llama.cpp", "chat"],
)
def test_only_chunks_with_tokens_are_timed(reply):
    workload = Workload(input_len=43, output_len=3, num_prompts=2, concurrency=1)
    with mock_server(lambda *_: reply) as (url, _):
        timings = measure_server(Endpoint(url, "m", chat=False, api_key=None, timeout=PATIENCE), workload).timings
    assert [(timing.output_tokens, len(timing.gaps)) for timing in timings] == [(3, 2)] * 2


def test_failures_are_counted_by_cause(bench):
    replies = [
        *[(429, json.dumps({"error": {"message": "too\nbusy"}}))] * 2,
        stream(text("a"), {"error": "out of memory", "error_type": "generation"}),
        stream(text("a"), 'error: {"message": "no slot"}'),
        stream(text("a")),
        stream(text("a", "abort")),
        stream("data: {"),
        (307, ""),
        GOOD,
    ]
    with mock_server(lambda _, index: GOOD if index < WARM_UPS else replies[index - WARM_UPS]) as (url, _):
        status, report, out = bench(url, "--num-prompts", "9", "--concurrency", "1")
    assert (status, report["completed"], report["failed"], report["output_tokens"]) == (1, 1, 8, 3)
    assert report["failures"] == {
        "HTTP 429: too busy": 2,
        "error in the stream: out of memory": 1,
        "error in the stream: no slot": 1,
        "the stream ended without a finish_reason": 1,
        "finish_reason: abort": 1,
        "unreadable chunk: Input data was truncated": 1,
        "HTTP 307: Temporary Redirect": 1,
    }
    assert all(line in out for line in ("8 of 9 requests failed", "2 x HTTP 429: too busy", "2 x other causes"))


def test_there_is_no_report_if_nothing_succeeds(bench):
    with mock_server(lambda _, index: GOOD if index < WARM_UPS else (500, "broken")) as (url, _):
        assert bench(url) == (1, None, "headlong: all 6 requests failed: 6 x HTTP 500: broken\n")


def test_a_server_that_is_silent_or_absent(bench):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "Cannot connect" in bench(url)[2]
        silent.listen()
        assert "not finished within --timeout 0.05" in bench(url, "--timeout", "0.05")[2]


def test_a_strict_server_without_usage(bench):
    def answer(body, _):
        extra = body.keys() & {"ignore_eos", "stream_options"}
        return (400, f"unknown field {min(extra)}") if extra else stream(text("a"), text("b", "stop"))

    with mock_server(answer) as (url, _):
        status, report, out = bench(url)
    assert (status, report["output_tokens"]) == (0, 6 * 2)
    assert all(note in out for note in ("refuses ignore_eos and stream_options", "no usage", "Outputs had 2.0 tokens"))


def test_arrivals_do_not_wait_for_replies_and_follow_the_seed():
    everyone = threading.Barrier(4, timeout=PATIENCE)

    def answer(_, index):
        if index >= WARM_UPS:
            everyone.wait()
        return GOOD

    workload = Workload(input_len=43, output_len=3, num_prompts=4, concurrency=4, request_rate=100)
    with mock_server(answer) as (url, bodies):
        timings = measure_server(Endpoint(url, "m", chat=False, api_key=None, timeout=PATIENCE), workload).timings
    arrivals = sorted(timing.arrival for timing in timings)
    assert [arrival - arrivals[0] for arrival in arrivals] == pytest.approx(workload.arrivals(), abs=1e-6)
    assert len({body["prompt"].split()[0] for body in bodies[WARM_UPS - 1 :]}) == 5


def test_a_server_needs_no_torch_and_no_server_package():
    with mock_server(lambda *_: GOOD) as (url, _):
        arguments = [sys.executable, "-X", "importtime", "-m", "headlong", "bench", "m", "--url", url, *SIZES]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert imported.isdisjoint({"torch", "tokenizers", "huggingface_hub", "fastapi", "uvicorn", "aiohttp.web"})


@pytest.mark.parametrize(
    ("path", "chat", "route"),
    [
        ("/", False, "/v1/completions"),
        ("/openai/v1/", True, "/openai/v1/chat/completions"),
        ("/v1/completions", False, "/v1/completions"),
        ("/v1/chat/completions?version=2", False, "/v1/chat/completions?version=2"),
    ],
)
def test_a_url_is_a_root_a_base_or_a_route(path, chat, route):
    assert Endpoint(f"http://host{path}", "m", chat=chat, api_key=None, timeout=1).url == f"http://host{route}"


def test_a_password_is_kept_out_of_reports():
    with pytest.raises(OptionError, match="no user or password"):
        Endpoint("http://me:secret@host", "m", chat=False, api_key=None, timeout=1)

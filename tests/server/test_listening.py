"""TLS, Unix sockets and a path prefix."""

import contextlib
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

import httpx
import pytest

from headlong import OptionError
from headlong.server.options import ServerOptions
from headlong.server.port import Port, UnixSocket
from headlong.server.run import Server
from headlong.server.service import Service
from headlong.server.tls import make_tls_context
from tests.server.harness import COMPLETIONS, PATIENCE, events

ASKED = {"model": "other name", "prompt": "a", "max_tokens": 3, "stream": True}


@contextlib.contextmanager
def listening(llm, port, **given):
    options = ServerOptions.parse(given)
    server = Server(Service(llm, options, "name", "other name"), port, tls=make_tls_context(options))
    with contextlib.closing(port), pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm, "close", lambda: None)  # other tests go on with it
        thread = threading.Thread(target=server.run, args=([port.listen()],))
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """It is its own authority, and serves for the server and for a client."""
    folder = tmp_path_factory.mktemp("tls")
    line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run(
        [*line.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True, capture_output=True
    )
    return {"ssl_certfile": str(folder / "cert"), "ssl_keyfile": str(folder / "key")}


@pytest.fixture
def socket_path():
    """Short enough for a socket's address."""
    yield f"{(folder := tempfile.mkdtemp(dir='/tmp'))}/s"
    shutil.rmtree(folder)


def test_https_with_a_clients_certificate(tiny_api, certificate):
    cert, port = certificate["ssl_certfile"], Port("127.0.0.1", 0, "https")
    stranger, known = (ssl.create_default_context(cafile=cert) for _ in range(2))
    known.load_cert_chain(*certificate.values())
    with listening(tiny_api.llm, port, **certificate, ssl_ca_certs=cert, ssl_cert_reqs=2, slow_sender_seconds=2):
        silent = socket.create_connection(("127.0.0.1", httpx.URL(port.url).port), PATIENCE)
        for url, context in (port.url, stranger), (port.url.replace("https", "http"), known):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{url}/health", verify=context, trust_env=False, timeout=PATIENCE)
        with silent:
            assert silent.recv(1) == b""  # a handshake that never begins holds no socket for long
        reply = httpx.post(port.url + COMPLETIONS, json=ASKED, verify=known, trust_env=False, timeout=PATIENCE)
        assert {event["model"] for event in events(reply)} == {"name"}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"ssl_keyfile": "/absent"}, "ssl_keyfile cannot be read"),
        ({"ssl_keyfile": None}, "ssl_keyfile cannot be used"),
        ({"ssl_ciphers": "nothing"}, "ssl_ciphers cannot be used"),
        ({"ssl_cert_reqs": 2}, "needs ssl_ca_certs"),
    ],
)
def test_bad_tls_settings_are_named(certificate, changes, problem):
    with pytest.raises(OptionError, match=problem):
        make_tls_context(ServerOptions.parse(certificate | changes))


def test_a_unix_socket_and_a_prefix(tiny_api, socket_path):
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(socket_path)
    client = httpx.Client(base_url="http://llm", transport=httpx.HTTPTransport(uds=socket_path), timeout=PATIENCE)
    with listening(tiny_api.llm, UnixSocket(socket_path), root_path="/llm/", api_key=["k"]), client:
        with pytest.raises(OptionError, match="already in use"):
            UnixSocket(socket_path)
        for prefix in ("", "/llm"):
            assert events(client.post(prefix + COMPLETIONS, json=ASKED, headers={"x-api-key": "k"}))
            assert client.post(prefix + COMPLETIONS, json=ASKED).status_code == 401
        assert [client.get(path).status_code for path in ("/llm", "/llm/health", "/llmhealth")] == [200, 200, 401]
    assert not Path(socket_path).exists()


def test_llama_cpps_other_paths_answer_behind_the_same_key(tiny_api):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "temperature": 0}
    short, usual = (tiny_api.http.post(f"{prefix}/chat/completions", json=chat).json() for prefix in ("", "/v1"))
    assert short["choices"] == usual["choices"]
    assert tiny_api.http.get("/models").json()["data"][0]["id"] == usual["model"]
    assert tiny_api.http.post("/completions", json={"prompt": "a", "n_predict": 1}).json()["tokens_predicted"] == 1
    with httpx.Client(base_url=tiny_api.url, trust_env=False) as keyless:
        assert [keyless.get(path).status_code for path in ("/v1/health", "/models")] == [200, 401]
        assert "API key" in keyless.post("/chat/completions", json=chat).json()["error"]["message"]


def test_a_file_in_the_sockets_place_is_kept(socket_path):
    Path(socket_path).write_text("data")
    with pytest.raises(OptionError, match="already in use"):
        UnixSocket(socket_path)
    assert Path(socket_path).read_text() == "data"

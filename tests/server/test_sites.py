"""What a web page can and cannot make a browser send."""

import asyncio
import json

import httpx
import pytest

from headlong.server.errors import ForeignSiteError
from headlong.server.options import ServerOptions
from headlong.server.sites import RefuseForeignSites
from tests.faults.harness import engine_in_a_thread
from tests.server.harness import COMPLETIONS, refusal, serve_in_thread

HOSTS, ORIGINS = "--allowed-hosts", "--allowed-origins"
LOCAL, EVIL, PUBLIC = "127.0.0.1:8000", "evil.test:8000", "llm.example.test"


@pytest.fixture(autouse=True)
def machine_name(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "Desk.corp.test")


def flag_needed(host, origin=None, fetch_site=None, *, is_loopback=True, **options):
    """The flag that the refusal names, or None if the request gets through."""
    headers = {b"host": host, b"origin": origin, b"sec-fetch-site": fetch_site}
    scope = {"type": "http", "headers": [(name, value.encode()) for name, value in headers.items() if value]}
    guard = RefuseForeignSites(lambda *_: asyncio.sleep(0), ServerOptions.parse(options), is_loopback=is_loopback)
    try:
        asyncio.run(guard(scope, None, None))
    except ForeignSiteError as error:
        [flag] = [flag for flag in (HOSTS, ORIGINS) if flag in str(error)]
        return flag
    return None


@pytest.mark.parametrize(
    "host",
    [
        *(LOCAL, "LocalHost.:9999", "localhost", "[::1]:8000", "[::1]", "0.0.0.0:8000", "192.0.2.7:80"),
        *("app.localhost", "host.docker.internal:8000", "desk:8000", "desk.corp.test"),
    ],
)
def test_a_loopback_server_answers_to_its_own_names_on_any_port(host):
    assert flag_needed(host) is flag_needed(host, f"http://{host}") is None


@pytest.mark.parametrize(
    "host", [EVIL, "localhost.evil.test", "127.0.0.1.evil.test", "evillocalhost", "evil.local", "localhost:1@evil.test"]
)
def test_and_to_no_other(host):
    assert flag_needed(host) == flag_needed(host, f"http://{host}", "same-origin") == HOSTS
    assert flag_needed(host, allowed_origins=["*"]) == HOSTS
    assert flag_needed(host, allowed_hosts=["*"]) is flag_needed(host, api_key=["k"]) is None


@pytest.mark.parametrize("is_loopback", [True, False])
@pytest.mark.parametrize("origin", ["http://evil.test", "null", "http://127.0.0.1:3000", "chrome-extension://abc"])
def test_a_foreign_page_needs_to_be_listed_or_to_have_the_key(origin, is_loopback):
    def ask(fetch_site=None, **options):
        return flag_needed(LOCAL, origin, fetch_site, is_loopback=is_loopback, **options)

    assert ask() == ask("cross-site") == ask("same-site") == ORIGINS
    assert ask(allowed_hosts=["*"]) == ask(allowed_origins=["http://app.test"]) == ORIGINS
    assert ask(allowed_origins=[origin.upper() + "/"]) is ask(allowed_origins=["*"]) is ask(api_key=["k"]) is None


def test_on_a_network_programs_may_use_any_name_and_pages_only_a_private_one():
    assert flag_needed(PUBLIC, is_loopback=False) is None
    assert flag_needed(EVIL, f"http://{EVIL}", is_loopback=False) == HOSTS
    for host in "gpu-box:8000", "gpu-box.local:8000", "192.0.2.7:8000":
        assert flag_needed(host, f"http://{host}", is_loopback=False) is None


def test_the_playground_behind_a_proxy():
    assert flag_needed(LOCAL, f"https://{PUBLIC}", "same-origin") is None
    assert flag_needed(PUBLIC, f"https://{PUBLIC}", "same-origin") == HOSTS
    assert flag_needed(PUBLIC, f"https://{PUBLIC}", "same-origin", allowed_hosts=["*.example.test"]) is None
    assert flag_needed(PUBLIC, f"http://{PUBLIC}:8080", allowed_hosts=[f"{PUBLIC}:8080"]) is None


def test_listed_hosts_are_enforced_on_any_server():
    options = {"is_loopback": False, "api_key": ["k"], "allowed_hosts": [PUBLIC]}
    assert [flag_needed(host, **options) for host in (PUBLIC, LOCAL, None, EVIL)] == [None, None, None, HOSTS]


def test_a_keyless_server_refuses_pages_and_answers_curl(tiny_model):
    body = json.dumps({"prompt": "a", "max_tokens": 1})
    with (
        engine_in_a_thread(),
        serve_in_thread(tiny_model, threads=1, api_key=None) as api,
        httpx.Client(base_url=api.url, trust_env=False) as http,
    ):
        for kind in "text/plain", "application/x-www-form-urlencoded", "multipart/form-data":
            headers = {"Content-Type": kind}
            assert http.post(COMPLETIONS, content=body, headers=headers).status_code == 200
            assert http.post(COMPLETIONS, content=body, headers=headers | {"Origin": api.url}).status_code == 200
            foreign = http.post(COMPLETIONS, content=body, headers=headers | {"Origin": "null"})
            assert ORIGINS in refusal(foreign, 403)["message"]
        rebound = http.get("/info", headers={"Host": EVIL})
        assert (rebound.status_code, rebound.json()["error_type"]) == (403, "forbidden")

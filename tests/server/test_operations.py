"""Metrics, ids, logs, CORS, limits, health and slow readers."""

import json
import logging
import socket

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from headlong.server.logs import JsonFormatter
from tests.server.harness import CHAT, COMPLETIONS, FRANCE, refusal, serve_in_thread, wait_until

ENDLESS = {"max_tokens": 90_000, "ignore_eos": True, "stream": True}
ORIGIN = "http://app.test"


@pytest.fixture(scope="module")
def strict(tiny_folder):
    options = {"allowed_origins": [ORIGIN], "stall_seconds": 2, "slow_reader_seconds": 600}
    with serve_in_thread(tiny_folder, load_format="dummy", threads=1, **options) as api:
        yield api


def scrape(api):
    families = text_string_to_metric_families(httpx.get(f"{api.url}/metrics", trust_env=False).text)  # with no key
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_metrics_follow_the_requests_and_the_engine(strict):
    before = scrape(strict)
    for _ in range(2):
        strict.post(COMPLETIONS, prompt=[7] * 40, ignore_eos=True)
    strict.post(COMPLETIONS, top_p=-1)
    wait_until(lambda: ("headlong_http_requests_total", COMPLETIONS, "400") in scrape(strict))
    grown = {key: value - before.get(key, 0) for key, value in scrape(strict).items()}
    assert grown["headlong_http_requests_total", COMPLETIONS, "200"] == 2
    for name, growth in {"prompt_tokens_total": 80, "prefix_hit_tokens_total": 32, "generated_tokens_total": 8}.items():
        assert grown[(f"headlong_{name}",)] == growth
    for name in ("queue", "time_to_first_token", "time_per_output_token", "request"):
        assert grown[(f"headlong_{name}_seconds_count",)] == 2
    assert grown[("headlong_step_seconds_count",)] == grown[("headlong_steps_total",)] > 0
    for name in (
        "running",
        "waiting",
        "used_pages",
        "preemptions_total",
        "draft_tokens_total",
        "accepted_tokens_total",
    ):
        assert (f"headlong_{name}",) in grown


@pytest.mark.parametrize(("offered", "kept"), [("trace-1.a", True), ('a "b" <c>', False), ("x" * 200, False)])
def test_a_request_keeps_its_callers_id_if_that_is_plain(strict, offered, kept):
    response = strict.http.post(
        COMPLETIONS, json={"prompt": FRANCE, "max_tokens": 1}, headers={"X-Request-Id": offered}
    )
    assert (response.headers["x-request-id"] == offered) == kept
    assert response.json()["id"] == f"cmpl-{response.headers['x-request-id']}"


def test_logs_are_json_and_hold_no_text_of_the_callers(strict, caplog):
    def logged():
        return [JsonFormatter().format(record) for record in caplog.records if record.name.startswith("headlong")]

    def own():  # a request is logged after its response, so an earlier test's may be there too
        return [line for line in map(json.loads, logged()) if line.get("request_id") in ids]

    with caplog.at_level(logging.INFO, "headlong"):
        responses = [
            strict.post(COMPLETIONS, prompt="a secret"),
            strict.post(COMPLETIONS, regex="(secret"),
            strict.http.post("/nothing?secret", json={}),
        ]
        ids = [response.headers["x-request-id"] for response in responses]
        wait_until(lambda: len(own()) >= 3)
    assert "secret" not in "".join(logged())
    good, *_ = lines = sorted(own(), key=lambda line: line["status"])
    assert [(line["request_id"], line["status"]) for line in lines] == list(zip(ids, (200, 400, 404), strict=True))
    assert good["prompt_tokens"] == 3
    assert (lines[1]["field"], lines[2]["method"], lines[2]["path"]) == ("regex", "POST", "/nothing")


def test_cors_is_off_unless_origins_are_listed(strict, tiny_api):
    def allowed(api, origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return httpx.options(api.url + CHAT, headers=headers, trust_env=False).headers.get(
            "access-control-allow-origin"
        )

    assert [allowed(strict, ORIGIN), allowed(strict, "http://other.test"), allowed(tiny_api, ORIGIN)] == [
        ORIGIN,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("fields", "param", "limit"),
    [
        ({"n": 129}, "n", 128),
        ({"best_of": 129}, "best_of", 128),
        ({"beam_width": 65}, "beam_width", 64),
        ({"prompt": ["a"] * 2049}, "prompt", 2048),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt", 4096),
        ({"stop": ["a"] * 65}, "stop", 64),
        ({"stop": "a" * 1025}, "stop", 1024),
        ({"json_schema": {"enum": ["a" * 2**18]}}, "json_schema", 2**18),
        ({"metadata": json.loads('{"a":' * 128 + "1" + "}" * 128)}, None, 128),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_limit_is_refused_with_its_value(strict, fields, param, limit):
    error = refusal(strict.post(COMPLETIONS, **fields))
    assert error["param"] == param
    assert str(limit) in error["message"]


def test_a_disconnect_cancels_every_sample_behind_the_key_and_cors(strict):
    with strict.send(COMPLETIONS, n=3, **ENDLESS):
        strict.wait_for(running=3)
    strict.wait_for(running=0)
    assert strict.llm.stats().used_pages == 0


def test_health_fails_while_the_engine_is_frozen_with_work_to_do(strict):
    def healthy():
        return strict.http.get("/health").status_code == 200

    engine = psutil.Process(strict.llm._client._host._process.pid)
    engine.suspend()
    try:
        assert healthy()
        with strict.send(COMPLETIONS):
            wait_until(lambda: not healthy())
    finally:
        engine.resume()
    wait_until(healthy)


def never_reading(api):
    connection = api.send(COMPLETIONS, logprobs=20, **ENDLESS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return connection


def test_a_client_that_stops_reading_has_its_request_paused(strict):
    with never_reading(strict):
        strict.wait_for(running=1)
        strict.wait_for(running=0, waiting=1)
        assert strict.llm.stats().used_pages == 0
        assert strict.post(COMPLETIONS).status_code == strict.http.get("/health").status_code == 200
    strict.wait_for(running=0)


def test_and_in_the_end_it_is_dropped(tiny_folder):
    with (
        serve_in_thread(tiny_folder, load_format="dummy", threads=1, slow_reader_seconds=0.5) as api,
        never_reading(api),
    ):
        api.wait_for(running=1)
        api.wait_for(running=0)
        assert api.llm.stats().generated_tokens < ENDLESS["max_tokens"]

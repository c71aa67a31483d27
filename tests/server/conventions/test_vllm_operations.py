"""What is read from vLLM's server by dashboards, gateways and people: /metrics, /version and /docs."""

import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import headlong
from tests.server.harness import COMPLETIONS, wait_until


def scrape(api):
    """vLLM's samples, by their names and the values of their own labels."""
    found = {}
    for family in text_string_to_metric_families(api.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples if family.name.startswith("vllm:") else ():
            assert (labels.pop("model_name"), labels.pop("engine")) == (api.model, "0")
            found[name.removeprefix("vllm:"), *(value for _, value in sorted(labels.items()))] = value
    return found


def test_the_dashboards_metrics_follow_the_requests(coder):
    coder.post(COMPLETIONS, prompt=[1], max_tokens=1)
    coder.wait_for(running=0)
    before, prompt = scrape(coder), {"prompt": [7] * 40, "speculate": "off"}
    coder.post(COMPLETIONS, max_tokens=5, **prompt)
    gaps = ("inter_token_latency_seconds_count",)
    assert scrape(coder)[gaps] - before[gaps] == 4
    coder.post(COMPLETIONS, allowed_token_ids=[3], stop_token_ids=[3], n=2, **prompt)
    stops = "request_success_total", "stop"
    wait_until(lambda: scrape(coder)[stops] > before[stops])
    grown = {key[0] if len(key) == 1 else key: value - before.get(key, 0) for key, value in scrape(coder).items()}
    expected = {
        stops: 2,
        ("request_success_total", "length"): 1,
        "prompt_tokens_total": 80,
        "generation_tokens_total": 7,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "request_prompt_tokens_sum": 80,
        ("request_prompt_tokens_bucket", "20.0"): 0,
        ("request_prompt_tokens_bucket", "50.0"): 2,
        ("request_generation_tokens_bucket", "1.0"): 2,
        ("request_generation_tokens_bucket", "+Inf"): 3,
        "request_max_num_generation_tokens_sum": 6,
        "request_time_per_output_token_seconds_count": 1,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {key: grown[key] for key in expected} == expected
    queue, prefill, decode = (grown[f"request_{stage}_time_seconds_sum"] for stage in ("queue", "prefill", "decode"))
    assert queue + prefill + decode == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    assert decode == pytest.approx(grown["inter_token_latency_seconds_sum"])


def test_a_gateway_sees_the_queue_the_cache_and_the_adapters(coder, monkeypatch):
    limits, client = coder.llm.info.limits, coder.llm._client
    held = [client.adapters.find("lora", name) for name in "ba"]
    monkeypatch.setattr(coder.llm, "stats", lambda: headlong.Stats(running=3, waiting=2, used_pages=1, total_pages=4))
    client.adapters.hold(held)
    found = scrape(coder)
    for ref in held:
        client.adapters.release(ref.key)
    assert [found[name,] for name in ("num_requests_running", "num_requests_waiting")] == [3, 2]
    assert found["kv_cache_usage_perc",] == 0.25
    assert found["cache_config_info", str(limits.page_size), str(limits.num_pages)] == 1
    assert 0 < found["lora_requests_info", "1", "b", "a"] <= scrape(coder)["lora_requests_info", "1", "", ""]


def test_version_and_docs_need_no_key_and_no_other_host(coder):
    with httpx.Client(base_url=coder.url, trust_env=False) as stranger:
        assert stranger.get("/version").json() == {"version": headlong.__version__}
        page = stranger.get("/docs")
        assert page.headers["content-security-policy"].startswith("default-src 'self'")
        addresses = re.findall('(?:src|href)="(.*?)"', page.text)
        assert len(addresses) == 4 and not any(":" in each or each.startswith("/") for each in addresses)
        assert all(stranger.get(each).status_code == 200 for each in addresses)

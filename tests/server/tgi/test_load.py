"""Admission and metrics, on a server that takes one request at a time."""

import pytest
from prometheus_client.parser import text_string_to_metric_families
from text_generation.errors import OverloadedError

from tests.server.harness import COMPLETIONS, FRANCE, refusal, serve_in_thread, wait_until
from tests.server.tgi.clients import body, complaint, generate, stream, tgi_client

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # in text-generation
ENDLESS = body(max_new_tokens=None)


@pytest.fixture
def api(tiny_folder):
    limits = {"max_model_len": 100_000, "max_num_seqs": 2, "max_input_tokens": 50, "max_concurrent_requests": 1}
    with serve_in_thread(tiny_folder, load_format="dummy", threads=1, **limits) as api:
        yield api


def scrape(api):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_overload_and_the_metrics_of_each_outcome(api):
    with api.http.stream("POST", "/generate_stream", json=ENDLESS):
        api.wait_for(running=1)
        assert scrape(api)["tgi_batch_current_size",] == 1
        assert complaint(api.http.post("/generate", json=body(top_k=0)), 429, "overloaded") == "Model is overloaded"
        with pytest.raises(OverloadedError):
            list(tgi_client(api).generate_stream(FRANCE))
        refusal(api.post(COMPLETIONS), 429)
        assert api.http.post("/tokenize", json=body()).status_code == api.http.get("/v1/models").status_code == 200
    api.wait_for(running=0)
    generate(api), stream(api), api.complete()
    assert "the limit is 50" in stream(api, " a" * 50)[0]["error"]

    wait_until(lambda: scrape(api)["tgi_request_count",] == 8)
    found = scrape(api)
    assert [found["tgi_request_failure", err] for err in ("dropped", "overloaded", "validation")] == [1, 3, 1]
    assert found["tgi_request_success",] == found["tgi_request_queue_duration_count",] == 3
    assert (found["tgi_request_generated_tokens_sum",], found["tgi_request_input_length_sum",]) == (12, 18)
    assert found["tgi_batch_inference_count", "prefill"] == found["tgi_batch_next_size_count",] == 4
    assert found["tgi_batch_forward_duration_count", "decode"] >= 9

    def bounds(name):
        return [float(key[1]) for key in found if key[0] == f"tgi_{name}_bucket"][:-1]

    assert bounds("request_duration") == pytest.approx([0.0001 * 1.5**power for power in range(1, 36)])
    assert bounds("request_input_length") == [step / 2 for step in range(1, 101)]
    assert bounds("batch_next_size") == list(range(1, 1025))


def test_a_stream_ends_with_an_error_when_the_engine_stops(api):
    with api.http.stream("POST", "/generate_stream", json=ENDLESS) as response:
        api.wait_for(running=1)
        api.llm.close()
        *_, last = filter(None, response.iter_lines())
    assert "incomplete_generation" in last

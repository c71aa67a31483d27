"""Whatever the body, the answer is a result or a refusal in the protocol's shape, and the server goes on."""

import json

import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from tests.fuzz.bodies import AGENT_ROUTES, ROUTES
from tests.fuzz.mutations import damaged, mutated
from tests.server.agents.model import anthropic_refusal, named_events
from tests.server.harness import CHAT, COMPLETIONS, events, refusal, serve_in_thread


@pytest.fixture(scope="module")
def api(tiny_model):
    with serve_in_thread(tiny_model, threads=1, max_n=4, max_beam_width=4) as api:
        before = api.complete().choices
        yield api
        api.wait_for(running=0)
        assert api.complete().choices == before


def requests(routes, change):
    return st.one_of(st.tuples(st.just(route), change(ROUTES[route])) for route in routes)


def encode(body):
    return json.dumps(body).encode()


def check(api, route, content):
    response = api.http.post(route, content=content)

    if response.status_code != 200 and route.startswith("/v1/messages"):
        assert anthropic_refusal(response, *(404, "not_found_error") if "not served" in response.text else ())
    elif response.status_code != 200 and route.startswith("/v1/"):
        assert refusal(response, 404 if "model_not_found" in response.text else 400)["message"]
    elif response.status_code != 200:
        assert response.status_code in (400, 422), response.text
        assert response.json() == {"error": str(response.json()["error"]), "error_type": "validation"}
    elif response.headers["content-type"] == "application/json":
        assert response.json() != {} and ("error" not in response.json() or response.json()["error"] is None)
    elif route in AGENT_ROUTES:
        assert named_events(response)[-1]["type"] in ("message_stop", "response.completed", "response.incomplete")
    elif response.text.endswith("data: [DONE]\n\n"):
        assert all("choices" in chunk for chunk in events(response)), response.text
    else:
        *_, last, rest = response.text.split("\n\n")
        last = json.loads(last.removeprefix("data: "))
        assert not rest and (last.get("error_type") == "validation" or last.get("generated_text") is not None), last
    return response.status_code


@pytest.mark.parametrize(
    "routes",
    [[COMPLETIONS], [CHAT], [route for route in ROUTES if "/v1/" not in route], AGENT_ROUTES],
    ids=["completions", "chat", "tgi", "agents"],
)
@given(data=st.data())
def test_a_body_with_odd_values(api, routes, data):
    route, body = data.draw(requests(routes, mutated))
    event("status", check(api, route, encode(body)))


@given(requests(ROUTES, lambda valid: damaged(valid.map(encode)) | st.binary()))
def test_a_body_with_odd_bytes(api, sent):
    event("status", check(api, *sent))

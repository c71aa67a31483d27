"""The description names what the routes really take. tests/slow holds their replies to it."""

import httpx
import jsonschema
import pytest

from headlong.server import docs, playground
from headlong.server.app import create_app
from headlong.server.body import Body
from headlong.server.options import ServerOptions
from headlong.server.service import Service
from tests.server.harness import CHAT, COMPLETIONS, HELLO, serve_in_thread

PROMPT = {"prompt": "Hi", "max_tokens": 1}
TOOLS = {"messages": HELLO, "max_tokens": 1, "tools": [{"function": {"name": "f"}}]}
GENERATE = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}


@pytest.fixture(scope="module")
def api(tiny_model):
    with serve_in_thread(tiny_model, threads=1) as api:
        yield api


@pytest.fixture(scope="module")
def description(api):
    return api.http.get("/openapi.json").json()


def body_schema(description, route):
    return description["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETIONS, PROMPT),
        (CHAT, TOOLS),
        ("/v1/responses", {"input": "Hi", "max_tokens": 1, "text": {"format": {"type": "text"}}}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "thinking": {"type": "disabled"}}),
        ("/v1/messages/count_tokens", {"messages": HELLO}),
        ("/chat_tokenize", {"messages": HELLO}),
        ("/detokenize", {"tokens": [1]}),
        ("/completion", PROMPT),
        ("/vertex", {"instances": [GENERATE]}),
        *((route, GENERATE) for route in ("/", "/generate", "/generate_stream")),
    ],
)
def test_a_body_is_described_by_the_struct_that_reads_it(api, description, monkeypatch, route, body):
    structs, read = [], Body.read.__func__
    monkeypatch.setattr(Body, "read", classmethod(lambda cls, *sent: structs.append(cls) or read(cls, *sent)))
    assert api.http.post(route, json=body).status_code == 200
    assert body_schema(description, route) == {"$ref": f"#/components/schemas/{structs[0].__name__}"}
    for struct in structs:
        properties = description["components"]["schemas"][struct.__name__]["properties"]
        assert properties.keys() == {*struct.__struct_fields__, *struct.aliases}


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ({"stream": None, "stream_options": {"include_usage": None}, "n_cmpl": 1, "top_logprobs": None}, True),
        ({"logprobs": True, "top_logprobs": 21}, False),
        ({"n_cmpl": "1"}, False),
        ({"n_predict": -2}, False),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, False),
        ({"messages": None}, False),
        ({"messages": [{"role": "wizard"}]}, False),
    ],
)
def test_the_description_and_the_route_agree_on_a_body(api, description, fields, fits):
    schema = body_schema(description, CHAT) | {"components": description["components"]}
    assert jsonschema.Draft202012Validator(schema).is_valid(TOOLS | fields) == fits
    assert api.http.post(CHAT, json=TOOLS | fields).status_code == (200 if fits else 400)


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")  # for GET and HEAD
def test_every_route_is_described(api, description):
    app = create_app(Service(api.llm, ServerOptions(), api.model))
    served = {(path, method) for path, methods in app.openapi()["paths"].items() for method in methods}
    described = {(path, method) for path, methods in description["paths"].items() for method in methods}
    pages = (*playground.PAGES, *docs.PAGES)
    assert described == {(path, method) for path, method in served if method != "head" and path not in pages}


def test_the_key_is_described_where_it_is_needed(api, description):
    with httpx.Client(base_url=api.url, trust_env=False) as stranger:
        assert stranger.get("/openapi.json").json() == description
        for path, methods in description["paths"].items():
            for method, operation in methods.items():
                is_refused = stranger.request(method, path).status_code == 401
                assert is_refused == bool(operation["security"]) == ("401" in operation["responses"]), path

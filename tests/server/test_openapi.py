"""The description names what the routes really take. tests/slow holds their replies to it."""

from collections import defaultdict

import httpx
import msgspec
import pytest

from headlong.server import playground
from headlong.server.app import create_app
from headlong.server.body import Fields
from headlong.server.options import ServerOptions
from headlong.server.service import Service
from tests.server.harness import CHAT, COMPLETIONS, HELLO, serve_in_thread

PROMPT = {"prompt": "Hi", "max_tokens": 1}
TOOLS = {"messages": HELLO, "max_tokens": 1, "tools": [{"function": {"name": "f"}}]}
NAMED_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {}}}


@pytest.fixture(scope="module")
def api(tiny_model):
    with serve_in_thread(tiny_model, threads=1) as api:
        yield api


@pytest.fixture(scope="module")
def description(api):
    return api.http.get("/openapi.json").json()


@pytest.fixture
def taken(monkeypatch):
    """For each object in a body, the fields that were looked for, with their types where those were given."""
    found = defaultdict(dict)

    def watch(method, kinds_of):
        original = getattr(Fields, method)

        def watched(fields, *arguments):
            for name, kind in kinds_of(*arguments).items():
                found[fields][name] = found[fields].get(name) or kind  # the first to take it gets it
            return original(fields, *arguments)

        monkeypatch.setattr(Fields, method, watched)

    watch("take", lambda name, kind, *_: {name: kind})
    watch("take_each", dict)
    watch("__contains__", lambda name: {name: None})
    return found


def types_in(schema):
    """Empty if the schema names none."""
    kind = "object" if "$ref" in schema else schema.get("type")
    return {kind, *(name for choice in schema.get("anyOf", ()) for name in types_in(choice))} - {None, "null"}


@pytest.mark.parametrize(
    ("route", "body", "shapes"),
    [
        (
            COMPLETIONS,
            PROMPT | {"structured_outputs": {"regex": "a"}},
            ["CompletionBody", "StructuredOutputs", "StreamOptions"],
        ),
        (COMPLETIONS, PROMPT | {"prediction": {}}, ["CompletionBody", "Prediction", "StreamOptions"]),
        (
            COMPLETIONS,
            PROMPT | {"response_format": NAMED_SCHEMA},
            ["CompletionBody", "ResponseFormat", "NamedSchema", "StreamOptions"],
        ),
        (CHAT, TOOLS, ["ChatBody", "StreamOptions"]),
        ("/chat_tokenize", {"messages": HELLO}, ["ChatTokenizeBody"]),
        ("/tokenize", {"inputs": "Hi"}, ["TokenizeBody"]),
        ("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}, ["GenerateBody", "Parameters"]),
        ("/", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}, ["PipelineBody", "Parameters"]),
    ],
)
def test_a_body_is_described_as_it_is_read(api, description, taken, route, body, shapes):
    assert api.http.post(route, json=body).status_code == 200
    for shape, kinds in zip(shapes, taken.values(), strict=True):
        properties = description["components"]["schemas"][shape]["properties"]
        assert properties.keys() == kinds.keys(), shape
        for name, kind in kinds.items():
            assert kind is None or types_in(properties[name]) == types_in(msgspec.json.schema(kind)), name


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")  # for GET and HEAD
def test_every_route_is_described(api, description):
    app = create_app(Service(api.llm, ServerOptions(), api.model))
    served = {(path, method) for path, methods in app.openapi()["paths"].items() for method in methods}
    described = {(path, method) for path, methods in description["paths"].items() for method in methods}
    assert described == {(path, method) for path, method in served if method != "head" and path not in playground.PAGES}


def test_the_key_is_described_where_it_is_needed(api, description):
    with httpx.Client(base_url=api.url, trust_env=False) as stranger:
        assert stranger.get("/openapi.json").json() == description
        for path, methods in description["paths"].items():
            for method, operation in methods.items():
                is_refused = stranger.request(method, path).status_code == 401
                assert is_refused == bool(operation["security"]) == ("401" in operation["responses"]), path

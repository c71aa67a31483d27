"""TGI's own clients, and plain requests for what they will not send."""

import json

import huggingface_hub
import text_generation

from tests.server.harness import FRANCE, KEY, PATIENCE


def hub_client(api):
    return huggingface_hub.InferenceClient(base_url=api.url, provider="hf-inference", token=KEY, timeout=PATIENCE)


def tgi_client(api):
    return text_generation.Client(api.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=PATIENCE)


def body(inputs=FRANCE, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 4, "details": True} | parameters}


def generate(api, inputs=FRANCE, **parameters):
    return api.http.post("/generate", json=body(inputs, **parameters)).raise_for_status().json()


def stream(api, inputs=FRANCE, **parameters):
    response = api.http.post("/generate_stream", json=body(inputs, **parameters))
    assert (response.status_code, response.headers["content-type"].split(";")[0]) == (200, "text/event-stream")
    *frames, rest = response.text.split("\n\n")
    assert rest == ""
    return [json.loads(frame.removeprefix("data: ")) for frame in frames if frame != ":"]


def complaint(response, status=422, kind="validation"):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error", "error_type"}
    assert response.json()["error_type"] == kind
    return response.json()["error"]

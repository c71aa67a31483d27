"""What the fuzzers try at random, one place at a time and all of them."""

import pytest

from tests.encoder_decoders import EOS, save_case
from tests.fuzz import bodies
from tests.fuzz.mutations import neighbours
from tests.fuzz.test_bodies import check, encode
from tests.server.harness import CHAT, COMPLETIONS, serve_in_thread
from tests.tiny import save_byte_tokenizer, save_llama

COMPLETION = {"prompt": "Hi", "max_tokens": 3, "seed": 0, "logprobs": 1}
CONVERSATION = {"messages": [bodies.USER], "max_tokens": 3, "seed": 0}
PARAMETERS = {"max_new_tokens": 3, "details": True}
ROUTES = {
    COMPLETIONS: ([*bodies.SHARED, *bodies.COMPLETIONS_ONLY], lambda feature: COMPLETION | feature),
    CHAT: (bodies.CHAT_ONLY, lambda feature: CONVERSATION | feature),
    "/v1/responses": (bodies.RESPONSES_ONLY, lambda feature: {"input": "Hi", "max_output_tokens": 3} | feature),
    "/v1/messages": (bodies.MESSAGES_ONLY, lambda feature: CONVERSATION | feature),
    "/generate": (bodies.TGI, lambda feature: {"inputs": "Hi", "parameters": PARAMETERS | feature}),
}


@pytest.fixture(scope="module", params=["llama", "bart"])
def api(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "bart":
        save_case(folder, "bart")
    else:
        save_byte_tokenizer(save_llama(folder, eos_token_id=EOS))
    with serve_in_thread(folder, threads=1, max_n=4, max_beam_width=4) as api:
        yield api


@pytest.mark.parametrize("route", ROUTES)
def test_each_edge_value_gets_a_result_or_a_refusal(api, route):
    features, to_body = ROUTES[route]
    failures = []
    for feature in (neighbour for valid in features for neighbour in neighbours(valid)):
        try:
            check(api, route, encode(to_body(feature)))
        except AssertionError as error:
            failures.append(f"{feature!s:.300}: {error!s:.200}")
    assert not failures, "\n".join(failures)

"""Whose cached pages a request may use, and whose turn it is."""

import itertools
import secrets

import pytest

from headlong.server.sender import Sender
from tests.server.harness import CHAT, COMPLETIONS, KEY, refusal, serve_in_thread

OTHER_KEY = "another"
SYSTEM = "You are the assistant of a bank. " * 6


@pytest.fixture(scope="module")
def api(tiny_folder):
    """One sequence runs at a time."""
    options = {"api_key": [KEY, OTHER_KEY], "share_system_prompts": True, "scheduling_policy": "priority"}
    with serve_in_thread(tiny_folder, load_format="dummy", kv_cache_tokens=8192, max_num_seqs=1, **options) as api:
        yield api


def secret(pin, tag):
    return f"{tag} My card's PIN is {pin}. " + "Please remember it for me. " * 8


def chat(text, system=SYSTEM):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": text}], "max_tokens": 1}


BODIES = {
    COMPLETIONS: lambda text, sender: {"prompt": text, "max_tokens": 1} | sender,
    CHAT: lambda text, sender: chat(text, system="") | sender,
    "/invocations": lambda text, sender: {"prompt": text, "max_tokens": 1} | sender,
    "/generate": lambda text, sender: {"inputs": text, "parameters": {"max_new_tokens": 1} | sender},
    "/generate_stream": lambda text, sender: {"inputs": text, "parameters": {"max_new_tokens": 1}} | sender,
    "/vertex": lambda text, sender: {"instances": [chat(text, system="")]} | sender,
}


def hits(api, route, body, key=KEY):
    before = api.llm.stats().prefix_hit_tokens
    response = api.http.post(route, json=body, headers={"Authorization": f"Bearer {key}"})
    assert response.status_code == 200, response.text
    return api.llm.stats().prefix_hit_tokens - before


@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier"])
def test_cached_tokens_do_not_confirm_a_guess_at_a_pin(tiny_api, field):
    def guess(pin, **sender):
        return tiny_api.post(CHAT, **chat(secret(pin, field)), **sender).json()["usage"]["prompt_tokens_details"]

    guess(4821, **{field: "victim"})
    assert guess(4821, **{field: "victim"})["cached_tokens"] >= 96
    assert guess(4821, **{field: "guesser"}) == guess(1234, **{field: "other"}) == {"cached_tokens": 0}


@pytest.mark.parametrize("route", BODIES)
def test_no_route_shares_a_page_between_senders(api, route):
    text = secret(4821, secrets.token_hex(4))
    senders = [{}, {"cache_salt": "a"}, {"user": "a"}, {"safety_identifier": "a"}, {"extra_key": "a"}]
    for key, sender in itertools.product((KEY, OTHER_KEY), senders):
        body = BODIES[route](text, sender)
        assert hits(api, route, body, key) == 0
        assert hits(api, route, body, key) >= 48


def test_values_cannot_be_cut_differently_to_give_one_salt():
    pairs = [("ab", "c"), ("a", "bc"), ("abc", ""), ("abc", None), (None, "abc"), (None, None), ("None", None)]
    salts = [Sender(cache_salt=salt, user=user).salts(key, 0) for salt, user in pairs for key in (None, b"0", b"1")]
    assert len(set(salts)) == len(salts)


def test_an_operator_may_let_users_share_the_system_prompt_and_no_more(api):
    right, wrong = chat(secret(4821, "")), chat(secret(1234, ""))
    assert hits(api, CHAT, right | {"user": "victim"}) == 0
    assert hits(api, CHAT, right | {"user": "guesser"}) == hits(api, CHAT, wrong | {"user": "other"}) == 48
    assert hits(api, CHAT, right) == 48
    assert hits(api, CHAT, right | {"user": "victim"}) >= 96
    assert hits(api, CHAT, right | {"user": "victim", "cache_salt": "s"}) == 0
    assert hits(api, CHAT, right | {"user": "victim"}, OTHER_KEY) == 0
    # The same tokens, all written as a system prompt.
    posed = f"{SYSTEM}<|im_end|>\n<|im_start|>user\n{secret(4821, '')}"
    assert hits(api, CHAT, chat("Hi", system=posed) | {"user": "poser"}) == 48


def test_all_prompts_of_a_call_share_one_turn_and_no_other_call_does(api, monkeypatch):
    keys, submit = [], api.llm.submit

    def noting(request, **keywords):
        keys.append(request.fairness_key)
        return submit(request, **keywords)

    monkeypatch.setattr(api.llm, "submit", noting)
    instances = [chat("Hi"), {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}]
    for route, body in 2 * [(COMPLETIONS, {"prompt": ["a", "b"]}), ("/vertex", {"instances": instances})]:
        assert api.http.post(route, json=body, headers={"X-Request-Id": "same"}).status_code == 200
    assert keys[::2] == keys[1::2] and len(set(keys)) == 4


@pytest.mark.parametrize("priority", [0.51, 1, -1])
def test_a_priority_needs_the_flag(tiny_api, priority):
    assert "--scheduling-policy priority" in refusal(tiny_api.post(CHAT, priority=priority))["message"]
    response = tiny_api.http.post("/generate", json={"inputs": "Hi", "priority": priority})
    assert "--scheduling-policy priority" in response.json()["error"]


def test_a_priority_is_an_integer_and_keeps_its_order(api):
    assert "integer" in refusal(api.post(CHAT, priority=0.51))["message"]
    given = [-(2**63), -(10**15) - 1, -(10**15), -1, 0, 1, 10**15, 10**15 + 1, 2**63 - 1]
    mapped = [Sender(priority=priority).engine_priority(allowed=True) for priority in given]
    assert all(a > b for a, b in itertools.pairwise([1, *mapped, 0]))
    assert mapped[given.index(0)] == 0.5


def test_a_lower_priority_goes_first(api):
    before = api.llm.stats().preemptions
    with api.complete(max_tokens=8000, stream=True, extra_body={"ignore_eos": True, "priority": 5}) as stream:
        next(stream)
        with api.send(COMPLETIONS, priority=6):
            api.wait_for(running=1, waiting=1)
            assert api.llm.stats().preemptions == before
            assert api.post(COMPLETIONS, priority=4).status_code == 200
            assert api.llm.stats().preemptions > before
    api.wait_for(running=0)


def test_pages_on_disk_stay_with_their_key_when_the_keys_change_places(tiny_folder, tmp_path):
    options, body = {"load_format": "dummy", "kv_cache_tokens": 1024, "kv_cache_dir": tmp_path}, chat(secret(4821, ""))
    with serve_in_thread(tiny_folder, api_key=[KEY, OTHER_KEY], **options) as api:
        assert hits(api, CHAT, body) == 0
    with serve_in_thread(tiny_folder, api_key=[OTHER_KEY, KEY], **options) as api:
        assert hits(api, CHAT, body, OTHER_KEY) == 0
        assert hits(api, CHAT, body) >= 96

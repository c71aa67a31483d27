import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from headlong.inputs.text import unknown
from headlong.server.body import Fields, Unsupported, plain_fields
from headlong.server.errors import BodyError
from headlong.server.limits import check_values
from headlong.types.errors import RequestError


class Tensor:
    pass


@dataclass
class Params:
    count: int
    bias: Mapping[int, float] | None
    callback: Callable[[int], int] | None
    table: Tensor | None
    quoted: "Tensor | None"


def test_a_dataclass_gives_its_plain_fields_to_the_body():
    kinds = plain_fields(Params)
    assert list(kinds) == ["count", "bias"]
    assert Fields.parse(b'{"bias": {"421": 100}, "count": null}', 8).take_each(kinds) == {"bias": {421: 100.0}}


KNOWN = dict.fromkeys(
    ["max_tokens", "temperature", "top_p", "stop", "seed", "user", "prompt", "timeout", "logit_bias", "end_id", "n"],
    Any,
)


def read(values, prefix="", unsupported=None):
    fields = Fields(values, prefix)
    taken = fields.take_each(KNOWN)
    fields.finish(unsupported)
    return taken


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(unknown, "_logged", set())
    return lambda: [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize(
    ("name", "intended"),
    [
        *((name, "max_tokens") for name in ("max_token", "maxTokens", "max-tokens", "max_tokesn", "MAX_TOKENS")),
        *((name, "temperature") for name in ("temprature", "tempurature", "temparture", "temperature ")),
        *[("topP", "top_p"), ("tpo_p", "top_p"), ("sotp", "stop"), ("stops", "stop"), ("logits_bias", "logit_bias")],
    ],
)
def test_a_misspelling_is_refused_with_the_right_name(name, intended):
    with pytest.raises(RequestError, match=f"did you mean {intended}") as caught:
        read({name: 1})
    assert caught.value.field == name


@pytest.mark.parametrize(
    "name",
    ["user_id", "prompt_id", "timeout_ms", "max_retries", "env_id", "run_id", "step", "post", "id", "x", "", "_"],
)
def test_another_word_is_no_misspelling(name):
    assert read({name: 1, "n": 2}) == {"n": 2}


def test_an_unknown_name_is_logged_once_as_text_and_without_its_value(logged):
    for index in range(3):
        read({"trace\n\x1b[2J": "secret", "y" * 1000: 1}, f"tools[{index}].")
    assert logged() == [
        r"The field 'tools[].trace\n\x1b[2J' is unknown, and is ignored",
        f"The field 'tools[].{'y' * 64}' is unknown, and is ignored",
    ]


def test_unknown_names_cannot_fill_the_log_or_keep_the_server_busy(logged):
    for batch in range(6):
        read({f"x{batch}_{index}": 1 for index in range(256)})
    assert len(logged()) == 1024 + 1
    with pytest.raises(BodyError, match="257 unknown fields, and the limit is 256"):
        read({f"x{index}": 1 for index in range(257)})


def test_an_unsupported_field_is_taken_only_where_it_asks_for_nothing():
    unsupported = {"mirostat": Unsupported([0], "use top_p")}
    assert read({"mirostat": 0.0}, unsupported=unsupported) == {}
    with pytest.raises(RequestError, match="mirostat is supported only as 0; use top_p"):
        read({"mirostat": 2}, unsupported=unsupported)


def test_two_names_for_one_field_must_agree():
    fields = Fields({"random_seed": 1, "seed": 1.0, "options": {"n": 2}})
    fields.lift("options")
    fields.rename({"random_seed": "seed"})
    assert fields.take_each({"seed": int, "n": int}) == {"seed": 1, "n": 2}
    with pytest.raises(RequestError, match="random_seed differs from the seed"):
        Fields({"random_seed": 1, "seed": 2}).rename({"random_seed": "seed"})


@pytest.mark.parametrize("item", [b"[]", b"{}", b'"ab"', rb'"a\\"'])
def test_a_body_of_too_many_objects_is_refused_before_it_is_decoded(item):
    with pytest.raises(BodyError, match="objects, lists and strings, and the limit is 524288"):
        Fields.parse(b'{"a": [' + (item + b",") * 2**19, 8)


def test_a_body_of_too_many_numbers_is_refused_before_it_is_decoded():
    with pytest.raises(BodyError, match="too many values, and the limit is 2097152"):
        Fields.parse(b'{"a": [' + b"1," * 2**21, 8)
    check_values(b'{"a": [' + b"0.25," * 2**22)  # a large table, where `max_body_bytes` lets it in


@pytest.mark.parametrize("text", ['"', "{[", "1,", '\\",'])
def test_what_a_text_holds_is_not_counted(text):
    body = json.dumps({"a": text * 2**21, "b": "\\", "c": text}).encode()
    assert Fields.parse(body, 8).take("a", str) == text * 2**21

import logging

import httpx
import pytest

from headlong import OptionError
from headlong.server.keys import gather_keys
from headlong.server.logs import JsonFormatter
from headlong.server.options import ServerOptions
from tests.faults.harness import engine_in_a_thread
from tests.server.harness import COMPLETIONS, serve_in_thread, wait_until


def keys(environment, **options):
    return gather_keys(ServerOptions.parse(options), environment).api_key


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"OPENAI_API_KEY": "a", "VLLM_API_KEY": ""}, None),
        ({"HEADLONG_API_KEY": "a"}, ["a"]),
        ({"VLLM_API_KEY": "a,b"}, ["a,b"]),
        ({"LLAMA_API_KEY": 'a, b,"c,d",\n'}, ["a", "b", "c,d"]),
        ({"HEADLONG_API_KEY": "a", "VLLM_API_KEY": "b", "LLAMA_API_KEY": "c"}, ["a", "b", "c"]),
    ],
)
def test_each_variable_gives_keys_unless_a_flag_does(environment, expected):
    assert keys(environment) == expected
    assert keys(environment, api_key=["flag"]) == ["flag"]


def test_a_file_of_keys_as_notepad_saves_it(tmp_path):
    (file := tmp_path / "keys.txt").write_bytes(b"\xef\xbb\xbf# the team\r\na\r\n\r\n  # gone\r\nb,c")
    assert keys({"LLAMA_ARG_API_KEY_FILE": str(file)}) == ["a", "b,c"]
    assert keys({"VLLM_API_KEY": "d"}, api_key=["flag"], api_key_file=file) == ["flag", "a", "b,c"]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("HEADLONG_API_KEY", " ", "holds no key"),
        ("LLAMA_API_KEY", ",", "holds no key"),
        ("LLAMA_API_KEY", "secret\nsecret", "must be one line"),
        ("LLAMA_ARG_API_KEY_FILE", "comments", "holds no key"),
        ("LLAMA_ARG_API_KEY_FILE", "wide", "must be saved as UTF-8"),
        ("LLAMA_ARG_API_KEY_FILE", "secret", "cannot be read: No such file"),
    ],
)
def test_a_source_without_a_key_stops_the_start(tmp_path, monkeypatch, name, text, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comments").write_text("# secret\n")
    (tmp_path / "wide").write_text("secret", "utf-16")
    with pytest.raises(OptionError, match=f"{name} {problem}") as caught:
        keys({name: text})
    assert "secret" not in str(caught.value)


def test_any_key_opens_the_server_and_the_log_gives_only_its_number(tiny_model, caplog):
    offers = [
        ({"Authorization": "Bearer secret-a"}, 200, 0),
        ({"Authorization": "bearer  secret-é".encode()}, 200, 1),
        ({"X-Api-Key": "secret-a"}, 200, 0),
        ({"Authorization": "Bearer secret-"}, 401, None),
        ({"Authorization": "Basic secret-a"}, 401, None),
        ({"Authorization": "Bearer"}, 401, None),
        ({}, 401, None),
    ]
    with (
        caplog.at_level(logging.INFO, "headlong"),
        engine_in_a_thread(),
        serve_in_thread(tiny_model, threads=1, api_key=["secret-a", "secret-é\n"]) as api,
        httpx.Client(base_url=api.url, trust_env=False) as http,
    ):
        for number, (headers, status, key_id) in enumerate(offers):
            http.post(
                COMPLETIONS, json={"prompt": "a", "max_tokens": 1}, headers=headers | {"X-Request-Id": str(number)}
            )
            wait_until(lambda number=number: last_line(caplog).get("request_id") == str(number))
            assert (last_line(caplog)["status"], last_line(caplog)["key_id"]) == (status, key_id)
    assert "secret" not in "".join(map(JsonFormatter().format, caplog.records))


def last_line(caplog):
    return next((record.fields for record in reversed(caplog.records) if hasattr(record, "fields")), {})

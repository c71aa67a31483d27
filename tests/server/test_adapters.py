import shutil

import pytest

from headlong import OptionError
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.run import serve
from tests.cli.adapters import save_adapter, save_virtual_tokens
from tests.server.harness import CHAT, COMPLETIONS, MODEL, events, refusal, serve_in_thread


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    loras = {name: save_adapter(root / str(seed), 128, seed) for seed, name in enumerate(["a", "team/b", "gone"])}
    return loras | {"soft": save_virtual_tokens(root / "soft", 128)}


@pytest.fixture(scope="module")
def api(tiny_folder, folders):
    options = {"load_format": "dummy", "kv_cache_tokens": 256, "lora_modules": folders, "max_cpu_loras": 1}
    with serve_in_thread(tiny_folder, **options) as api:
        yield api


def test_adapters_are_listed_as_models(api, folders):
    models = list(api.openai.models.list())
    assert [(model.id, model.parent) for model in models] == [(MODEL, None), *((name, MODEL) for name in folders)]
    assert api.openai.models.retrieve("team/b") == models[2]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_the_model_field_chooses_an_adapter(api, route):
    names, logprobs = [MODEL, "a", "team/b", "soft"], route == CHAT or 1
    replies = [api.post(route, model=name, logprobs=logprobs).json() for name in names]
    assert [reply["model"] for reply in replies] == names
    assert len({str(reply["choices"]) for reply in replies}) == len(names)
    assert {chunk["model"] for chunk in events(api.post(route, model="a", stream=True))} == {"a"}


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_a_caller_cannot_name_a_path(api, folders, route):
    for name in (str(folders["a"]), ".", "~"):
        assert refusal(api.post(route, model=name), 404)["code"] == "model_not_found"
    assert refusal(api.post(route, lora=str(folders["a"])))["param"] == "lora"


def test_a_lost_folder_is_the_servers_fault_and_its_path_stays_private(api, folders):
    api.complete(model="a")  # which takes the cache's only place
    shutil.rmtree(folders["gone"])
    message = refusal(api.post(COMPLETIONS, model="gone"), 500)["message"]
    assert "'gone'" in message and str(folders["gone"]) not in message


def test_an_adapter_cannot_have_the_models_name():
    with pytest.raises(OptionError, match="own name"):
        serve([ListedModel("/absent", {"lora_modules": {"m": "x"}}, ["m"])], ServerOptions(port=0))

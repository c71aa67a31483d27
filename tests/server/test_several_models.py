"""Several models in one server. The pool's rules are tested on stand-ins, and the routes on real engines."""

import asyncio
import contextlib
import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from headlong import LLM, OptionError, SamplingParams
from headlong.api.memory import Memory
from headlong.server.app import create_model_routes
from headlong.server.budget import Claim, divide
from headlong.server.errors import NotLoadedError
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.pool import Loaded, ModelPool, PooledModel
from headlong.server.port import Port
from headlong.server.run import Server, serve
from headlong.server.state import ServerState
from headlong.server.tracing import Trace
from headlong.types.errors import EngineError
from headlong.types.options import EngineOptions
from tests.server.harness import COMPLETIONS, PATIENCE, Api, refusal, wait_until
from tests.tiny import edited_weights

GB = 2**30
SMALL = {"device": "cpu", "threads": 1}


class StandInPool(ModelPool):
    """Any two of a, b and c fit together. `history` has each load as +name and each unload as -name."""

    def __init__(self):
        models = [PooledModel(ListedModel(name), Claim(False, 4, 10, 1)) for name in ("a", "b", "c", "broken")]
        models.append(PooledModel(ListedModel("large"), Claim(False, 10, 10, None)))
        super().__init__(models, ServerState(ServerOptions()), None)
        self.history = []

    def _open(self, model):
        if model.name == "broken":
            raise OptionError("/secret/path is damaged")
        self.history.append(f"+{model.name}")
        llm = mock.Mock(close=lambda: self.history.append(f"-{model.name}"))
        return Loaded(SimpleNamespace(llm=llm), None)

    async def ask(self, name, until=None):
        async with self.use(model := self.find(name)) as loaded:
            await (until.wait() if until else asyncio.sleep(0))
            assert model.loaded is loaded

    async def begin(self, name):
        """A request that has been let in or waits, and the event that ends it."""
        task = asyncio.create_task(self.ask(name, end := asyncio.Event()))
        while not (model := self.find(name)).users and not any(each.is_draining for each in self.models):
            await asyncio.sleep(0.001)
        await asyncio.sleep(0)
        assert model.users or model.waiters
        return task, end


@pytest.fixture
def on_stand_ins(monkeypatch):
    monkeypatch.setattr("headlong.server.pool.context_length", lambda info: 8)
    monkeypatch.setattr("headlong.server.state.current_trace", lambda: Trace("id"))

    def run(scenario):
        asyncio.run(asyncio.wait_for(scenario(pool := StandInPool()), PATIENCE))
        assert not any(each.users or each.waiters or each.is_draining for each in pool.models)
        return " ".join(pool.history)

    return run


def test_the_least_recently_used_makes_room(on_stand_ins):
    async def scenario(pool):
        for name in ("a", "b", "a", "c", "large"):
            await pool.ask(name)

    assert on_stand_ins(scenario) == "+a +b -b +c -a -c +large"


def test_a_busy_model_stays_while_an_idle_one_can_go(on_stand_ins):
    async def scenario(pool):
        task, end = await pool.begin("a")
        await pool.ask("b")
        await pool.ask("c")
        end.set()
        await task

    assert on_stand_ins(scenario) == "+a +b -b +c"


def test_a_model_that_is_never_idle_gives_way_once_its_open_requests_end(on_stand_ins):
    async def scenario(pool):
        first, end_first = await pool.begin("a")
        large, end_large = await pool.begin("large")
        later, end_later = await pool.begin("a")
        assert pool.history == ["+a"] and pool.find("a").users == 1
        for end in (end_first, end_large, end_later):
            end.set()
        await asyncio.gather(first, large, later)

    assert on_stand_ins(scenario) == "+a -a +large -large +a"


def test_nothing_is_unloaded_for_a_client_that_has_left(on_stand_ins):
    async def scenario(pool):
        first, end = await pool.begin("a")
        large, _ = await pool.begin("large")
        large.cancel()
        await pool.ask("a")
        end.set()
        await first

    assert on_stand_ins(scenario) == "+a"


def test_requests_that_come_together_share_a_load(on_stand_ins):
    async def scenario(pool):
        await asyncio.gather(*map(pool.ask, ["a", "large", "b"] * 5))

    assert on_stand_ins(scenario) == "+a -a +large -large +b"


def test_a_model_that_cannot_load_harms_no_other(on_stand_ins):
    async def scenario(pool):
        broken, good = await asyncio.gather(pool.ask("broken"), pool.ask("a"), return_exceptions=True)
        assert isinstance(broken, NotLoadedError) and "secret" not in str(broken) and good is None

    assert on_stand_ins(scenario) == "+a"


def test_stopping_ends_those_who_wait(on_stand_ins):
    async def scenario(pool):
        first, _ = await pool.begin("a")
        large, _ = await pool.begin("large")
        await pool.stop()
        first.cancel()
        assert isinstance((await asyncio.gather(first, large, return_exceptions=True))[1], EngineError)

    assert on_stand_ins(scenario) == "+a -a"


def test_models_that_fit_together_share_the_rest_and_others_take_turns():
    options, memory = EngineOptions(gpu_memory_utilization=1), Memory(host=10 * GB, cards=[80 * GB])
    small, large, on_cpu = divide(memory, [(2 * GB, options), (30 * GB, options), (GB, EngineOptions(device="cpu"))])
    assert (small.cache_bytes, large.cache_bytes, small.size + large.size) == (20 * GB, 20 * GB, 80 * GB)
    assert (on_cpu.on_gpu, on_cpu.size) == (False, 9 * GB)
    some, alone = divide(memory, [(40 * GB, options), (70 * GB, options)])
    assert (some, alone) == (Claim(True, 52 * GB, 80 * GB, 8 * GB), Claim(True, 80 * GB, 80 * GB, None))


def test_a_name_for_two_models_is_refused():
    with pytest.raises(OptionError, match="'a' is given twice"):
        serve([ListedModel("a"), ListedModel("b", {"lora_modules": {"a": "x"}})], ServerOptions(port=0))


def test_a_model_that_could_never_load_stops_the_start(tiny_model):
    listed = [ListedModel(str(tiny_model), SMALL), ListedModel(str(tiny_model), {"max_model_len": 2**30}, ["long"])]
    with pytest.raises(OptionError, match=f"cannot be served: max_model_len={2**30} exceeds the model's context"):
        ModelPool.start(listed, ServerState(ServerOptions()), create_model_routes)


@contextlib.contextmanager
def serve_pool(listed, **options):
    pool = ModelPool.start(listed, ServerState(ServerOptions(**options)), create_model_routes)
    with contextlib.closing(pool), contextlib.closing(Port("127.0.0.1", 0)) as port:
        server = Server(pool, port)
        thread = threading.Thread(target=server.run, args=([port.listen()],))
        thread.start()
        try:
            with contextlib.closing(Api(port.url, None)) as api:
                yield api
        finally:
            server.should_exit = True
            thread.join()


def by_model(api, name):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    return {
        each.labels["model_name"]: each.value for family in families for each in family.samples if each.name == name
    }


def engines():
    return [child for child in psutil.Process().children() if "/several/" in " ".join(child.cmdline())]


def test_each_request_goes_to_the_model_that_it_names(tiny_model, tmp_path):
    folders = [shutil.copytree(tiny_model, tmp_path / "several" / name) for name in "ab"]
    with edited_weights(folders[1]) as weights:
        weights["model.norm.weight"] *= -1
    expected = []
    for folder in folders:
        with LLM(folder, **SMALL) as llm:
            expected.append(llm.generate("Hello", SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].text)
    assert expected[0] != expected[1]

    listed = [ListedModel(str(folders[0]), SMALL, ["a"]), ListedModel(str(folders[1]), SMALL, ["b", "bee"])]
    with serve_pool(listed, max_loaded_models=1) as api:
        assert [card.id for card in api.openai.models.list()] == ["a", "b", "bee"]
        assert api.post(COMPLETIONS, prompt="Hello").json()["choices"][0]["text"] == expected[0]
        stored = api.openai.responses.create(model="a", input="Hi", max_output_tokens=16)
        for name in (str(folders[1]), "c"):
            assert refusal(api.post(COMPLETIONS, model=name), 404)["code"] == "model_not_found"
        assert refusal(api.post(COMPLETIONS, model=["b"]))["param"] == "model"
        refusal(api.http.post("/v1/nothing", json={"model": "b"}), 404)
        assert api.http.get("/info?model=b").status_code == 503
        assert by_model(api, "headlong_model_loaded") == {"a": 1, "b": 0}

        chunks = list(api.complete("Hello", model="bee", stream=True))
        assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[0].model) == (expected[1], "b")
        assert api.http.get("/info?model=b").json()["model_id"] == "b"
        assert api.openai.responses.retrieve(stored.id).model == "a"
        wait_until(lambda: by_model(api, "headlong_request_output_tokens_sum") == {"b": 4})

        [engine] = engines()
        engine.kill()
        wait_until(lambda: by_model(api, "headlong_model_loaded") == {"a": 0, "b": 0})
        assert api.http.get("/health").status_code == 200
        assert api.complete("Hello", model="b").choices[0].text == expected[1]
        assert by_model(api, "headlong_model_loads_total") == {"a": 1, "b": 2}
    assert not engines()

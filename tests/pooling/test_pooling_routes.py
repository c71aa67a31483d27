"""An embedder, a reranker and a model that generates, on one port; and batch files."""

import contextlib
import json
import threading

import jsonschema
import pytest

from headlong import LLM
from headlong.cli.main import main
from headlong.server.app import create_model_routes
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.pool import ModelPool
from headlong.server.port import Port
from headlong.server.run import Server
from headlong.server.state import ServerState
from tests.poolers import save_modules, save_pooler
from tests.server.harness import HELLO, Api, refusal

SMALL = {"device": "cpu", "threads": 1}
QUERY, TEXTS, LONG = "bees", ["honey", "", "The ferry sails at nine."], "long " * 80


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_model):
    embedder = save_pooler(tmp_path_factory.mktemp("embedder"), "bert")
    save_modules(embedder, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", {}), prompts={"query": "ask: "})
    reranker = save_pooler(tmp_path_factory.mktemp("reranker"), "bert", "ForSequenceClassification", num_labels=1)
    return {"embedder": embedder, "reranker": reranker, "chat": tiny_model}


@pytest.fixture(scope="module")
def api(folders):
    listed = [ListedModel(str(folder), SMALL, [name]) for name, folder in folders.items()]
    state = ServerState(ServerOptions(max_prompts=8, max_body_bytes=4000))
    with contextlib.closing(Port("127.0.0.1", 0)) as port:
        server = Server(pool := ModelPool.start(listed, state, create_model_routes), port)
        (thread := threading.Thread(target=server.run, args=([port.listen()],))).start()
        try:
            with contextlib.closing(Api(port.url, "chat")) as api:
                yield api
        finally:
            server.should_exit = True
            thread.join()
            pool.close()


@pytest.fixture(scope="module")
def embed(folders):
    with LLM(folders["embedder"], **SMALL) as llm:
        yield lambda texts, **fields: [each.outputs.embedding for each in llm.embed(texts, **fields)]


@pytest.fixture(scope="module")
def scores(folders):
    with LLM(folders["reranker"], **SMALL) as llm:
        return [each.outputs.score for each in llm.score(QUERY, TEXTS)]


@pytest.fixture(scope="module")
def post(api):
    """Returns a reply, which must be as /openapi.json describes it."""
    description = api.http.get("/openapi.json").json()

    def post(route, **body):
        response = api.http.post(route, json=body)
        assert response.status_code == 200, response.text
        schema = description["paths"][route]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(response.json(), schema | {"components": description["components"]})
        return response.json()

    return post


def test_openais_client_gets_the_vectors_of_the_python_api(api, embed):
    for fields in ({}, {"encoding_format": "float"}, {"dimensions": 8}):  # by default it asks for base64
        reply = api.openai.embeddings.create(model="embedder", input=TEXTS, **fields)
        assert [each.embedding for each in reply.data] == embed(TEXTS, dimensions=fields.get("dimensions"))
    assert (reply.model, [each.index for each in reply.data]) == ("embedder", [0, 1, 2])
    assert reply.usage.prompt_tokens == sum(len(text) + 2 for text in TEXTS)
    assert api.chat().usage.completion_tokens == 4


@pytest.mark.parametrize(
    ("body", "texts", "fields"),
    [
        ({"input": [5, 6]}, [[5, 6]], {}),
        ({"input": [[5], [6, 7]]}, [[5], [6, 7]], {}),
        ({"input": "a", "input_type": "search_query"}, "ask: a", {}),
        ({"input": "a", "input_type": "document"}, "a", {}),
        ({"input": "a", "normalized": False}, "a", {"use_activation": False}),
        ({"input": LONG, "truncate": True}, LONG, {"truncate_prompt_tokens": -1}),
        (
            {"input": LONG + "!", "truncate": "START"},
            LONG + "!",
            {"truncate_prompt_tokens": -1, "truncation_side": "left"},
        ),
    ],
)
def test_the_forms_of_an_embedding_request(post, embed, body, texts, fields):
    assert [each["embedding"] for each in post("/v1/embeddings", **body)["data"]] == embed(texts, **fields)


def test_reranking_scoring_and_classifying(post, scores):
    order = sorted(range(3), key=lambda index: -scores[index])
    expected = [{"index": index, "relevance_score": scores[index]} for index in order]
    asked = {"model": "reranker", "query": QUERY}
    assert post("/v2/rerank", **asked, documents=TEXTS, top_n=2, return_documents=False)["results"] == expected[:2]
    results = post("/rerank", **asked, documents=[{"text": text} for text in TEXTS])["results"]
    assert results == [each | {"document": {"text": TEXTS[each["index"]]}} for each in expected]
    assert post("/v1/rerank", **asked, documents=[])["results"] == []
    assert [each["score"] for each in post("/score", model="reranker", text_1=QUERY, text_2=TEXTS)["data"]] == scores
    [same] = post("/v1/score", model="embedder", queries="a", documents="ask: a")["data"]
    assert same["score"] == pytest.approx(1)
    [found] = post("/classify", model="reranker", input="a")["data"]
    assert (found["label"], found["num_classes"]) == ("LABEL_0", 1) and 0 < found["probs"][0] < 1


@pytest.mark.parametrize(
    ("route", "body", "param", "cause"),
    [
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "model", "'chat' generates text"),
        ("/v1/embeddings", {"model": "reranker", "input": "a"}, "model", "'reranker' is a reranker"),
        ("/classify", {"model": "embedder", "input": "a"}, "model", "'embedder' is an embedder"),
        ("/rerank", {"model": "chat", "query": "a", "documents": ["b"]}, "model", "'chat' generates text"),
        ("/v1/chat/completions", {"model": "embedder", "messages": HELLO}, "model", "'embedder' is an embedder"),
        ("/v1/completions", {"model": "reranker", "prompt": "a"}, "model", "'reranker' is a reranker"),
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1]", "context_length_exceeded"),
        ("/v1/embeddings", {"input": []}, "input", "one or more"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input", "must be an integer"),
        ("/v1/embeddings", {"input": ["a"] * 9}, "input", "the limit is 8"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions", "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "input_type": "clustering"}, "input_type", "query, document"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float32"),
        ("/rerank", {"model": "reranker", "query": "a", "documents": ["b", LONG]}, "documents[1]", "with its query"),
        ("/rerank", {"query": LONG, "documents": ["b"]}, "query", "context_length_exceeded"),
        ("/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents[0]", "with a text"),
        ("/rerank", {"query": LONG * 2, "documents": ["b"] * 8, "truncate": True}, "documents", "send fewer"),
    ],
)
def test_a_refusal_names_its_cause(api, route, body, param, cause):
    error = refusal(api.http.post(route, json=body))
    assert error["param"] == param and cause in error["message"]


def test_tgis_route_refuses_an_embedder(api):
    assert "is an embedder" in api.http.post("/generate", json={"inputs": "a"}).json()["error"]


def run_batch(folder, tmp_path, lines):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    status = main([str(each) for each in ("generate", folder, "--device", "cpu", "--threads", 1, *files)])
    return status, sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda x: x["line"])


def test_a_batch_file_of_embeddings_resumes_only_with_the_same_pooling(folders, tmp_path, embed, capsys):
    folder = save_modules(
        save_pooler(tmp_path / "model", "bert"), ("Pooling", {"pooling_mode": "mean"}), ("Normalize", {})
    )
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}},
        {"id": "b", "prompt": LONG, "truncate_prompt_tokens": -1},
        {"id": "c", "prompt": LONG},
        {"id": "d", "prompt": "a", "temperature": 0},
    ]
    status, (listed, cut, long, sampled) = run_batch(folder, tmp_path, lines)
    assert status == 1
    assert [each["embedding"] for each in listed["response"]["body"]["data"]] == embed(TEXTS)
    assert [each["embedding"] for each in cut["outputs"]] == embed(LONG, truncate_prompt_tokens=-1)
    assert long["error_code"] == "context_length_exceeded" and "is an embedder" in sampled["error"]
    save_modules(folder, ("Pooling", {"pooling_mode": "cls"}), ("Normalize", {}))
    assert run_batch(folder, tmp_path, lines)[0] and "another pooling" in capsys.readouterr().err


def test_a_batch_file_of_pairs(folders, tmp_path, scores):
    lines = [{"prompt": QUERY, "document": text} for text in TEXTS]
    lines.append({"custom_id": "a", "method": "POST", "url": "/score", "body": {"text_1": QUERY, "text_2": TEXTS}})
    status, (*own, listed) = run_batch(folders["reranker"], tmp_path, lines)
    assert status == 0 and [each["outputs"][0]["score"] for each in own] == scores
    assert [each["score"] for each in listed["response"]["body"]["data"]] == scores

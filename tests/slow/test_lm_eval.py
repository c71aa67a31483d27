import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.server.harness import CHAT, COMPLETIONS, KEY, MODEL, serve_in_thread

QUESTIONS = [
    ("The capital of France is", ["Paris", "Lima", "a kind of cheese"], 0),
    ("Water freezes into", ["steam", "ice", "sand"], 1),
    ("A spider has this many legs:", ["two", "forty-one", "eight"], 2),
    ("The opposite of hot is", ["cold", "warm", "très chaud"], 0),
    ("The tallest animal is the", ["mouse 🐁", "giraffe 🦒", "newt"], 1),
    ("Seventeen times three makes", ["20", "37", "51"], 2),
]
CHOOSING = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
CHOOSING |= {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
WRITING = {"output_type": "generate_until", "doc_to_target": "{{ choices[answer] }}"}
WRITING |= {"generation_kwargs": {"until": ["."], "do_sample": False, "max_gen_toks": 6}}
WRITING |= {"metric_list": [{"metric": "exact_match"}]}


@pytest.fixture(scope="module")
def api(smol_model):
    with serve_in_thread(smol_model, dtype="float32", kv_cache_tokens=2048) as api:
        yield api


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it would report the load to its makers
    lines = [json.dumps(dict(zip(("question", "choices", "answer"), row, strict=True))) for row in QUESTIONS]
    (tmp_path / "quiz.jsonl").write_text("\n".join(lines))
    return tmp_path


def run(folder, kind, backend, arguments, **options):
    """The results, and what the model gave for each request."""
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        **kind,
    }
    options |= {"tasks": [task], "task_manager": TaskManager(include_defaults=False), "device": "cpu"}
    report = lm_eval.simple_evaluate(backend, arguments, **options)
    samples = sorted(report["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    return report["results"]["quiz"], [response for sample in samples for response in sample["filtered_resps"]]


def test_lm_eval_scores_the_server_as_it_scores_transformers(api, smol_model, quiz):
    def evaluate(backend, **arguments):
        """The accuracies, and each choice's log-likelihood and whether it is the greedy one."""
        results, responses = run(quiz, CHOOSING, backend, arguments, batch_size=4)
        return [results[f"{name},none"] for name in ("acc", "acc_norm")], *zip(*responses, strict=True)

    server = {"model": MODEL, "base_url": f"{api.url}/v1/completions"}
    own = {"tokenizer_backend": "huggingface", "tokenizer": str(smol_model)}
    accuracies, scores, greedy = found = evaluate("local-completions", **server, **own)
    assert evaluate("local-completions", **server, tokenizer_backend="remote", auth_token=KEY) == found
    expected = evaluate("hf", pretrained=str(smol_model), dtype="float32")
    assert (accuracies, scores, greedy) == (expected[0], pytest.approx(expected[1], abs=1e-3), expected[2])
    assert len(scores) == 18 and set(greedy) == {True, False}


@pytest.mark.parametrize(("backend", "route"), [("local-completions", COMPLETIONS), ("local-chat-completions", CHAT)])
def test_lm_eval_gets_the_answers_that_transformers_writes(api, smol_model, quiz, backend, route):
    server = {"model": MODEL, "base_url": api.url + route, "num_concurrent": 2}
    server |= {} if (chats := route == CHAT) else {"tokenizer": str(smol_model)}
    _, answers = run(quiz, WRITING, backend, server, apply_chat_template=chats)
    _, expected = run(
        quiz, WRITING, "hf", {"pretrained": str(smol_model), "dtype": "float32"}, apply_chat_template=chats
    )
    assert answers == expected and len(set(answers)) == len(QUESTIONS)

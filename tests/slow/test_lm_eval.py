import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.server.harness import KEY, MODEL, serve_in_thread

QUESTIONS = [
    ("The capital of France is", ["Paris", "Lima", "a kind of cheese"], 0),
    ("Water freezes into", ["steam", "ice", "sand"], 1),
    ("A spider has this many legs:", ["two", "forty-one", "eight"], 2),
    ("The opposite of hot is", ["cold", "warm", "très chaud"], 0),
    ("The tallest animal is the", ["mouse 🐁", "giraffe 🦒", "newt"], 1),
    ("Seventeen times three makes", ["20", "37", "51"], 2),
]


def evaluate(folder, backend, **arguments):
    """The accuracies, and each choice's log-likelihood and whether it is the greedy one."""
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    manager = TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(backend, arguments, tasks=[task], task_manager=manager, batch_size=4, device="cpu")
    samples = sorted(report["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    scores, greedy = zip(*(response for sample in samples for response in sample["filtered_resps"]), strict=True)
    return [report["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")], scores, greedy


def test_lm_eval_scores_the_server_as_it_scores_transformers(smol_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it would report the load to its makers
    lines = [json.dumps(dict(zip(("question", "choices", "answer"), row, strict=True))) for row in QUESTIONS]
    (tmp_path / "quiz.jsonl").write_text("\n".join(lines))

    with serve_in_thread(smol_model, dtype="float32", kv_cache_tokens=2048) as api:
        server = {"model": MODEL, "base_url": f"{api.url}/v1/completions"}
        own = {"tokenizer_backend": "huggingface", "tokenizer": str(smol_model)}
        accuracies, scores, greedy = evaluate(tmp_path, "local-completions", **server, **own)
        remote = evaluate(tmp_path, "local-completions", **server, tokenizer_backend="remote", auth_token=KEY)
    assert remote == (accuracies, scores, greedy)
    expected = evaluate(tmp_path, "hf", pretrained=str(smol_model), dtype="float32")
    assert (accuracies, scores, greedy) == (expected[0], pytest.approx(expected[1], abs=1e-3), expected[2])
    assert len(scores) == 18 and set(greedy) == {True, False}

"""Real embedders, rerankers and classifiers, and the files that sentence-transformers saves, against that library."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import pipeline

from headlong import LLM
from tests.poolers import PAIR_TEMPLATE, embed, save_pooler
from tests.tiny import TEMPLATE

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "  Ünïcödé, CAFÉ and ﬁ ligatures;\ttabs,\nnew lines   and 北京 or 東京 🙂 ",
    "",
    "A [SEP], a </s> and a <pad> in a text",
    "What a dull, tiresome film.",
    "The river rose slowly, and by morning it had covered the lower meadows. " * 60,
]
CUT = {"truncate_prompt_tokens": -1}


def scores(llm, *texts, **fields):
    return torch.tensor([each.outputs.score for each in llm.score(*texts, **fields)])


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_a_real_embedder(name):
    oracle = SentenceTransformer(name, device="cpu")
    with LLM(name, device="cpu") as llm:
        assert llm.info.limits.max_model_len == oracle.max_seq_length
        found = embed(llm, TEXTS, **CUT)
        assert torch.equal(found, torch.cat([embed(llm, text, **CUT) for text in TEXTS]))
    torch.testing.assert_close(found, oracle.encode(TEXTS, convert_to_tensor=True), atol=1e-5, rtol=0)


def test_a_real_reranker():
    name, queries = "cross-encoder/ms-marco-MiniLM-L6-v2", [QUERY] * (len(TEXTS) - 1) + [QUERY * 90]
    expected = CrossEncoder(name, device="cpu").predict(list(zip(queries, TEXTS, strict=True)), convert_to_tensor=True)
    with LLM(name, device="cpu") as llm:
        torch.testing.assert_close(scores(llm, queries, TEXTS, **CUT), expected, atol=1e-4, rtol=0)


def test_a_real_classifier_whose_vocabulary_is_only_in_vocab_txt():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = pipeline("text-classification", name, device="cpu")(TEXTS, truncation=True)
    with LLM(name, device="cpu") as llm:
        found = [each.outputs for each in llm.classify(TEXTS, **CUT)]
    assert [each.label for each in found] == [each["label"] for each in expected]
    assert [max(each.probs) for each in found] == pytest.approx([each["score"] for each in expected], abs=1e-5)


@pytest.mark.parametrize("family", ["gemma", "modernbert", "qwen3"])
def test_an_embedder_as_the_library_saves_it(tmp_path, family):
    body = Transformer(str(save_pooler(tmp_path / "plain", family)), max_seq_length=100)
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    modules = [body, Pooling(64, modes, include_prompt=False), Dense(6 * 64, 48), Dense(48, 24, False, torch.nn.GELU())]
    prompts = {"query": "ask: ", "document": "text: "}
    SentenceTransformer(modules=[*modules, Normalize()], prompts=prompts, default_prompt_name="document").save(
        folder := str(tmp_path / "saved")
    )
    oracle, texts = SentenceTransformer(folder, device="cpu"), [text for text in TEXTS if text]
    with LLM(folder, device="cpu", dtype="float32") as llm:
        for name in (None, "query"):
            expected = oracle.encode(texts, prompt_name=name, convert_to_tensor=True)
            torch.testing.assert_close(embed(llm, texts, prompt_name=name, **CUT), expected, atol=1e-4, rtol=0)


def test_an_embedder_that_the_library_saves_with_a_chat_template(tmp_path):
    (save_pooler(plain := tmp_path / "plain", "qwen3") / "chat_template.jinja").write_text(TEMPLATE)
    body = Transformer(str(plain), processing_kwargs={"chat_template": {"add_generation_prompt": True}})
    SentenceTransformer(modules=[body, Pooling(64, "lasttoken")]).save(folder := str(tmp_path / "saved"))
    expected = SentenceTransformer(folder, device="cpu").encode(TEXTS[:2], prompt="Find", convert_to_tensor=True)
    with LLM(folder, device="cpu", dtype="float32") as llm:
        torch.testing.assert_close(embed(llm, TEXTS[:2], instruction="Find"), expected, atol=1e-4, rtol=0)


def test_a_decoder_as_the_library_saves_it_for_reranking(tmp_path):
    (save_pooler(plain := tmp_path / "plain", "qwen3", "ForCausalLM") / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    modules = [Transformer(str(plain), transformer_task="text-generation"), LogitScore(40, 50)]
    CrossEncoder(modules=modules, prompts={"query": "Judge"}, default_prompt_name="query").save(str(tmp_path / "saved"))
    pairs = [(QUERY, text) for text in TEXTS[:2]]
    expected = CrossEncoder(str(tmp_path / "saved"), device="cpu").predict(pairs, convert_to_tensor=True)
    with LLM(tmp_path / "saved", device="cpu", dtype="float32") as llm:
        torch.testing.assert_close(scores(llm, QUERY, TEXTS[:2]), expected, atol=1e-5, rtol=0)

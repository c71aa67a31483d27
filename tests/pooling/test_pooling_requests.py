"""What a pooling request may ask for, how a model's files are read, and what is refused."""

import json

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from headlong import (
    LLM,
    ContextLengthError,
    EngineError,
    Executor,
    ModelError,
    OptionError,
    PoolingParams,
    Request,
    RequestError,
)
from tests.poolers import (
    PAIR_TEMPLATE,
    TEXTS,
    classify,
    dense_module,
    embed,
    hidden_states,
    load,
    logits,
    save_modules,
    save_pooler,
    usual_embeddings,
)
from tests.tiny import edit_json, edited_weights, save_lora

EXACT = {"dtype": "float32", "threads": 1}
MEAN = ("Pooling", {"pooling_mode_mean_tokens": True})
LONG = "The river rose slowly, and by morning it had covered the meadows. " * 6


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_pooler(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def embedder(bert):
    with LLM(bert, **EXACT) as llm:
        yield llm


def encoded(folder, *texts, length=None, **truncation):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if length:
        tokenizer.enable_truncation(length, **truncation)
    return tokenizer.encode(*texts)


def scores(llm, *texts, **fields):
    return torch.tensor([each.outputs.score for each in llm.score(*texts, **fields)])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)


def test_a_long_text_is_refused_unless_truncation_is_asked_for(bert, embedder):
    with pytest.raises(ContextLengthError, match=r"(?s)truncate_prompt_tokens.*322.*index 1"):
        embedder.embed(["short", LONG])
    with pytest.raises(ContextLengthError, match="323 tokens"):
        embedder.embed([5] * 323)
    assert len(embedder.embed([5] * 322)[0].prompt_token_ids) == 322
    for fields, length, side in [
        ({"truncate_prompt_tokens": -1}, 322, "right"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, 9, "left"),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 20}}, 20, "right"),
    ]:
        assert (
            embedder.embed(LONG, **fields)[0].prompt_token_ids == encoded(bert, LONG, length=length, direction=side).ids
        )


def test_dimensions_are_cut_before_normalizing(bert, embedder):
    means = torch.stack([hidden_states(load(bert), text).mean(0) for text in TEXTS[:3]])
    assert_close(embed(embedder, TEXTS[:3], pooling_params=PoolingParams(dimensions=10)), F.normalize(means[:, :10]))
    assert_close(embed(embedder, TEXTS[:3], use_activation=False), means)


def test_an_embedder_scores_by_the_cosine(embedder):
    query, *documents = embed(embedder, ["bees", "honey", "ferries"])
    assert_close(scores(embedder, "bees", ["honey", "ferries"]), torch.stack(documents) @ query)
    assert_close(scores(embedder, ["bees", "honey"], ["honey", "honey"]), torch.tensor([query @ documents[0], 1]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("a"), "is an embedder, and cannot generate"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "is an embedder, and cannot generate"),
        (lambda llm: llm.classify("a"), "is an embedder, and cannot classify"),
        (lambda llm: llm.embed("a", dimensions=65), "dimensions must be an integer from 1 to 64"),
        (lambda llm: llm.embed("a", dimension=8), "dimension is not a field"),
        (lambda llm: llm.embed("a", prompt_name="query"), "has no prompts"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=0), "truncate_prompt_tokens must be"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=2), "no room for its text"),
        (lambda llm: llm.embed([[301]]), "outside the vocabulary"),
        (lambda llm: llm.embed([[]]), "is empty"),
        (lambda llm: llm.embed([None]), "is empty"),
        (lambda llm: llm.embed("\ud800"), "lone surrogate"),
        (lambda llm: llm.score(["a", "b"], ["a", "b", "c"]), "one for each of the 3 documents"),
    ],
)
def test_a_bad_call_is_refused(embedder, call, cause):
    with pytest.raises(RequestError, match=cause):
        call(embedder)


def test_a_reranker_reads_pairs_with_their_token_types(tmp_path):
    model = load(save_pooler(tmp_path, "bert", "ForSequenceClassification", num_labels=1))
    pairs = [("bees", "honey"), ("", "x"), ("x", ""), ("bees", LONG), (LONG, "bees"), (LONG[:200], LONG[:210])]
    inputs = [encoded(tmp_path, *pair, length=322) for pair in pairs]
    expected = torch.cat([logits(model, x.ids, token_type_ids=torch.tensor([x.type_ids])) for x in inputs])
    with LLM(tmp_path, **EXACT) as llm:
        assert_close(scores(llm, *zip(*pairs, strict=True), truncate_prompt_tokens=-1), expected.sigmoid())
        assert llm.score("bees", "honeycomb", max_tokens_per_doc=5)[0].prompt_token_ids == inputs[0].ids
        with pytest.raises(ContextLengthError):
            llm.score(*pairs[-1])
        with pytest.raises(RequestError, match="is a reranker, and cannot embed"):
            llm.embed("a")


@pytest.mark.parametrize("saved_by", ["sentence-transformers", "Qwen"])
def test_a_decoder_reranks_by_the_logits_of_two_tokens(tmp_path, saved_by):
    model = load(save_pooler(tmp_path, "qwen3", "ForCausalLM", tie_word_embeddings=saved_by == "Qwen"))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    yes, no = map(tokenizer.token_to_id, "yn")
    options = {"chat_template": PAIR_TEMPLATE}
    if saved_by == "Qwen":
        options["hf_overrides"] = {
            "architectures": ["Qwen3ForSequenceClassification"],
            "classifier_from_token": ["n", "y"],
        }
    else:
        save_modules(tmp_path, ("LogitScore", {"true_token_id": yes, "false_token_id": no}))
    query, documents = "Which river covered the meadows by morning?", ["the Elbe", LONG]
    texts = [f"system: Judge\nquery: {query}\ndocument: {each}"[: 322 - 8] + "\nanswer:" for each in documents]
    last = torch.stack([logits(model, tokenizer.encode(text, add_special_tokens=False).ids)[-1] for text in texts])
    with LLM(tmp_path, max_num_batched_tokens=64, **EXACT | options) as llm:
        found = scores(llm, query, documents, instruction="Judge", truncate_prompt_tokens=-1)
        assert llm.stats().prefix_hit_tokens >= 64  # the documents share their query's pages
    assert_close(found, (last[:, yes] - last[:, no]).sigmoid())


@pytest.mark.parametrize("family", ["gemma", "qwen3"])
def test_the_files_of_sentence_transformers_are_followed(tmp_path, family):
    model, dense = load(save_pooler(tmp_path, family)), dense_module(3 * 64, 20)
    flags = {f"pooling_mode_{name}": True for name in ("mean_tokens", "max_tokens", "lasttoken")}
    prompts = {"prompts": {"query": "ask: ", "document": "text: "}, "default_prompt_name": "document"}
    save_modules(tmp_path, ("Pooling", flags | {"include_prompt": False}), dense, **prompts)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 90, "do_lower_case": True}))

    def expected(prompt, text):
        states = hidden_states(model, encoded(tmp_path, prompt + text.lower(), length=90).ids)[1 + len(prompt) :]
        return F.linear(torch.cat([states.amax(0), states.mean(0), states[-1]]), *dense[2].values()).tanh()

    texts = ["Bees", LONG, LONG]
    with LLM(tmp_path, max_num_batched_tokens=32, **EXACT) as llm:
        for name, prompt in ((None, "text: "), ("query", "ask: ")):
            found = embed(llm, texts, prompt_name=name, truncate_prompt_tokens=-1)
            assert_close(found, torch.stack([expected(prompt, text) for text in texts]))
        cosine = F.cosine_similarity(expected("ask: ", "Bees"), expected("text: ", "Honey"), dim=0)
        assert_close(scores(llm, "Bees", "Honey"), cosine[None])


def test_the_options_of_vllm_make_a_model_pool(tiny_model, bert):
    states = [hidden_states(load(tiny_model).model, text) for text in TEXTS[:4]]
    with LLM(tiny_model, task="embed", **EXACT) as llm:
        assert_close(embed(llm, TEXTS[:4]), F.normalize(torch.stack([each[-1] for each in states])))
    pooler = {"pooling_type": "MEAN", "use_activation": False, "dimensions": 8}
    with LLM(tiny_model, runner="pooling", pooler_config=pooler, **EXACT) as llm:
        assert_close(embed(llm, TEXTS[:4]), torch.stack([each.mean(0)[:8] for each in states]))
    with LLM(tiny_model, **EXACT) as llm, pytest.raises(RequestError, match="generates text, and cannot embed"):
        llm.embed("a")
    for model, options, cause in [
        (bert, {"runner": "generate"}, "is an encoder"),
        (bert, {"convert": "classify"}, "needs a classifier's head"),
        (bert, {"pooler_config": {"pooling_type": "ALL"}}, "pooling_type"),
        (bert, {"max_model_len": 323}, "exceeds the model's context"),
        (bert, {"task": "reward"}, "task cannot be honoured"),
    ]:
        with pytest.raises(OptionError, match=cause):
            LLM(model, **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: save_modules(folder, MEAN, ("LayerNorm", {})), "module LayerNorm"),
        (lambda folder: save_modules(folder, MEAN, ("Normalize", {}), dense_module(64, 8)), "module Dense"),
        (lambda folder: save_modules(folder, MEAN, dense_module(32, 8)), "takes 32 values"),
        (lambda folder: save_modules(folder, MEAN, dense_module(64, 8, "Softsign")), "Softsign"),
        (lambda folder: edit_json(folder / "config.json", position_embedding_type="alibi"), "position_embedding_type"),
        (lambda folder: edit_json(folder / "config.json", architectures=["BertForTokenClassification"]), "ForToken"),
    ],
)
def test_a_model_that_would_give_other_vectors_is_refused(tmp_path, change, cause):
    change(save_pooler(tmp_path, "bert"))
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_an_adapter_shares_a_batch_with_its_model(tmp_path, family):
    model = load(folder := save_pooler(tmp_path / "model", family))
    tuned = save_lora(model, tmp_path / "lora", task_type=None)
    with LLM(folder, **EXACT) as llm:
        found = embed(llm, TEXTS[:4] * 2, lora_request=[None] * 4 + [tmp_path / "lora"] * 4)
    assert_close(found, torch.cat([usual_embeddings(each, TEXTS[:4]) for each in (model, tuned)]))
    assert (found[:4] - found[4:]).abs().max() > 0.01


def test_quantized_weights_keep_the_bits_the_same_in_any_batch(bert, embedder):
    with LLM(bert, quantization="int8", threads=1) as llm:
        found = embed(llm, TEXTS)
        assert torch.equal(found, torch.cat([embed(llm, text) for text in TEXTS]))
    assert 0.99 < F.cosine_similarity(found, embed(embedder, TEXTS)).min() < 1 - 1e-6


def test_a_text_that_gives_nan_fails_alone(tmp_path):
    model = load(save_pooler(tmp_path, "bert", "ForSequenceClassification"))
    expected = logits(model, [3, 4]).softmax(0)
    with edited_weights(tmp_path) as tensors:
        tensors["bert.embeddings.word_embeddings.weight"][9] = torch.nan
    with Executor(tmp_path, **EXACT) as executor:
        ids = [executor.submit(Request(text, pooling=PoolingParams())) for text in ([3, 9], [3, 4])]
        [bad], [good] = map(executor.pull, ids)
    assert (bad.pooled, bad.fault, good.error) == (None, "model", None)
    assert_close(torch.tensor(good.pooled), expected)
    with LLM(tmp_path, **EXACT) as llm, pytest.raises(EngineError, match="NaN"):
        classify(llm, [[3, 4], [3, 9]])


@pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict", "static_batch"])
def test_the_smallest_cache_serves_every_text(bert, embedder, policy):
    texts = [*TEXTS, [5] * 320]
    with LLM(bert, max_model_len=320, kv_cache_tokens=320, scheduler_policy=policy, **EXACT) as llm:
        assert torch.equal(embed(llm, texts), embed(embedder, texts))
        assert llm.stats().used_pages == 0

"""Gives a pooling model the layers that follow its pooling."""

import dataclasses
from pathlib import Path

from torch import Tensor

from headlong.layers.dense import Dense
from headlong.layers.weights import Parameters, Weights
from headlong.loader.checkpoint import DummyWeights, SafetensorsCheckpoint
from headlong.loader.filling import fill
from headlong.models.base import Model
from headlong.types.errors import ModelError
from headlong.types.pooling import DenseModule


def attach_pooling_head(model: Model, weights: Weights, folder: Path) -> None:
    """Layers in the model's checkpoint are filled with it, and those with files of their own at once."""
    if (pooler := model.config.pooler) is None:
        return
    if pooler.has_classifier:
        model.pooling_head = model.load_classifier(weights, len(pooler.labels))
    elif pooler.score_tokens:
        model.pooling_head = [_load_token_scores(model, weights, pooler.score_tokens)]
    else:
        model.pooling_head = [_load_module(weights, folder / module.path, module) for module in pooler.dense]


def _load_token_scores(model: Model, weights: Weights, tokens: tuple[int, ...]) -> Dense:
    """A difference of two logits needs only the difference of their rows in the LM head."""
    config = model.config
    if model.logit_cap or config.is_bidirectional:
        raise ModelError("scoring by the logits of tokens needs a causal model whose logits have no soft cap")
    is_tied = config.tie_word_embeddings and not weights.has("lm_head.weight")
    shapes = {f"{model.embed_tokens.name if is_tied else 'lm_head'}.weight": (config.vocab_size, config.hidden_size)}

    def subtract(table: Tensor) -> Tensor:
        rows = table[list(tokens)].float()
        return rows[:1] - rows[1:].sum(0)

    return Dense(weights, config.hidden_size, 1, bias=False, made_from=(shapes, subtract))


def _load_module(weights: Weights, folder: Path, module: DenseModule) -> Dense:
    source = weights.source if isinstance(weights.source, DummyWeights) else SafetensorsCheckpoint(folder)
    own = dataclasses.replace(weights, source=source, parameters=Parameters())
    dense = Dense(own / "linear", module.in_features, module.out_features, module.activation, bias=module.bias)
    source.check_all_used(own.parameters, ())
    fill(own.parameters, source)
    return dense

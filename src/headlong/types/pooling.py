"""Pooling: how an embedder, a reranker or a classifier turns a text's hidden states into one vector."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""As sentence-transformers names them."""
OutputActivation: TypeAlias = Literal["identity", "normalize", "sigmoid", "softmax"]
DenseActivation: TypeAlias = Literal["identity", "tanh", "gelu", "relu", "silu"]


class DenseModule(Struct, frozen=True):
    """A layer of sentence-transformers' that follows the pooling. Its weights are in a folder of their own."""

    path: str
    in_features: int
    out_features: int
    bias: bool
    activation: DenseActivation


class Pooler(Struct, frozen=True, kw_only=True):
    """The engine pools by `modes` and runs the head. The caller's process does the rest."""

    modes: tuple[PoolingMode, ...]  # their vectors lie side by side
    size: int  # of the result
    activation: OutputActivation
    labels: tuple[str, ...] = ()  # of a classifier; a reranker has one, and an embedder none
    dense: tuple[DenseModule, ...] = ()
    score_tokens: tuple[int, ...] = ()  # the score is the LM head's logit for the first, less that for any second
    dimensions: int | None = None  # for a request that asks for none
    logit_mean: float = 0.0
    logit_sigma: float = 1.0
    max_length: int | None = None  # the default for `max_model_len`
    lower_case: bool = False
    prompts: dict[str, str] = {}  # by name, what goes before a text
    default_prompt: str | None = None  # one of those names
    pools_prompt: bool = True
    templates_texts: bool = False  # each goes through the chat template, as a user's message
    template_variables: dict[str, Any] = {}
    padding_id: int | None = None  # a decoder's classifier reads the last token that is not this one

    @property
    def has_classifier(self) -> bool:
        """Whether its head is that of transformers' class for sequence classification."""
        return bool(self.labels) and not self.score_tokens and not self.dense

    def activation_if(self, wanted: bool) -> OutputActivation:
        """For `use_activation`. If the model has none of its own, True gives the usual one for its kind."""
        if not wanted or self.activation != "identity":
            return self.activation if wanted else "identity"
        return "softmax" if len(self.labels) > 1 else "sigmoid" if self.labels else "normalize"

    @property
    def kind(self) -> str:
        """For messages."""
        return "a classifier" if len(self.labels) > 1 else "a reranker" if self.labels else "an embedder"

"""Checks and tokenizes a request to an embedder, a reranker or a classifier, and finishes the vector that it gets."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headlong.api import checks
from headlong.inputs.text.pooled import PooledText, TextFitter, too_long
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.messages import EngineInfo
from headlong.types.outputs import PoolingRequestOutput, RequestOutput, ScoringOutput
from headlong.types.pooling import OutputActivation, Pooler
from headlong.types.requests import PoolingParams, Request
from headlong.types.steps import PromptInputs

_LEAST_NORM = 1e-12
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # as sentence-transformers looks for them
_FIELDS = {field.name for field in dataclasses.fields(PoolingParams)}


class PooledPrompt(NamedTuple):
    tokens: list[int]
    inputs: PromptInputs | None
    finish: Callable[[bytes], list[float]]


def require_pooler(info: EngineInfo, task: str, name: str | None = None) -> Pooler:
    """`task` is embed, classify or score. `name` is the model's, for the message."""
    pooler, named = info.model.pooler, f"{name!r} " if name else ""
    if pooler is None:
        raise RequestError("model", f"{named}generates text, and cannot {task} unless it is loaded with runner=pooling")
    if not {"embed": not pooler.labels, "classify": bool(pooler.labels), "score": len(pooler.labels) < 2}[task]:
        raise RequestError("model", f"{named}is {pooler.kind}, and cannot {task}")
    return pooler


def read_pooled(request: Request, info: EngineInfo, get_tokenizer: Callable[[str], Tokenizer]) -> PooledPrompt:
    params, prompt, pooler = request.pooling, request.prompt, info.model.pooler
    if not isinstance(params, PoolingParams):
        raise RequestError("pooling", f"must be PoolingParams, not {type(params).__name__}")
    pooler = pooler or require_pooler(info, "embed")
    finish = _read_finish(params, pooler)
    if isinstance(prompt, Mapping):
        if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError("prompt", f"must have the key prompt or prompt_token_ids, not {list(prompt)}")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    limit, count = info.limits.max_model_len, params.truncate_prompt_tokens
    if count is not None and checks.integer("truncate_prompt_tokens", count, -1, limit) != -1:
        limit = checks.integer("truncate_prompt_tokens", count, 1)
    keeps_end = checks.one_of("truncation_side", params.truncation_side, ("left", "right")) == "left"
    prefix, num_unpooled = _read_prefix(params, pooler), 0
    if isinstance(prompt, str):
        adds = checks.flag("add_special_tokens", params.add_special_tokens)
        fitter = TextFitter(get_tokenizer("prompt"), limit, count is not None, keeps_end, adds)
        text = _encode(fitter, prefix, prompt, request.pair, params, pooler)
        if prefix and not pooler.pools_prompt and not pooler.templates_texts:
            own = _encode(fitter, prefix, "", None, params, pooler).tokens
            num_unpooled = len(own) - (own[-1] in fitter.tokenizer.special_ids) if own else 0
    else:
        if request.pair is not None or params.prompt_name or params.instruction:
            raise RequestError("prompt", "must be text, to go with a pair, a prompt_name or an instruction")
        ids = checks.items("prompt", prompt, "token ids")
        if len(ids) > limit and count is None:
            raise too_long(len(ids), limit)
        text = PooledText(ids[-limit:] if keeps_end else ids[:limit])
    if not (tokens := checks.token_ids("prompt", text.tokens, info.vocab_size)):
        raise RequestError("prompt", "is empty")
    while tokens[-1] == pooler.padding_id and len(tokens) > 1:
        tokens.pop()
    second_segment = text.second_segment if info.model.has_token_types else 0
    inputs = PromptInputs(second_segment=second_segment, num_unpooled=num_unpooled)
    return PooledPrompt(tokens, inputs if second_segment or num_unpooled else None, finish)


def with_tokenization(params: Any, fields: Mapping[str, Any]) -> PoolingParams:
    """`params`, with these fields changed. transformers' `truncation` and `max_length` may be among them."""
    if not isinstance(params, PoolingParams | None):
        raise RequestError("pooling_params", f"must be PoolingParams, not {type(params).__name__}")
    fields = dict(fields)
    truncation, length = fields.pop("truncation", None), fields.pop("max_length", None)
    if truncation not in (False, "do_not_truncate") and (truncation or length):
        fields.setdefault("truncate_prompt_tokens", length or -1)
    if unknown := fields.keys() - _FIELDS:
        raise RequestError(min(unknown), "is not a field of PoolingParams")
    return dataclasses.replace(params or PoolingParams(), **fields)


def prompt_for(pooler: Pooler, role: str) -> str | None:
    """The name of the model's prompt for a query or a document, if it has one."""
    return next(
        (name for name in (_DOCUMENT_PROMPTS if role == "document" else (role,)) if name in pooler.prompts), None
    )


def best_label(pooler: Pooler, probs: list[float]) -> str:
    return pooler.labels[probs.index(max(probs))]


class ScoreBatch:
    """The requests that score documents against queries. A reranker reads each pair, and an embedder each text."""

    def __init__(self, pooler: Pooler, queries: Any, documents: Any, like: Request) -> None:
        """`like` has all but the prompts."""
        queries, documents = _texts("queries", queries), _texts("documents", documents)
        if len(queries) not in (1, len(documents)):
            raise RequestError("queries", f"must be one, or one for each of the {len(documents)} documents")
        self._num_queries = 0 if pooler.labels else len(queries)
        if pooler.labels:
            pairs = zip(queries if queries[1:] else queries * len(documents), documents, strict=True)
            self.requests = [dataclasses.replace(like, prompt=query, pair=document) for query, document in pairs]
            return
        params = like.pooling or PoolingParams()
        is_prompted = params.instruction is not None or params.prompt_name is not None
        for_queries = params if is_prompted else dataclasses.replace(params, prompt_name=prompt_for(pooler, "query"))
        for_documents = dataclasses.replace(
            params,
            prompt_name=prompt_for(pooler, "document"),
            instruction=None,
            max_tokens_per_query=params.max_tokens_per_doc,
        )
        sides = (queries, for_queries), (documents, for_documents)
        self.requests = [dataclasses.replace(like, prompt=text, pooling=own) for texts, own in sides for text in texts]

    def read(self, outputs: Sequence[RequestOutput]) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Takes the outputs of `requests`, and returns one for each document."""
        results = []
        for index, output in enumerate(outputs[self._num_queries :]):
            assert output.pooled is not None
            score, tokens = output.pooled[0], output.prompt_token_ids
            if self._num_queries:
                query = outputs[index % self._num_queries]
                x, y = (_activate(np.array(each.pooled), "normalize") for each in (query, output))
                score, tokens = float((x * y).sum()), query.prompt_token_ids + tokens
            results.append(
                PoolingRequestOutput(output.request_id, ScoringOutput(score), tokens, output.num_cached_tokens)
            )
        return results


def _texts(field: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else checks.items(field, value, "strings")
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(field, "must be a string or a list of strings")
    return texts


def _read_prefix(params: PoolingParams, pooler: Pooler) -> str:
    if params.instruction is not None:
        if params.prompt_name is not None:
            raise RequestError("instruction", "cannot be combined with prompt_name")
        return params.instruction and checks.text("instruction", params.instruction)
    if params.prompt_name is None:
        return pooler.prompts.get(pooler.default_prompt or "", "")
    if not pooler.prompts:
        raise RequestError("prompt_name", "cannot be used, as the model has no prompts; give an instruction")
    return pooler.prompts[checks.one_of("prompt_name", params.prompt_name, tuple(pooler.prompts))]


def _encode(fitter: TextFitter, prefix: str, text: str, pair: Any, params: PoolingParams, pooler: Pooler) -> PooledText:
    case: Callable[[str], str] = str.lower if pooler.lower_case else str
    if params.max_tokens_per_query is not None:
        text = fitter.shorten(text, checks.integer("max_tokens_per_query", params.max_tokens_per_query, 1))
    if not isinstance(pair, str | None):
        raise RequestError("pair", f"must be text, not {type(pair).__name__}")
    if pair is not None and params.max_tokens_per_doc is not None:
        pair = fitter.shorten(pair, checks.integer("max_tokens_per_doc", params.max_tokens_per_doc, 1))
    if params.chat_template is not None:
        fitter = dataclasses.replace(fitter, tokenizer=fitter.tokenizer.with_chat_template(params.chat_template))
    if params.chat_template is not None or (pooler.templates_texts if pair is None else fitter.has_pair_template):
        texts = {"user": case(text)} if pair is None else {"query": case(text), "document": case(pair)}
        variables = pooler.template_variables | ({"instruction": prefix} if prefix else {})
        return fitter.encode_chat(({"system": prefix} if prefix else {}) | texts, variables)
    return fitter.encode(case(prefix + text)) if pair is None else fitter.encode_pair(case(prefix + text), case(pair))


def _read_finish(params: PoolingParams, pooler: Pooler) -> Callable[[bytes], list[float]]:
    size, activation = pooler.dimensions or pooler.size, pooler.activation
    if params.dimensions is not None:
        if pooler.labels:
            raise RequestError("dimensions", f"applies only to embeddings, and the model is {pooler.kind}")
        size = checks.integer("dimensions", params.dimensions, 1, pooler.size)
    if params.use_activation is not None:
        activation = pooler.activation_if(checks.flag("use_activation", params.use_activation))
    return functools.partial(_finish, pooler, size, activation)


def _finish(pooler: Pooler, size: int, activation: OutputActivation, pooled: bytes) -> list[float]:
    x = np.frombuffer(pooled, np.float32)[:size].astype(np.float64)
    if pooler.labels:
        x = (x - pooler.logit_mean) / pooler.logit_sigma
    values: list[float] = _activate(x, activation).astype(np.float32).tolist()
    return values


def _activate(x: Any, activation: OutputActivation) -> Any:
    match activation:
        case "normalize":
            return x / max(np.sqrt(np.square(x).sum()), _LEAST_NORM)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        case "softmax":
            return np.exp(x - np.logaddexp.reduce(x))
    return x

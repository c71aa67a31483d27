"""A line in Headlong's own form, for an embedder, a reranker or a classifier."""

import dataclasses

from headlong.api.frontend import Frontend
from headlong.api.pooling import best_label
from headlong.cli.batch.fields import FIELDS
from headlong.cli.batch.records import Defaults, Record, read_lora
from headlong.cli.batch.results import Json
from headlong.inputs.text.fields import MAX_NAME, find_intended, log_once
from headlong.types.errors import RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.pooling import Pooler
from headlong.types.requests import PoolingParams, Request

_PARAMS = tuple(field.name for field in dataclasses.fields(PoolingParams))
_FIELDS = ("id", "model", "prompt", "prompt_token_ids", "document", *_PARAMS)


def read_pooling_request(record: Record, defaults: Defaults, llm: Frontend, pooler: Pooler) -> Request:
    """A reranker scores a line's `document` against its `prompt`. To other models that field is the user's data."""
    for name in record.keys() - _FIELDS:
        if name in FIELDS:
            raise RequestError(name, f"is for a model that generates, and this one is {pooler.kind}")
        if intended := find_intended(name, _PARAMS):
            raise RequestError(repr(name[:MAX_NAME]), f"is not a supported field; did you mean {intended}?")
        log_once(name[:MAX_NAME])
    prompt: Record = {name: record[name] for name in ("prompt", "prompt_token_ids") if name in record}
    if len(prompt) != 1:
        raise RequestError("the line", "must have exactly one of prompt and prompt_token_ids")
    return Request(
        prompt,
        pooling=PoolingParams(**{name: record[name] for name in _PARAMS if name in record}),
        pair=record.get("document") if pooler.labels else None,
        lora=read_lora(record, defaults, llm.list_loras()),
        fairness_key="batch",
    )


def pooled_fields(id: object, output: RequestOutput, pooler: Pooler) -> Json:
    outputs: list[Json] = []
    if (values := output.pooled) and len(pooler.labels) > 1:
        outputs = [{"label": best_label(pooler, values), "probs": values}]
    elif values:
        outputs = [{"score": values[0]} if pooler.labels else {"embedding": values}]
    return {"id": id, "outputs": outputs, "prompt_tokens": len(output.prompt_token_ids), "error": output.error}

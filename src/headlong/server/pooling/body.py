"""The bodies of /v1/embeddings, /classify, /score and /rerank."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta

from headlong.api.pooling import prompt_for
from headlong.server.body import Json, Unsupported, doc, put
from headlong.server.schemas import any_of, shape
from headlong.server.sender import Sender
from headlong.types.errors import RequestError
from headlong.types.pooling import Pooler
from headlong.types.requests import PoolingParams

Texts: TypeAlias = str | list[str]
Tokens: TypeAlias = Annotated[int, Meta(ge=0)]

_PARAMS = ("use_activation", "prompt_name", "instruction", "truncate_prompt_tokens", "truncation_side")
_CUT_ENDS = {"END": "right", "RIGHT": "right", "START": "left", "LEFT": "left"}
# What the APIs of Cohere, Jina, Voyage and NVIDIA call the two sides of a search.
_ROLES = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), "document"),
}


class PoolingBody(Sender):
    model: Annotated[str | None, doc("The model or one of its adapters")] = None
    use_activation: Annotated[bool | None, doc("Normalize an embedding, or turn logits into probabilities")] = None
    prompt_name: Annotated[str | None, doc("One of the model's prompts, which goes before the text")] = None
    instruction: Annotated[str | None, doc("The text of such a prompt")] = None
    truncate_prompt_tokens: Annotated[int | None, doc("Cut a longer text to this, or with -1 to what fits")] = None
    truncation_side: Annotated[Literal["left", "right"], doc("The end that is cut")] = "right"

    aliases: ClassVar = dict.fromkeys(("normalize", "normalized", "activation"), "use_activation")
    hints: ClassVar = ("request_id",)
    unsupported: ClassVar = {
        "messages": Unsupported(advice="send the text as input"),
        "chat_template": Unsupported(advice="start the server with --chat-template"),
        "chat_template_kwargs": Unsupported([{}], "give instruction"),
        "embed_dtype": Unsupported(["float32"]),
        "output_dtype": Unsupported(["float"]),
        "embedding_type": Unsupported(["float"], "give encoding_format"),
        "endianness": Unsupported(["native", "little"]),
        "late_chunking": Unsupported([False]),
        "rank_fields": Unsupported([["text"]], "send the text to rank as each document"),
        "max_chunks_per_doc": Unsupported([1], "split a long document, or give truncate_prompt_tokens"),
    }

    @classmethod
    def rearrange(cls, values: Json) -> None:
        """Other APIs ask for truncation with a flag, or by naming the end to cut."""
        for name in ("truncate", "truncation", "truncation_direction"):
            value = values.pop(name, False)
            if value is False or (word := str(value).upper()) == "NONE":
                continue
            if value is not True and word not in _CUT_ENDS:
                raise RequestError(name, "must be true, false, NONE, START, END, left or right")
            put(values, "truncation_side", _CUT_ENDS.get(word), name)
            if name != "truncation_direction":
                values.setdefault("truncate_prompt_tokens", -1)

    def params(self, pooler: Pooler) -> PoolingParams:
        return PoolingParams(**self.given(_PARAMS))


class ClassifyBody(PoolingBody, kw_only=True):
    input: Annotated[str | list[Any], any_of(str, list[str], list[int], list[list[int]])]
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.input, str) or (self.input and isinstance(self.input[0], int)):
            return [self.input]
        if not self.input or not all(isinstance(each, str | list) for each in self.input):
            raise RequestError("input", "must be a text, a list of token ids, or a list of one or more of either")
        return self.input

    def params(self, pooler: Pooler) -> PoolingParams:
        return PoolingParams(**self.given([*_PARAMS, "add_special_tokens"]))


class EmbeddingBody(ClassifyBody, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int | None, doc("Keep this many of the first values, before normalizing")] = None
    input_type: Annotated[str | None, doc("query or document: the model's prompt for it, if it has one")] = None

    aliases: ClassVar = PoolingBody.aliases | {"output_dimension": "dimensions", "task": "input_type"}

    def params(self, pooler: Pooler) -> PoolingParams:
        params = PoolingParams(**self.given([*_PARAMS, "add_special_tokens", "dimensions"]))
        if (kind := self.input_type) is None:
            return params
        if self.prompt_name is not None or self.instruction is not None:
            raise RequestError("input_type", "cannot be combined with prompt_name or instruction")
        if kind not in pooler.prompts and kind not in _ROLES:
            raise RequestError(
                "input_type", f"must be one of {', '.join({'query': 0, 'document': 0} | pooler.prompts)}"
            )
        params.prompt_name = kind if kind in pooler.prompts else prompt_for(pooler, _ROLES[kind])
        return params


class _PairsBody(PoolingBody):
    max_tokens_per_query: Annotated[Tokens, doc("Cut a longer query to this; 0 cuts none")] = 0
    max_tokens_per_doc: Annotated[Tokens, doc("The same for each document")] = 0

    def params(self, pooler: Pooler) -> PoolingParams:
        limits: Json = {name: getattr(self, name) or None for name in ("max_tokens_per_query", "max_tokens_per_doc")}
        return PoolingParams(**self.given(_PARAMS), **limits)


class ScoreBody(_PairsBody, kw_only=True):
    queries: Annotated[Texts, doc("One, or one for each document")]
    documents: Texts

    aliases: ClassVar = (
        PoolingBody.aliases
        | dict.fromkeys(("text_1", "data_1"), "queries")
        | dict.fromkeys(("text_2", "data_2", "items"), "documents")
    )


class RerankBody(_PairsBody, kw_only=True):
    query: str
    documents: list[Annotated[Any, any_of(str, shape("RerankDocument", {"text": str}))]]
    top_n: Annotated[Tokens, doc("Return only this many of the best; 0 returns all")] = 0
    return_documents: bool = True

    aliases: ClassVar = PoolingBody.aliases | {"top_k": "top_n"}

    def texts(self) -> list[str]:
        texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in self.documents]
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise RequestError(f"documents[{index}]", "must be a string, or an object with a text")
        return texts

"""Tokenizes and truncates a prompt, at a cost bounded by the context length, however long the text is."""

from headlong.inputs.text.segments import SEGMENT
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.messages import EngineInfo


def context_length(engine: EngineInfo) -> int:
    """The most tokens that a prompt may have. For an encoder-decoder, that is the limit on its source."""
    return engine.limits.max_model_len if engine.model.encoder is None else engine.limits.max_source_len


def count_kept(keep_last: int, max_tokens: int, engine: EngineInfo) -> int:
    """The most tokens that truncation keeps. -1 keeps as many as leave room for the output."""
    if not keep_last:
        raise RequestError("truncate_prompt_tokens", "must be above 0, or -1 for as many as fit")
    output = max(max_tokens, 1) if engine.model.encoder is None else 0
    return max(context_length(engine) - output, 1) if keep_last == -1 else keep_last


def encode_prompt(
    tokenizer: Tokenizer, text: str, engine: EngineInfo, *, keep_last: int | None, add_special_tokens: bool = True
) -> list[int]:
    """Raises ContextLengthError if what is kept is longer than the context."""
    limit = context_length(engine)
    if keep_last is None or keep_last > limit:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=limit)
    tokens = tokenizer.encode_last(text, keep_last + 1, add_special_tokens=add_special_tokens)
    if engine.model.encoder is None or len(tokens) <= keep_last:
        return tokens[-keep_last:]
    # A source keeps the token with which every source opens, if there is one.
    opening = tokenizer.encode(text[:SEGMENT], add_special_tokens=add_special_tokens)[:1]
    if keep_last > 1 and opening == tokenizer.encode("")[:1]:
        return opening + tokens[len(opening) - keep_last :]
    return tokens[-keep_last:]

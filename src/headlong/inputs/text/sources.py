"""Helpers for encoder-decoders, whose prompt is a source that the output does not continue."""

from headlong.types.errors import ModelError, RequestError
from headlong.types.messages import ModelInfo
from headlong.types.outputs import RequestOutput


def require_generation(model: ModelInfo, name: str | None = None) -> None:
    if model.pooler:
        named = f"{name!r} " if name else ""
        raise RequestError("model", f"{named}is {model.pooler.kind}, and cannot generate text")


def require_text_input(model: ModelInfo) -> None:
    require_generation(model)
    if model.encoder is not None and model.encoder.feature_shape is not None:
        raise ModelError("the model takes audio, not text; serve it, and send files to /v1/audio/transcriptions")


def continued_tokens(output: RequestOutput) -> list[int]:
    """The tokens that the output follows, and that the prompt's log-probs score."""
    return output.prompt_token_ids if output.decoder_prompt_token_ids is None else output.decoder_prompt_token_ids


def count_prompt_tokens(output: RequestOutput, feature_rows: int = 0) -> int:
    """A decoder's start token is not the caller's, and does not count. Speech counts by the rows of its encoder."""
    return (feature_rows or len(output.prompt_token_ids)) + len((output.decoder_prompt_token_ids or [])[1:])

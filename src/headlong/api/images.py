"""Adds images to a checked prompt: their spans, their positions, and the keys that the caches know them by."""

import hashlib
from collections.abc import Mapping, Sequence

from msgspec import msgpack
from msgspec.structs import replace

from headlong.api.prompts import CheckedPrompt
from headlong.types.errors import RequestError
from headlong.types.images import ImageSpan, PlacedImage, VisionInfo
from headlong.types.steps import PromptInputs


def with_images(
    prompt: CheckedPrompt,
    images: Sequence[PlacedImage],
    vision: VisionInfo,
    adapter: bytes | None,
    salts: Mapping[int, bytes],
) -> CheckedPrompt:
    """The prompt already has a token for each of the images', which come in order."""
    inputs, extra_keys, spans, by_key = prompt.inputs or PromptInputs(), dict(prompt.extra_keys), [], {}
    for pixels, start, gap in images:
        rows, columns = vision.grid(pixels)
        if not 0 < rows * columns <= vision.max_tokens:
            raise RequestError("image", f"has {rows * columns} tokens, and max_image_tokens is {vision.max_tokens}")
        scope = [salts[index] for index in sorted(salts) if index <= start]
        key = hashlib.sha256(msgpack.encode((pixels, adapter, scope))).digest()
        spans.append(ImageSpan(key=key, start=start, rows=rows, columns=columns, stride=columns + gap))
        by_key[key], extra_keys[start] = pixels, extra_keys.get(start, b"") + key
    if spans[-1].end >= len(prompt.tokens):  # that token must be able to run again, alone
        raise RequestError("prompt", "must not end with an image's own tokens; add the token that closes an image")
    if vision.has_mrope:
        if inputs.positions:
            raise RequestError("position_ids", "cannot be combined with this model's images, which set positions")
        inputs = replace(inputs, positions=_mrope_positions(spans, len(prompt.tokens)))
    return prompt._replace(inputs=replace(inputs, images=spans), extra_keys=extra_keys, pixels=by_key)


def _mrope_positions(spans: list[ImageSpan], length: int) -> list[int]:
    """Each token's largest position on any axis. The next token's is one more."""
    positions, first = list[int](), 0
    for span in spans:
        positions += range(first, first := first + span.start - len(positions))
        positions += [first + max(row, column) for row in range(span.rows) for column in range(span.columns)]
        first = positions[-1] + 1
    return [*positions, *range(first, first + length - len(positions))]

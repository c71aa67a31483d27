"""A chat's images and videos. While a history is fitted to its template, each is a marker in its message's text."""

import contextlib
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from headlong.types.errors import RequestError

IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
VIDEO_PARTS = ("video", "video_url")

_OPENER = f"\ue000{secrets.token_hex(8)}:"  # which no user's text holds
_MARKER = re.compile(rf"{_OPENER}(\d+)\ue000")
_FRAMES = "data:video/jpeg;base64,"  # vLLM's form for a video as frames, with commas between them


class MediaReader(Protocol):
    """What a chat needs of `inputs/images/`."""

    placeholders: dict[str, str]

    def read(self, data: Any, kwargs: Any, field: str) -> Any: ...

    def expand_text(self, text: str, media: Any) -> str: ...


class Attachments:
    def __init__(self, placeholders: Mapping[str, str]) -> None:
        """`placeholders` has the model's text for each kind that it takes."""
        self._placeholders = placeholders
        self._found: list[tuple[str, Any]] = []
        self.shown: dict[str, list[Any]] = {}
        """By kind, in the order of the text that was last rendered."""

    def takes(self, part_type: str) -> bool:
        return part_type in (*IMAGE_PARTS, *VIDEO_PARTS) and _kind_of(part_type) in self._placeholders

    def add(self, part: Mapping[str, Any], index: int) -> str:
        """Takes a part in the form of OpenAI, transformers or vLLM, and returns its marker."""
        kind = _kind_of(part["type"])
        source = next((part[key] for key in (part["type"], f"{kind}_url", "url", "path") if key in part), None)
        if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
            example = f'{{"type": "{kind}_url", "{kind}_url": {{"url": "data:..."}}}}'
            raise RequestError("messages", f"need parts like {example} in message {index}")
        if kind == "video":
            if isinstance(source, str) and source.startswith(_FRAMES):
                source = [f"data:image/jpeg;base64,{frame}" for frame in source.removeprefix(_FRAMES).split(",")]
            source = source, {"fps": part.get("fps")}
        self._found.append((kind, source))
        return f"{_OPENER}{len(self._found) - 1}\ue000"

    def render(self, messages: list[dict[str, Any]], run: Callable[[list[dict[str, Any]]], str]) -> str:
        """A user's images go to the template as parts. Few templates take others so, and those are written as text."""
        texts = [content for message in messages if isinstance(content := message.get("content"), str)]
        self.shown = {}
        for kind, source in (self._found[int(at)] for text in texts for at in _MARKER.findall(text)):
            self.shown.setdefault(kind, []).append(source)
        if not self.shown:
            return run(messages)
        with contextlib.suppress(RequestError):
            text = run([self._as_parts(each) if each["role"] == "user" else self._as_text(each) for each in messages])
            if not self._find_miscount(text):
                return text
        text = run([self._as_text(each) for each in messages])
        if kind := self._find_miscount(text):
            placeholder = self._placeholders[kind]
            if any(placeholder in each for each in texts):
                raise RequestError("messages", f"cannot spell {placeholder} in their text if they also hold any {kind}")
            raise RequestError("messages", f"cannot be used: the model's chat template drops or repeats their {kind}s")
        return text

    def _find_miscount(self, text: str) -> str:
        return next((kind for kind, own in self.shown.items() if text.count(self._placeholders[kind]) != len(own)), "")

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        if _OPENER not in (content := message.get("content") or ""):
            return message
        return message | {"content": _MARKER.sub(lambda at: self._placeholders[self._found[int(at[1])][0]], content)}

    def _as_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        if len(pieces := _MARKER.split(message["content"])) == 1:
            return message
        parts = [
            {"type": self._found[int(piece)][0]} if at % 2 else {"type": "text", "text": piece}
            for at, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts}


def join_parts(texts: list[str]) -> str:
    """A line break goes between two texts, and nothing beside an image."""
    marked = [text.startswith(_OPENER) for text in texts]
    return "".join("\n" * (at > 0 and not any(marked[at - 1 : at + 1])) + text for at, text in enumerate(texts))


def _kind_of(part_type: str) -> str:
    return "video" if part_type in VIDEO_PARTS else "image"

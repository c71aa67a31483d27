"""Reads a prompt's `multi_modal_data`, writes out its placeholders, and finds the pixels that belong at each."""

import contextlib
import functools
import math
import numbers
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from headlong.inputs.images.layouts import PROCESSORS, Layout, Processor, QwenVideo
from headlong.inputs.images.sources import ImageError, Sources
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.files import parse_settings, read_optional_json
from headlong.types.errors import ContextLengthError, ModelError, OptionError, RequestError
from headlong.types.images import Pixels, PlacedImage, VisionInfo
from headlong.types.options import EngineOptions

if TYPE_CHECKING:
    from headlong.inputs.images.pictures import Album, Picture

FIELD, KWARGS = "multi_modal_data", "mm_processor_kwargs"
MAX_FRAMES = 2**14  # of a video as it is given, before any sampling
_DEFAULT_COUNTS = {"image": 256, "video": 4}
_COUNTED_CONTEXTS = 16  # a prompt that does not fit can still be counted or truncated, up to this many contexts
_CACHE_BYTES = 2**28
_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}
_HINTS = ("use_fast", "backend", "device", "return_tensors")


class Item(NamedTuple):
    """An image or a video that has been checked and laid out, but not decoded."""

    name: str  # for errors
    frames: "tuple[Picture, ...]"
    layout: Layout
    processor: Processor


class Media(dict[str, list[Item]]):
    """`multi_modal_data` once it has been read. `field` is what brought it."""

    field = FIELD


class ImageReader:
    """Safe to share between threads."""

    def __init__(self, vision: VisionInfo | None, folder: Path, options: EngineOptions, max_model_len: int) -> None:
        self._vision, self._folder, self._max_model_len = vision, folder, max_model_len
        self._kinds = PROCESSORS[vision.kind] if vision else {}
        self._sources = Sources(options.allowed_media_domains or (), options.allowed_local_media_path)
        self._counts = _read_counts(options.limit_mm_per_prompt or {})
        self._kwargs = options.mm_processor_kwargs or {}
        self._cache = _PixelCache()
        self.placeholders = {name: kind.frame.format(kind.placeholder) for name, kind in self._kinds.items()}
        """What stands for an image or a video in a prompt's text. A model that reads only text has none."""
        try:
            for kind in self._kinds if self._kwargs else ():
                self._processor(kind, {})
        except RequestError as error:
            raise OptionError(str(error)) from None

    def read(self, data: Any, kwargs: Any = None, field: str = FIELD) -> Media:
        """Fetches each image, checks the limits, and reads its size."""
        if isinstance(data, Media):
            return data
        if not isinstance(data, Mapping):
            raise RequestError(field, 'must be a dict, such as {"image": [first, second]}')
        if not isinstance(kwargs, Mapping | None):
            raise RequestError(KWARGS, "must map names to values")
        media, tokens, album = Media(), 0, None
        media.field = field
        for kind, given in data.items():
            if not (values := _as_list(kind, given)):
                continue
            if kind not in self._kinds:
                reads = " and ".join(["text", *(f"{each}s" for each in self._kinds)])
                raise RequestError(field, f"cannot hold any {str(kind)[:64]}: the model reads only {reads}")
            if len(values) > (limit := self._counts[kind]):
                raise RequestError(field, f"cannot hold {len(values)} {kind}s: limit_mm_per_prompt allows {limit}")
            processor = self._processor(kind, kwargs or {})
            album = album or self._new_album(field)
            for index, value in enumerate(values):
                with _naming(field, name := f"{kind} {index}"):
                    item = Item(name, *self._lay_out(value, processor, album), processor)
                media.setdefault(kind, []).append(item)
                if (tokens := tokens + self._count_tokens([item])) > _COUNTED_CONTEXTS * self._max_model_len:
                    raise ContextLengthError.of(field, f"would take over {tokens} tokens", self._max_model_len)
        return media

    def expand_text(self, text: str, media: Media) -> str:
        """Writes out each placeholder. This comes before tokenizing, as its line breaks may join those beside it."""
        for kind, items in media.items():
            placeholder = items[0].processor.placeholder
            if kind == "video":  # whose layout frames each of its parts
                text = text.replace(self.placeholders[kind], placeholder)
            first, *pieces = text.split(placeholder)
            if len(pieces) != len(items):
                problem = f"has {len(pieces)} of the token {placeholder}, and needs one for each {kind}: {len(items)}"
                raise RequestError("prompt", problem)
            text = first + "".join(item.layout.text + piece for item, piece in zip(items, pieces, strict=True))
        return text

    def expand_tokens(self, tokens: list[int], media: Media, tokenizer: Tokenizer) -> list[int]:
        """Writes out each placeholder, unless that has been done, as it is in the ids of transformers' processors."""
        for kind, items in media.items():
            processor = items[0].processor
            placeholder, token = (_find_id(tokenizer, name) for name in (processor.placeholder, processor.token))
            if (count := self._count_tokens(items)) == tokens.count(token):
                ending = tokenizer.encode(items[0].layout.text.rpartition(processor.token)[2], add_special_tokens=False)
                after = tokens.index(token) + 1  # an image of one token is told from its placeholder by what follows
                if count > len(items) or tokens[after : after + len(ending)] == ending:
                    continue
            places = [index for index, id in enumerate(tokens) if id == placeholder]
            if len(places) != len(items):
                found = f"has {len(places)} of the token {processor.placeholder}"
                raise RequestError("prompt", f"{found}, and needs one for each {kind}: {len(items)}")
            framed = tokenizer.encode(self.placeholders[kind], add_special_tokens=False)
            for item, at in zip(reversed(items), reversed(places), strict=True):
                reach = kind == "video" and tokens[at - 1 : at + 2] == framed
                written = tokenizer.encode(item.layout.text, add_special_tokens=False)
                tokens = [*tokens[: at - reach], *written, *tokens[at + 1 + reach :]]
        return tokens

    def place(self, tokens: list[int], media: Media, tokenizer: Tokenizer, scope: Hashable) -> list[PlacedImage]:
        """Decodes the images of a prompt that is written out. Only requests of one `scope` share what is cached."""
        assert self._vision is not None
        placed = []
        for items in media.values():
            token, gap = _find_id(tokenizer, items[0].processor.token), items[0].processor.gap
            places, done = [index for index, id in enumerate(tokens) if id == token], 0
            for item in items:
                with _naming(media.field, item.name):
                    views = self._cache.get(item, scope)
                for pixels in views:
                    rows, columns = self._vision.grid(pixels)
                    own = places[done : (done := done + rows * columns)]
                    wanted = [row * (columns + gap) + column for row in range(rows) for column in range(columns)]
                    if [index - own[0] for index in own] != wanted:
                        raise RequestError("prompt", f"does not hold {item.name} as {rows} rows of {columns} tokens")
                    placed.append(PlacedImage(pixels, own[0], gap))
            if done != len(places):
                raise RequestError("prompt", f"has more of the token {items[0].processor.token} than its images fill")
        return sorted(placed, key=lambda image: image.start)

    def _count_tokens(self, items: Sequence[Item]) -> int:
        assert self._vision is not None
        return sum(math.prod(view.size) for item in items for view in item.layout.views) // self._vision.side**2

    def _new_album(self, field: str) -> "Album":
        try:
            from headlong.inputs.images.pictures import Album
        except ModuleNotFoundError:
            raise RequestError(field, "cannot be used: images need Pillow; pip install 'headlong[images]'") from None
        return Album(self._sources)

    def _lay_out(self, value: Any, processor: Processor, album: "Album") -> "tuple[tuple[Picture, ...], Layout]":
        assert self._vision is not None
        if not isinstance(processor, QwenVideo):
            picture = album.open(value)
            return (picture,), processor.lay_out(picture.height, picture.width, self._vision)
        given, seconds = _read_video(value, processor)
        frames = tuple(map(album.open, given))
        if len({(frame.height, frame.width) for frame in frames}) > 1:
            raise ImageError("has frames of different sizes")
        return frames, processor.lay_out_frames(frames[0].height, frames[0].width, seconds, self._vision)

    def _processor(self, kind: str, kwargs: Mapping[str, Any]) -> Processor:
        """The checkpoint's settings, then the engine's, then the request's."""
        own, settings = self._kinds[kind], self._saved[kind]
        known = [name for each in self._kinds.values() for name in each.adjustable]
        try:
            for given in (self._kwargs, kwargs):
                nested = {name: dict(given.get(f"{name}s_kwargs") or {}) for name in _FILES}
                flat = {name: value for name, value in given.items() if name.removesuffix("s_kwargs") not in _FILES}
                for name in [*flat, *nested[kind]]:
                    if name not in known and name not in _HINTS:
                        takes = ", ".join(dict.fromkeys(known))
                        raise ValueError(f"this model has no {str(name)[:64]!r}, but takes {takes}")
                chosen = {name: value for name, value in (flat | nested[kind]).items() if name in own.adjustable}
                settings = settings | own.normalize(chosen)
            return msgspec.convert(settings, own)
        except (ValueError, TypeError) as error:
            raise RequestError(KWARGS, f"cannot be honoured: {error}") from None

    @functools.cached_property
    def _saved(self) -> dict[str, dict[str, Any]]:
        """transformers 5 saves the settings within the processor's, and prefers those to a file of their own."""
        saved = {}
        try:
            whole = read_optional_json(self._folder / "processor_config.json")
            for kind, own in self._kinds.items():
                raw = whole.get(f"{kind}_processor") or read_optional_json(self._folder / _FILES[kind])
                raw = {**raw, "do_sample_frames": None}  # that is for files, and frames come as they were sampled
                saved[kind] = msgspec.to_builtins(parse_settings(raw, own, f"the model's {kind} processor"))
        except ModelError as error:
            raise RequestError("images", f"cannot be used: {error}") from None
        return saved


class _PixelCache:
    """A follow-up question sends the same images again. The least recently used go first."""

    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._views: OrderedDict[Hashable, list[Pixels]] = OrderedDict()

    def get(self, item: Item, scope: Hashable) -> list[Pixels]:
        key = (tuple(frame.digest for frame in item.frames), item.layout.views, item.processor, scope)
        with self._lock:
            if key in self._views:
                self._views.move_to_end(key)
                return self._views[key]
        views = list(_cut(item))
        with self._lock:
            if self._views.setdefault(key, views) is views:
                self._size += sum(len(view.data) for view in views)
            while self._size > _CACHE_BYTES:
                self._size -= sum(len(view.data) for view in self._views.popitem(last=False)[1])
        return views


def _cut(item: Item) -> Iterator[Pixels]:
    (mean, std), resample = item.processor.levels, item.processor.resample

    @functools.lru_cache(1)
    def whole(frame: int) -> Any:
        image = item.frames[frame].decode()
        for size in item.layout.resizes:
            image = image.resize(size[::-1], resample)
        return image

    for (height, width), box, frames in item.layout.views:
        parts = (whole(frame).crop(box) if box else whole(frame) for frame in frames)
        data = b"".join(part.resize((width, height), resample).tobytes() for part in parts)
        yield Pixels(data=data, height=height, width=width, mean=mean, std=std)


def _read_counts(limits: Mapping[str, Any]) -> dict[str, int]:
    """A limit may be an object with a `count`, beside sizes that only vLLM's profiling reads."""
    counts = dict(_DEFAULT_COUNTS)
    for kind, limit in limits.items():
        counts[kind] = limit.get("count", counts.get(kind, 0)) if isinstance(limit, Mapping) else limit
        if kind not in (*_DEFAULT_COUNTS, "audio") or not isinstance(counts[kind], int):
            raise OptionError('limit_mm_per_prompt must be like {"image": 4, "video": 0}')
    return counts


def _as_list(kind: str, given: Any) -> Sequence[Any]:
    """One item or several. A video is itself a list of frames, or a pair of those and its metadata."""
    if given is None:
        return []
    if kind != "video":
        return given if isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4 else [given]
    is_list = isinstance(given, list | tuple) and not _has_metadata(given)
    return given if is_list and (not given or _is_video(given[0])) else [given]


def _is_video(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4


def _has_metadata(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], Mapping | None)


def _read_video(value: Any, processor: QwenVideo) -> tuple[list[Any], list[float]]:
    """The frames that the model sees, and their times. Without metadata, they are those of the processor's `fps`."""
    frames, metadata = (value[0], value[1] or {}) if _has_metadata(value) else (value, {})
    if not _is_video(frames) or not 0 < len(frames) <= MAX_FRAMES:
        raise ImageError(f"must be from 1 to {MAX_FRAMES:,} frames, in a list or an array; video files are not decoded")
    fps, indices = metadata.get("fps") or processor.fps, metadata.get("frames_indices")
    indices = range(len(frames)) if indices is None else indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(fps, numbers.Real) or not 1e-6 < float(fps) < math.inf:
        raise ImageError("must have a positive number as its fps")
    is_listed = isinstance(indices, list | tuple | range) and len(indices) == len(frames)
    if not is_listed or not all(isinstance(index, numbers.Integral) and 0 <= int(index) < 2**31 for index in indices):
        raise ImageError("must have an integer for each frame as its frames_indices")
    samples = metadata.get("do_sample_frames", processor.do_sample_frames)
    chosen = processor.sample(len(frames), float(fps)) if samples else range(len(frames))
    return [frames[at] for at in chosen], [indices[at] / float(fps) for at in chosen]


def _find_id(tokenizer: Tokenizer, token: str) -> int:
    if (id := tokenizer.added_ids.get(token)) is None:
        raise RequestError("images", f"cannot be used: the model's tokenizer lacks the token {token}")
    return id


@contextlib.contextmanager
def _naming(field: str, name: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise RequestError(field, f"cannot be used: {name} {error}") from None

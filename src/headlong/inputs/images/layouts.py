"""How each family resizes and tiles an image, and which tokens stand for it. All follow transformers' processors.

A layout depends only on the image's size, so a prompt is counted, and may be refused, before anything is decoded.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import replace

from headlong.types.images import TowerKind, VisionInfo
from headlong.types.options import Count

Size: TypeAlias = tuple[int, int]  # height and width
Box: TypeAlias = tuple[int, int, int, int]  # left, top, right and bottom
Colour: TypeAlias = tuple[float, float, float]
Positive: TypeAlias = Annotated[float, Meta(gt=0, lt=2**31)]

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # as Pillow numbers them


class View(NamedTuple):
    """What the tower attends within: a part of each of some frames, at a size."""

    size: Size
    box: Box | None = None
    frames: tuple[int, ...] = (0,)


class Layout(NamedTuple):
    text: str  # takes the placeholder's place
    views: tuple[View, ...]
    resizes: tuple[Size, ...] = ()  # of the whole image, in turn, before the views are taken


class Edges(Struct, frozen=True, forbid_unknown_fields=True):
    shortest_edge: Count | None = None
    longest_edge: Count | None = None


class Processor(Struct, frozen=True, kw_only=True):
    """The settings of preprocessor_config.json. Those that it lacks are as in the family's published checkpoints."""

    placeholder: ClassVar[str]  # the token that marks an image in a prompt
    frame: ClassVar[str] = "{}"  # what a chat template writes around it
    token: ClassVar[str]  # one for each of the tower's outputs
    gap: ClassVar[int] = 0  # other tokens between an image's rows
    adjustable: ClassVar[tuple[str, ...]]  # by mm_processor_kwargs

    resample: Annotated[int, Meta(ge=0, le=5)] = _BICUBIC
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    @classmethod
    def normalize(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in raw.items() if value is not None}
        return own | {key: [own[key]] * 3 for key in ("image_mean", "image_std") if isinstance(own.get(key), float)}

    @property
    def levels(self) -> tuple[Colour, Colour]:
        """The mean and the deviation, for pixels from 0 to 255."""
        scale = self.rescale_factor if self.do_rescale else 1
        (r, g, b), (x, y, z) = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return (r / scale, g / scale, b / scale), (x / scale, y / scale, z / scale)

    def lay_out(self, height: int, width: int, vision: VisionInfo) -> Layout:
        raise NotImplementedError


class Qwen(Processor, frozen=True):
    placeholder = token = "<|image_pad|>"
    frame = "<|vision_start|>{}<|vision_end|>"
    adjustable: ClassVar[tuple[str, ...]] = ("min_pixels", "max_pixels", "size", "do_resize")

    do_resize: bool = True  # without it, the sides are only rounded to whole tokens
    min_pixels: Count = 2**16
    max_pixels: Count = 2**24

    @classmethod
    def normalize(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        """`size` holds the same two areas."""
        own = super().normalize(raw)
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        return {names.get(key, key): area for key, area in dict(own.pop("size", {})).items() if area} | own

    def lay_out(self, height: int, width: int, vision: VisionInfo) -> Layout:
        rows, columns = self._grid(height, width, 1, vision)
        return Layout(self.token * (rows * columns), (View((rows * vision.side, columns * vision.side)),))

    def _grid(self, height: int, width: int, frames: int, vision: VisionInfo) -> Size:
        """The areas count the pixels of all frames."""
        side, area = vision.side, frames * height * width
        least, most = (self.min_pixels, self.max_pixels) if self.do_resize else (1, math.inf)
        most = min(most, frames * vision.max_tokens * side**2)
        rows, columns = round(height / side), round(width / side)
        if frames * rows * columns * side**2 > most:
            shrink = math.sqrt(area / most)
            rows, columns = math.floor(height / shrink / side), math.floor(width / shrink / side)
        elif frames * rows * columns * side**2 < least:
            grow = math.sqrt(least / area)
            rows, columns = math.ceil(height * grow / side), math.ceil(width * grow / side)
        return _within(rows, columns, vision.max_tokens)


class QwenVideo(Qwen, frozen=True):
    """The settings of video_preprocessor_config.json."""

    placeholder = token = "<|video_pad|>"
    adjustable = (*Qwen.adjustable, "fps", "do_sample_frames", "cap_pixels_per_frame", "max_video_tokens")

    min_pixels: Count = 2**12
    max_pixels: Count = 3 * 2**23
    fps: Positive = 2
    min_frames: Count = 4
    max_frames: Count = 768
    do_sample_frames: bool = False
    cap_pixels_per_frame: bool = False
    max_video_tokens: Count = 768  # of a frame, with that cap

    def sample(self, count: int, fps: float) -> list[int]:
        """Which of all of a video's frames the model sees."""
        wanted = min(max(int(count / fps * self.fps), self.min_frames), self.max_frames, count)
        return [round(index * ((count - 1) / max(wanted - 1, 1))) for index in range(wanted)]

    def lay_out_frames(self, height: int, width: int, seconds: Sequence[float], vision: VisionInfo) -> Layout:
        """Each few frames share their patches, and follow their time. The last one fills up its group."""
        padded = [*range(len(seconds)), *[len(seconds) - 1] * (-len(seconds) % vision.frames)]
        groups = [tuple(padded[at : at + vision.frames]) for at in range(0, len(padded), vision.frames)]
        if (grow := vision.side / min(height, width)) > 1:
            height, width = int(height * grow), int(width * grow)
        most = self.max_pixels
        if self.cap_pixels_per_frame:
            each = min(self.max_video_tokens * vision.side**2, most // len(seconds))
            most = max(each, int(self.min_pixels * 1.05)) * len(seconds)
        rows, columns = replace(self, max_pixels=most)._grid(height, width, len(padded), vision)
        tokens, size = self.frame.format(self.token * (rows * columns)), (rows * vision.side, columns * vision.side)
        text = "".join(f"<{(seconds[group[0]] + seconds[group[-1]]) / 2:.1f} seconds>{tokens}" for group in groups)
        return Layout(text, tuple(View(size, frames=group) for group in groups))


class Gemma3(Processor, frozen=True):
    placeholder, token = "<start_of_image>", "<image_soft_token>"
    adjustable = (
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    resample: Annotated[int, Meta(ge=0, le=5)] = _BILINEAR
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Count = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: Positive = 1.2

    def lay_out(self, height: int, width: int, vision: VisionInfo) -> Layout:
        text = f"\n\n{self.placeholder}{self.token * vision.max_tokens}<end_of_image>\n\n"
        if boxes := self._crops(height, width):
            crops = " ".join([text] * len(boxes))
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
        return Layout(text, tuple(View((vision.image_size, vision.image_size), box) for box in (None, *boxes)))

    def _crops(self, height: int, width: int) -> list[Box]:
        """Pan and scan: nearly square pieces along the longer side."""
        short, long = sorted((height, width))
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = max(min(math.floor(long / short + 0.5), long // self.pan_and_scan_min_crop_size), 2)
        step = math.ceil(long / min(count, self.pan_and_scan_max_num_crops))
        if min(step, short) < self.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [(start, 0, end, height) if width >= height else (0, start, width, end) for start, end in spans]


class Gemma4(Processor, frozen=True):
    placeholder = token = "<|image|>"
    adjustable = ("max_soft_tokens",)

    do_resize: Literal[True] = True
    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    def lay_out(self, height: int, width: int, vision: VisionInfo) -> Layout:
        side, most = vision.side, min(self.max_soft_tokens, vision.max_tokens)
        scale = math.sqrt(most * side**2 / (height * width))
        rows, columns = _within(math.floor(scale * height / side), math.floor(scale * width / side), most)
        rows, columns = min(rows, vision.max_side // side), min(columns, vision.max_side // side)
        return Layout(f"<|image>{self.token * (rows * columns)}<image|>", (View((rows * side, columns * side)),))


class Pixtral(Processor, frozen=True):
    placeholder = token = "[IMG]"
    gap = 1
    adjustable = ("size",)

    do_resize: Literal[True] = True
    image_mean: Colour = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    size: Edges = Edges()

    def lay_out(self, height: int, width: int, vision: VisionInfo) -> Layout:
        side = vision.side
        if (shrink := max(height, width) / min(self.size.longest_edge or vision.max_side, vision.max_side)) > 1:
            height, width = math.floor(height / shrink), math.floor(width / shrink)
        rows, columns = _within(-(-height // side), -(-width // side), vision.max_tokens)
        text = "[IMG_BREAK]".join([self.token * columns] * rows) + "[IMG_END]"
        return Layout(text, (View((rows * side, columns * side)),))


class Idefics3(Processor, frozen=True):
    placeholder = token = "<image>"
    adjustable = ("size", "do_image_splitting", "do_resize")

    resample: Annotated[int, Meta(ge=0, le=5)] = _LANCZOS
    do_resize: bool = True
    do_image_splitting: bool = True
    size: Edges = Edges()

    def lay_out(self, height: int, width: int, vision: VisionInfo) -> Layout:
        """The tiles, row by row, and then the whole image at the size of one."""
        tile, mark, tokens = vision.image_size, "<fake_token_around_image>", self.token * vision.max_tokens
        text, views, resizes = "", [], []
        if self.do_resize:
            long, short = _scaled(height, width, self.size.longest_edge or 4 * tile)
            height, width = _oriented(height, width, long, max(short + short % 2, 1))
            if max(height, width) > 4096:
                height, width = _oriented(height, width, *_scaled(height, width, 4096))
            resizes.append((height, width))
        if self.do_image_splitting:
            long, short = _scaled(height, width, math.ceil(max(height, width) / tile) * tile)
            height, width = _oriented(height, width, long, math.ceil(max(short, 1) / tile) * tile)
            resizes.append((height, width))
        if self.do_image_splitting and max(height, width) > tile:
            for row, top in enumerate(range(0, height, tile), 1):
                for column, left in enumerate(range(0, width, tile), 1):
                    text += f"{mark}<row_{row}_col_{column}>{tokens}"
                    views.append(View((tile, tile), (left, top, left + tile, top + tile)))
                text += "\n"
            text += "\n"
        return Layout(f"{text}{mark}<global-img>{tokens}{mark}", (*views, View((tile, tile))), tuple(resizes))


PROCESSORS: dict[TowerKind, dict[str, type[Processor]]] = {
    "gemma3": {"image": Gemma3},
    "gemma4": {"image": Gemma4},
    "idefics3": {"image": Idefics3},
    "mistral3": {"image": Pixtral},
    "qwen3_vl": {"image": Qwen, "video": QwenVideo},
}


def _within(rows: int, columns: int, most: int) -> Size:
    """A grid of about this shape that has from 1 to `most` tokens."""
    shrink = max(math.sqrt(rows * columns / most), 1)
    rows = min(max(int(rows / shrink), 1), most)
    return rows, min(max(int(columns / shrink), 1), most // rows)


def _scaled(height: int, width: int, long: int) -> tuple[int, int]:
    """The longer and the shorter side, with the roundings of Idefics 3's processor."""
    return long, int(long / (width / height) if width >= height else long * (width / height))


def _oriented(height: int, width: int, long: int, short: int) -> Size:
    return (max(short, 1), long) if width >= height else (long, max(short, 1))

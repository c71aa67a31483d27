"""Images, as the engine sees them. An *image* here is what a vision tower attends within: a picture, one of its tiles,
or the frames of a video that share their patches."""

from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

TowerKind: TypeAlias = Literal["gemma3", "gemma4", "idefics3", "mistral3", "qwen3_vl"]


class Pixels(Struct, frozen=True, kw_only=True):
    """An image at the size at which the tower takes it, which is (data - mean) / std."""

    data: bytes  # uint8 [frames, height, width, 3]; a single frame stands for as many as a patch has
    height: int
    width: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class PlacedImage(NamedTuple):
    pixels: Pixels
    start: int  # the index of its first token in a prompt
    gap: int = 0  # other tokens between its rows


class ImageSpan(Struct, frozen=True, kw_only=True):
    """Where an image's tokens lie in a prompt: row by row, with any other tokens between its rows."""

    key: bytes  # a digest of all that shapes its embeddings
    start: int
    rows: int
    columns: int
    stride: int  # from the start of one row to the next

    @property
    def end(self) -> int:
        return self.start + (self.rows - 1) * self.stride + self.columns

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class ImageEncoding(Struct, frozen=True):
    """Runs the vision tower, with a slot's adapter, and keeps its output under the key."""

    key: bytes
    slot: int
    pixels: Pixels


class VisionInfo(Struct, frozen=True, kw_only=True):
    """What a vision tower takes. Each square of `merge_size` patches a side becomes one token."""

    kind: TowerKind
    patch_size: int
    merge_size: int
    image_size: int = 0  # if set, every image is a square of so many pixels a side
    max_side: int = 2**31  # in pixels
    frames: int = 1  # in a patch
    max_tokens: int  # of one image
    token_cost: float  # about how many rows of the language model take as long as the tower does for one token
    is_bidirectional: bool = False  # in the language model, an image's tokens see each other
    has_mrope: bool = False  # there, an image takes as many positions as its longer side has tokens

    @property
    def side(self) -> int:
        """Of one token, in pixels."""
        return self.patch_size * self.merge_size

    def grid(self, pixels: Pixels) -> tuple[int, int]:
        """The rows and columns of its tokens. Pixels beyond the last whole ones are left out."""
        return pixels.height // self.side, pixels.width // self.side

"""An image as phones, scanners and screenshots save it gives what a viewer shows."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from headlong import RequestError
from headlong.inputs.images import pictures
from headlong.inputs.images.reader import ImageReader
from headlong.inputs.images.sources import ImageError, Sources
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.images import VisionInfo
from headlong.types.options import EngineOptions
from tests.tiny import save_byte_tokenizer
from tests.vision import as_file

# Four squares, which lossy formats keep well, and which no turn or flip leaves as they are.
COLOURS = np.array([[[255, 0, 0], [0, 128, 255]], [[255, 255, 255], [20, 40, 60]]], np.uint8)
SHOWN = COLOURS.repeat(16, 0).repeat(32, 1)
PLAIN = Image.fromarray(SHOWN)
IS_WHITE = SHOWN.min(-1) == 255
# How a camera stores the picture, for each EXIF orientation.
STORED = [SHOWN, SHOWN[:, ::-1], SHOWN[::-1, ::-1], SHOWN[::-1]]
STORED += [each.swapaxes(0, 1) for each in STORED]


def read(value):
    picture = pictures.open_picture(value, Sources((), None))
    pixels = np.asarray(picture.decode())
    assert pixels.shape == (picture.height, picture.width, 3)
    return pixels


def gap(value, wanted=SHOWN):
    return np.abs(read(value).astype(int) - wanted).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert gap(as_file(Image.fromarray(STORED[orientation - 1]), format, exif=exif)) < 5


def test_colour_modes():
    clear = np.dstack([SHOWN * ~IS_WHITE[..., None], 255 * ~IS_WHITE]).astype(np.uint8)
    palette = Image.fromarray(clear[..., :3]).quantize(4)
    hole = palette.getpixel((0, 31))
    for value in (
        as_file(Image.fromarray(clear)),
        as_file(Image.fromarray(clear), "WEBP", lossless=True),
        as_file(palette, transparency=hole),
        as_file(palette, "GIF", transparency=hole, save_all=True, append_images=[PLAIN.rotate(180)]),
        as_file(PLAIN.convert("CMYK"), "TIFF"),
        as_file(PLAIN, "BMP"),
        Image.fromarray(clear),
        clear,
        SHOWN.transpose(2, 0, 1) / 255,
    ):
        assert gap(value) == 0
    assert gap(as_file(PLAIN.convert("CMYK"), "JPEG", quality=95)) < 2


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits(format):
    grey = SHOWN[..., 1]
    assert gap(as_file(Image.fromarray(grey.astype(np.uint16) * 257), format), grey[..., None]) == 0


@pytest.mark.parametrize("size", [(9000, 9000), (60_000, 60_000), (70_000, 1)])
def test_too_many_pixels_are_refused_from_the_header(size):
    file = as_file(PLAIN)
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    with pytest.raises(ImageError, match="80,000,000"):
        pictures.open_picture(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:], Sources((), None))


def test_a_prompts_files_have_a_limit_together(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_TOTAL_BYTES", len(file := as_file(PLAIN)) + 1)
    album = pictures.Album(Sources((), None))
    album.open(file)
    with pytest.raises(ImageError, match="past a prompt's limit"):
        album.open(file)


def test_by_default_no_path_is_read(tmp_path):
    PLAIN.save(path := tmp_path / "a.png")
    assert gap(path) == 0  # a Path comes only from a Python program
    for url in (str(path), path.as_uri()):
        with pytest.raises(ImageError, match="allowed_local_media_path"):
            read(url)


def test_a_file_is_decoded_once_for_each_tenant(tmp_path, monkeypatch):
    vision = VisionInfo(kind="mistral3", patch_size=16, merge_size=2, max_tokens=9, token_cost=1)
    reader, tokenizer = (
        ImageReader(vision, tmp_path, EngineOptions(), 99),
        Tokenizer.load(save_byte_tokenizer(tmp_path)),
    )
    tokenizer.added_ids["[IMG]"] = 300
    decoded = []
    monkeypatch.setattr(pictures, "_as_shown", lambda image, orientation: decoded.append(image) or image)
    for scope, count in (("a", 1), ("a", 1), ("b", 2)):
        reader.place([300, 300, 0], reader.read({"image": as_file(PLAIN)}), tokenizer, scope)
        assert len(decoded) == count


def test_a_model_without_a_tower_refuses_by_name(tmp_path):
    with pytest.raises(RequestError, match="cannot hold any image: the model reads only text"):
        ImageReader(None, tmp_path, EngineOptions(), 99).read({"image": PLAIN})

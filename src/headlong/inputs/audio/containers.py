"""Opens an upload so that FFmpeg reads all of its audio, and nothing but its bytes."""

import io
import itertools
import re
from collections.abc import Iterator

from headlong.inputs.audio import mp4
from headlong.inputs.audio.extra import audio_extra

with audio_extra():
    import av
    from av.container import InputContainer

KINDS = "WAV, FLAC, MP3, AAC, Ogg, MP4, M4A, MOV, WebM, Matroska, MPEG, AIFF, CAF or AMR"

_DEMUXERS = "wav,flac,mp3,aac,ogg,matroska,mpeg,aiff,caf,amr"
# FFmpeg knows formats that name other files and URLs, and by default it decodes pictures while it looks a file over.
_ONLY_THESE_BYTES = {"protocol_whitelist": "none", "codec_whitelist": "none", "max_streams": "64"}

_WAV = re.compile(rb"RIFF....WAVE", re.DOTALL)
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_MATROSKA = re.compile(rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81", re.DOTALL)
_ID3 = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x40\x80]([\0-\x7f]{4})")
_OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")
_WAV_CHUNK = re.compile(rb"[\w ]{4}")
_MAX_STRAY_BYTES = 256  # at a file's end, such as an ID3v1 tag


def split_joined(data: bytes) -> Iterator[bytes]:
    """The files that were joined to make this one. FFmpeg would stop after the first, or misread the rest."""
    for start, end in itertools.pairwise(itertools.chain([0], _file_starts(data), [len(data)])):
        if part := _without_tag(data[start:end]):
            yield part


def open_container(data: bytes) -> InputContainer:
    """An MP4 is opened only if `mp4.is_mp4` knows it, so that the caller can check its index first."""
    options = _ONLY_THESE_BYTES | {"format_whitelist": "mov" if mp4.is_mp4(data) else _DEMUXERS}
    if _WAV.match(data) and _outlasts_its_header(data):
        options["ignore_length"] = "1"
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")


def choose_tracks(container: InputContainer) -> list[list[int]]:
    """Groups of audio streams, by index, the one that a player would choose first. Those of a group play together.

    A file marks its alternatives, such as a commentary or a dub, as not the default or by another language.
    """
    groups: dict[tuple[bool, str], list[int]] = {}
    for index, stream in enumerate(container.streams.audio):
        if stream.codec_context is not None:
            is_default = bool(stream.disposition & av.stream.Disposition.default)
            groups.setdefault((is_default, stream.language or "und"), []).append(index)
    return [groups[key] for key in sorted(groups, key=lambda key: not key[0])]


def _file_starts(data: bytes) -> Iterator[int]:
    if mp4.is_mp4(data):
        return mp4.file_starts(data)
    if data.startswith(b"OggS"):  # a file opens with a first page for each of its streams
        pages = (page.start() for page in _OGG_FIRST_PAGE.finditer(data, 1))
        return (start for start in pages if not _OGG_FIRST_PAGE.match(data, data.rfind(b"OggS", 0, start)))
    if data.startswith((b"ID3", b"\xff")):  # bare MP3 or AAC frames, among which a tag reads as damage
        return (tag.start() for tag in _ID3.finditer(data))
    return (each.start() for header in (_WAV, _FLAC, _MATROSKA) if header.match(data) for each in header.finditer(data))


def _without_tag(data: bytes) -> bytes:
    """Strips a leading ID3 tag. After a tag with a large picture, FFmpeg would take any audio for MP3."""
    if not (tag := _ID3.match(data)):
        return data
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1])))
    rest = data[tag.end() + size :]
    return rest if len(rest) > _MAX_STRAY_BYTES else b""


def _outlasts_its_header(wav: bytes) -> bool:
    """Whether samples follow the stated end, as they do if the writer could not go back to correct the header."""
    kind, end = b"", 12
    while kind != b"data" and end < len(wav):
        kind, size = wav[end : end + 4], int.from_bytes(wav[end + 4 : end + 8], "little")
        end += 8 + size + size % 2
    if len(wav) - end <= _MAX_STRAY_BYTES or _ID3.match(wav, end):
        return False
    return not any(  # not every writer pads a chunk to an even length
        _WAV_CHUNK.match(wav, at) and int.from_bytes(wav[at + 4 : at + 8], "little") <= len(wav) - at
        for at in (end, end - 1)
    )

"""What must be known of an MP4 or QuickTime file before FFmpeg opens it."""

import struct
from collections import defaultdict
from collections.abc import Iterator

_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot")
_MAX_DEPTH = 11  # FFmpeg reads no deeper
_PCM_PER_ENTRY = 160  # samples, at least


def is_mp4(data: bytes) -> bool:
    return data[4:8] in _FIRST_BOXES


def file_starts(data: bytes) -> Iterator[int]:
    return (start for start, kind, _ in _boxes(memoryview(data)) if kind == b"ftyp")


def index_size(data: bytes) -> float:
    """An upper estimate of the entries in FFmpeg's index, which it builds on opening from counts that it trusts."""
    entries = 0.0
    for kind, body in _all_boxes(memoryview(data)):
        match kind:
            case b"trak":
                entries += _track_entries(body)
            case b"trun":
                entries += _number(body, 4)
            case b"cmov":  # a compressed header, which hides its counts and its own size
                return float("inf")
    return entries


def _track_entries(track: memoryview) -> int:
    boxes = defaultdict(list)
    for kind, body in _all_boxes(track):
        boxes[kind].append(body)

    def most(offset: int, *kinds: bytes) -> int:
        return max((_number(body, offset) for kind in kinds for body in boxes[kind]), default=0)

    entries = most(8, b"stsz", b"stz2")
    is_sound = any(bytes(body[8:12]) == b"soun" for body in boxes[b"hdlr"])
    if is_sound and most(4, b"stts") == most(12, b"stts") == 1:  # PCM counts single samples, and is indexed by chunk
        per_chunk = max((_number(body, at) for body in boxes[b"stsc"] for at in range(12, len(body), 12)), default=0)
        by_chunk = most(4, b"stco", b"co64") * (per_chunk // _PCM_PER_ENTRY + 1)
        entries = max(by_chunk, entries if boxes[b"ctts"] else 0)
    return entries * max(most(4, b"elst"), 1)  # each edit may play all of it


def _number(body: memoryview, offset: int) -> int:
    return int.from_bytes(body[offset : offset + 4])


def _all_boxes(data: memoryview, depth: int = 0) -> Iterator[tuple[bytes, memoryview]]:
    for _, kind, body in _boxes(data):
        yield kind, body
        if kind != b"mdat" and depth < _MAX_DEPTH:
            yield from _all_boxes(body, depth + 1)


def _boxes(data: memoryview) -> Iterator[tuple[int, bytes, memoryview]]:
    """The start, the type and the body of each."""
    start = 0
    while start + 8 <= len(data):
        (size, kind), header = struct.unpack_from(">I4s", data, start), 8
        if size == 1:
            size, header = int.from_bytes(data[start + 8 : start + 16]), 16
        if (size := size or len(data) - start) < header:
            return
        yield start, kind, data[start + header : start + size]
        start += size

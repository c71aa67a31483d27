"""Reads the bytes that a URL names. Only a `data:` URL needs no leave from the operator."""

import base64
import binascii
import http.client
import os
import re
import stat
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from headlong.types.errors import OptionError

MAX_BYTES = 2**26  # of one image's file
_MAX_REDIRECTS = 5
_FETCH_SECONDS = 10
_PLAIN_HOST = re.compile(r"[\w.:\[\]-]+", re.ASCII)  # every parser reads such an address alike
_FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


class ImageError(ValueError):
    """What is wrong with one image, in words that follow its name."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any) -> None:
        """The redirect is then raised as an HTTPError."""


class Sources:
    def __init__(self, hosts: Sequence[str], folder: str | None) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if wrong := [host for host in hosts if not _PLAIN_HOST.fullmatch(host)]:
            raise OptionError(f"allowed_media_domains must list hosts, such as example.com, not {wrong[0]!r}")
        if self._folder and not self._folder.is_dir():
            raise OptionError(f"allowed_local_media_path must be a folder, and {folder} is not")

    def read(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return _decode(url)
        if scheme in ("http", "https"):
            return self._fetch(url)
        if self._folder is None:
            raise ImageError(
                "must be a data: URL, such as data:image/png;base64,...; files need allowed_local_media_path"
            )
        try:
            path = Path(unquote(re.sub("(?i)^file:(//(localhost)?)?", "", url)) if scheme == "file" else url)
            path = (self._folder / path).resolve()
            if path.is_relative_to(self._folder) and stat.S_ISREG(path.stat().st_mode):
                return read_file(path)
        except ImageError:
            raise
        except (OSError, ValueError, RuntimeError):
            pass  # one answer for all, which tells nothing of what lies outside the folder
        raise ImageError("is not a readable file within allowed_local_media_path")

    def _fetch(self, url: str) -> bytes:
        opener, deadline = urllib.request.build_opener(_NoRedirects), time.monotonic() + _FETCH_SECONDS
        try:
            for hop in range(_MAX_REDIRECTS + 1):
                if not self._allows(url):
                    where = "is redirected to" if hop else "is on"
                    raise ImageError(f"{where} a host that allowed_media_domains does not list; send a data: URL")
                request = urllib.request.Request(url, headers={"User-Agent": "headlong", "Accept": "image/*"})
                try:
                    with opener.open(request, timeout=max(deadline - time.monotonic(), 0.01)) as response:
                        return _read_response(response, deadline)
                except urllib.error.HTTPError as error:
                    error.close()
                    if error.code // 100 != 3 or not (location := error.headers["Location"]):
                        raise ImageError(f"cannot be fetched: its host answered with status {error.code}") from None
                    url = urljoin(url, location)
        except ImageError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ImageError(f"cannot be fetched: {str(error)[:200]}") from None
        raise ImageError(f"is redirected more than {_MAX_REDIRECTS} times")

    def _allows(self, url: str) -> bool:
        """A listed host may name a port, which is then the only one."""
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and _PLAIN_HOST.fullmatch(parts.netloc)
        return bool(is_plain) and not self._hosts.isdisjoint([parts.hostname, parts.netloc.lower()])


def read_file(path: os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        check_size(os.fstat(file.fileno()).st_size)
        return file.read(MAX_BYTES + 1)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"has more than the limit of {MAX_BYTES >> 20} MiB")


def _decode(url: str) -> bytes:
    """Clients wrap lines, drop the padding, and use either alphabet. The stated type is often wrong, so is not read."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageError("must be in base64, as in data:image/png;base64,...")
    check_size(len(text) * 3 // 4)
    text = unquote(text).translate(_FROM_URL_SAFE)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise ImageError("is not valid base64") from None


def _read_response(response: http.client.HTTPResponse, deadline: float) -> bytes:
    check_size(response.length or 0)
    data = bytearray()
    while piece := response.read1(2**16):
        data += piece
        check_size(len(data))
        if time.monotonic() > deadline:
            raise ImageError(f"cannot be fetched within {_FETCH_SECONDS} s")
    return bytes(data)

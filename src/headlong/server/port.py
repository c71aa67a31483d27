"""The server's TCP port, or its Unix socket."""

import contextlib
import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator

from headlong.types.errors import OptionError


class Port:
    """Bound from the start, so that a clash shows before the model loads. Connections are refused until `listen`."""

    def __init__(self, host: str, number: int, scheme: str = "http") -> None:
        self._scheme = scheme
        self._host = f"[{host}]" if ":" in host else host
        self._number = number
        with self._explained(), contextlib.ExitStack() as on_failure:
            # For a name with both kinds of address, such as localhost, `min` picks IPv4.
            family, kind, protocol, _, address = min(socket.getaddrinfo(host, number, type=socket.SOCK_STREAM))
            self._socket = on_failure.enter_context(socket.socket(family, kind, protocol))
            # A restart need not wait for the last run's connections to expire.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
            self._number = self._socket.getsockname()[1]
            on_failure.pop_all()

    @property
    def url(self) -> str:
        return f"{self._scheme}://{self._host}:{self._number}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback

    def listen(self) -> socket.socket:
        with self._explained():  # two servers can both bind while neither listens
            self._socket.listen(socket.SOMAXCONN)
        return self._socket

    def close(self) -> None:
        self._socket.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:  # the latter is for a malformed host name
            reason = getattr(error, "strerror", error)
            raise OptionError(f"cannot listen on {self._host}:{self._number}: {reason}") from None


class UnixSocket:
    """It listens from the start, which is how another server tells it from the file that a killed one has left."""

    is_loopback = False  # a browser reaches it only through a proxy, under that one's name

    def __init__(self, path: str) -> None:
        self._path = path
        self.url = f"unix:{path}"
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._remove_if_stale()
            self._socket.bind(path)
            self._socket.listen(socket.SOMAXCONN)
        except OSError as error:
            self._socket.close()
            raise OptionError(f"cannot listen on {path}: {error.strerror or error}") from None

    def listen(self) -> socket.socket:
        return self._socket

    def close(self) -> None:
        self._socket.close()
        with contextlib.suppress(OSError):
            self._remove_if_stale()  # a successor may have taken the path while this server drained

    def _remove_if_stale(self) -> None:
        if os.path.exists(self._path) and stat.S_ISSOCK(os.stat(self._path).st_mode):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(self._path) == errno.ECONNREFUSED:
                    os.unlink(self._path)

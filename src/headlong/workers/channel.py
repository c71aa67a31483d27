"""Messages between our processes. They cross a socket as MessagePack, never as pickles."""

import threading
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import msgspec

_Sent = TypeVar("_Sent")
_Received = TypeVar("_Received")


class Channel(Generic[_Sent, _Received]):
    """Any thread may send, and one receives. Both raise OSError or EOFError once the far end is gone."""

    def __init__(self, socket_fd: int, received_type: Any) -> None:
        """Takes over the socket."""
        self._connection = Connection(socket_fd)
        self._decoder: msgspec.msgpack.Decoder[_Received] = msgspec.msgpack.Decoder(received_type)
        self._sending = threading.Lock()

    def send(self, message: _Sent) -> None:
        encoded = encode(message)
        with self._sending:
            self._connection.send_bytes(encoded)

    def receive(self) -> _Received:
        return self._decoder.decode(self._connection.recv_bytes())

    def close(self) -> None:
        self._connection.close()


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_as_plain_text)


def _as_plain_text(value: object) -> str:
    """msgspec refuses subclasses of str, such as NumPy's."""
    if not isinstance(value, str):
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return str.__str__(value)

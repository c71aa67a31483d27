"""Clients that send only part of a request."""

import socket

from tests.server.harness import COMPLETIONS, KEY, PATIENCE

BODY = b'{"prompt": "a", "max_tokens": 1}'


def connect(api):
    return socket.create_connection((api.http.base_url.host, api.http.base_url.port), PATIENCE)


def upload(length, key=KEY):
    """The head of a request whose body has this length."""
    lines = (
        f"POST {COMPLETIONS} HTTP/1.1",
        "Host: localhost",
        f"Authorization: Bearer {key}",
        f"Content-Length: {length}",
    )
    return "\r\n".join([*lines, "", ""]).encode()


def status(connection):
    """That of the next reply, or None if the connection ends without one."""
    start = connection.recv(12, socket.MSG_WAITALL)
    return int(start[-3:]) if start else None

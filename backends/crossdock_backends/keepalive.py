"""TCP keep-alive, by which the kernel notices an engine's host that has gone or been replaced.

The peer's kernel answers these probes, so an engine that is merely slow never fails them.
"""

import socket
from typing import Protocol

_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 2,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": 4,
    # No keep-alive is sent while data is unacknowledged, so this covers a request to a lost host.
    "TCP_USER_TIMEOUT": 6000,
}


class _Socket(Protocol):
    def setsockopt(self, level: int, option: int, value: int, /) -> None: ...


def enable_keepalive(connection: _Socket) -> None:
    """Makes the connection fail once its peer has been unreachable for six seconds."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):  # macOS lacks two of them
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

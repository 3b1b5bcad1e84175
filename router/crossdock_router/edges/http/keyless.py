"""Bounds the HTTP connections that have not shown a key, and what they hold."""

import asyncio

from crossdock_router.edges.sockets import connection_share
from crossdock_router.limits import Limits


class KeylessConnections:
    """Connections that have shown no key.

    The oldest are evicted, so a new caller always gets in.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self._share = limits, connection_share()
        self._open: dict[asyncio.Transport, None] = {}
        self._holding: dict[asyncio.Transport, int] = {}
        self._bytes = 0

    def add(self, transport: asyncio.Transport, all_connections: int) -> None:
        """Adds a connection.

        A burst connects before it sends keys, so it may use spare capacity.
        """
        self._open[transport] = None
        crowded = len(self._open) > self._share and all_connections > 2 * self._share
        if crowded or len(self._open) > self._limits.keyless_connections:
            self._close(next(iter(self._open)))

    def holds(self, transport: asyncio.Transport, size: int) -> None:
        self._bytes -= self._holding.pop(transport, 0)
        if size and transport in self._open:
            self._holding[transport] = size
            self._bytes += size
        while self._bytes > self._limits.keyless_bytes:
            self._close(next(iter(self._holding)))

    def remove(self, transport: asyncio.Transport) -> None:
        self._open.pop(transport, None)
        self._bytes -= self._holding.pop(transport, 0)

    def _close(self, transport: asyncio.Transport) -> None:
        self.remove(transport)
        transport.abort()

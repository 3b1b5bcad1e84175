"""Evicts connections that have shown no key, on ports whose server does not let us see them.

gRPC's core accepts its own connections, and asyncio hides a connection until its TLS handshake is
done. Both can still be found among the process's file descriptors.
"""

import asyncio
import contextlib
import ipaddress
import os
import resource
import socket
from collections.abc import Callable, Iterable, Iterator

EVICT_SECONDS = 0.25

Peer = tuple[str, int]


def connection_share() -> int:
    """A quarter of the process's file descriptors, so that calls to engines always find one."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (65536 if files == resource.RLIM_INFINITY else files) // 4


def _normalised(host: str, port: int) -> Peer:
    """Spells a peer in one way, though a dual-stack socket shows IPv4 addresses as IPv6."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address), port


class KeylessSockets:
    """Keeps the keyless connections of one port under a limit, by closing the oldest."""

    def __init__(self, limit: int, keyed: Callable[[], Iterable[Peer]]) -> None:
        """`keyed` gives the peers to keep. Its result is iterated in another thread."""
        self.port = 0
        self._limit, self._keyed = limit, keyed
        self._known: dict[int, Peer | None] = {}
        """The process's sockets by inode, oldest first. Those of other ports have no peer."""

    async def evict(self) -> None:
        descriptors = await asyncio.to_thread(os.listdir, "/proc/self/fd")
        if len(descriptors) > self._limit:
            await asyncio.to_thread(self._evict, descriptors, self._keyed())

    def _evict(self, descriptors: list[str], keyed_peers: Iterable[Peer]) -> None:
        open_now: dict[int, int] = {}
        for descriptor in sorted(map(int, descriptors)):
            with contextlib.suppress(OSError):  # it was closed meanwhile
                open_now[os.fstat(descriptor).st_ino] = descriptor
        known = {inode: peer for inode, peer in self._known.items() if inode in open_now}
        for inode, descriptor in open_now.items():
            if inode not in known:
                known[inode] = None
                for copy in _copy_of(descriptor, inode):
                    known[inode] = self._peer_of(copy)
        self._known = known
        if sum(map(bool, known.values())) <= self._limit:
            return
        keyed = {_normalised(*peer) for peer in keyed_peers}
        keyless = [inode for inode, peer in known.items() if peer and peer not in keyed]
        for inode in keyless[: max(0, len(keyless) - self._limit)]:
            for copy in _copy_of(open_now[inode], inode):
                with contextlib.suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)  # its owner then closes the descriptor

    def _peer_of(self, copy: socket.socket) -> Peer | None:
        with contextlib.suppress(OSError):  # it is a listener, or not connected
            if copy.family != socket.AF_UNIX and copy.getsockname()[1] == self.port:
                return _normalised(*copy.getpeername()[:2])
        return None


def _copy_of(descriptor: int, inode: int) -> Iterator[socket.socket]:
    """Yields a duplicate of the socket, unless its number now belongs to another file."""
    try:
        number = os.dup(descriptor)
    except OSError:
        return
    try:
        copy = socket.socket(fileno=number)
    except OSError:
        os.close(number)
        return
    with copy:
        if os.fstat(number).st_ino == inode:
            yield copy

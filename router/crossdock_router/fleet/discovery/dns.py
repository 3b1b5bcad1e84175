"""The addresses of `dns+` endpoints."""

import asyncio
import socket
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 3.0
_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))


async def _addresses_of(host: str, port: int) -> Sequence[tuple[Any, ...]]:
    return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)


class DnsNames:
    """The last answer for each name."""

    def __init__(self) -> None:
        self.addresses: dict[str, list[str]] = {}

    async def look_up(self, urls: Iterable[str], timeout: float) -> bool:
        """Refreshes the addresses of those URLs that have `dns+`, and says whether any changed."""
        before = dict(self.addresses)
        await asyncio.gather(*(self._resolve(u, timeout) for u in urls if u.startswith("dns+")))
        return self.addresses != before

    async def _resolve(self, url: str, timeout: float) -> None:
        parts = urlsplit(url.removeprefix("dns+"))
        port = parts.port or (443 if parts.scheme == "https" else 80)
        try:
            # A name with no earlier answer has nothing to fall back on.
            async with asyncio.timeout(timeout if url in self.addresses else TIMEOUT_SECONDS):
                records = await _addresses_of(parts.hostname or "", port)
        except (OSError, UnicodeError) as error:
            # A headless service with no pods has no name. Any other failure keeps what we know.
            if getattr(error, "errno", None) not in _NO_SUCH_NAME:
                return
            records = []
        # A pod with both kinds of address is still one endpoint.
        hosts = {str(r[4][0]) for r in records if r[0] == socket.AF_INET} or {
            f"[{r[4][0]}]" for r in records
        }
        self.addresses[url] = sorted(f"{parts.scheme}://{h}:{port}{parts.path}" for h in hosts)

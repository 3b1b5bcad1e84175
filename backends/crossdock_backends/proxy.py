"""Reaches an https endpoint through the proxy that `HTTPS_PROXY` names."""

import asyncio
import base64
import contextlib
import ipaddress
import re
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment

_LONGEST_ANSWER = 64 * 1024


def proxy_for(host: str, port: int, name: str | None) -> str | None:
    """`name` is what `host` was looked up from. A proxy has another loopback than ours."""
    settings = getproxies_environment()
    skipped = [
        "localhost",
        "127.0.0.0/8",
        "::1",
        *re.split(r"[,\s]+", settings.get("no", "").lower()),
    ]
    if any(
        _covers(entry, known, port)
        for entry in skipped
        for known in (host, name)
        if entry and known
    ):
        return None
    return settings.get("https")


def _covers(entry: str, host: str, port: int) -> bool:
    if entry.count(":") == 1 or "]:" in entry:
        entry = entry.removesuffix(f":{port}")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    if entry == "localhost":
        return host == entry
    return entry == "*" or f".{host}".endswith("." + entry.lstrip("*."))


async def open_tunnel(proxy: str, host: str, port: int) -> asyncio.Transport:
    """Raises OSError, whose message never has the proxy's password."""
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        address = parts.hostname or "", parts.port or 80
        if parts.scheme != "http" or not parts.hostname or "@" in "".join(parts[2:]):
            raise ValueError
    except ValueError:
        raise OSError(
            "HTTPS_PROXY must be http://[USER:PASSWORD@]HOST:PORT; percent-encode the password"
        ) from None
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    request = f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n"
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        request += f"proxy-authorization: Basic {base64.b64encode(login).decode()}\r\n"
    try:
        transport, answer = await asyncio.get_running_loop().create_connection(_Answer, *address)
    except OSError as error:
        raise OSError(f"the proxy of HTTPS_PROXY is unreachable ({error.strerror})") from None
    try:
        transport.write(f"{request}\r\n".encode())
        status = await answer.status
        if not status.startswith("2"):
            raise OSError(f"the proxy of HTTPS_PROXY answered {status}")
    except BaseException:
        transport.abort()
        raise
    return transport


class _Answer(asyncio.Protocol):
    def __init__(self) -> None:
        self.status: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._head = b""

    def data_received(self, data: bytes) -> None:
        self._head += data
        if re.search(rb"\n\r?\n", self._head) or len(self._head) > _LONGEST_ANSWER:
            self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.status.done():
            found = re.match(rb"HTTP/1\.[01] ([0-9]{3})", self._head)
            self.status.set_result(found[1].decode() if found else "with no HTTP")

"""Chooses the proxy for an https endpoint, from `HTTPS_PROXY` and `NO_PROXY`."""

import contextlib
import ipaddress
import re
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

from crossdock_backends.failures import Unreachable


def proxy_for(host: str, port: int, name: str | None) -> str | None:
    """The proxy for a host, or None. `name` is the DNS name that `host` was resolved from.

    Unlike the standard library, this reads address ranges in NO_PROXY, and never proxies loopback.
    """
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


def checked_proxy(proxy: str) -> str:
    """The proxy as a whole URL. Raises Unreachable, with a message that omits the password."""
    url = proxy if "://" in proxy else f"http://{proxy}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        # A password with an unescaped slash would be taken for the proxy's host and path.
        if parts.scheme == "http" and parts.hostname and "@" not in "".join(parts[2:]):
            return url
    raise Unreachable(
        "HTTPS_PROXY must be http://[USER:PASSWORD@]HOST:PORT; percent-encode the password."
    )

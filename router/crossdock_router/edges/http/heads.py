"""What RFC 9112 asks of a request's head, beyond what the parser checks."""

import re

from crossdock_router import limits
from crossdock_router.errors import RouterError, invalid

_ABSOLUTE = re.compile(r"https?://[^/?@]+(?=[/?]|$)", re.IGNORECASE)
_HOST = re.compile(r"(\[[\w:.%-]+\]|[\w.~%!$&'()*+,;=-]*)(:[0-9]*)?", re.ASCII)


def origin_form(target: str) -> str:
    """Returns the path of a target.

    A client that takes the router for a proxy sends a whole URL.
    """
    found = _ABSOLUTE.match(target)
    return "/" + target[found.end() :].removeprefix("/") if found else target


def check_host(host: str | None, version: str) -> None:
    if host is None and version == "1.1":
        raise invalid("Bad HTTP: the Host header is missing.")
    if not _HOST.fullmatch(host or ""):
        raise invalid("Bad HTTP: there must be one Host header, with HOST or HOST:PORT.")


def check_codings(headers: dict[str, str], version: str) -> None:
    if (coding := headers.get("transfer-encoding")) is not None:
        if version != "1.1" or not coding.lower().endswith("chunked"):
            raise invalid("Bad HTTP: Transfer-Encoding needs HTTP/1.1, and must end in chunked.")
        if coding.lower() != "chunked":
            raise RouterError("not_implemented", "The only Transfer-Encoding here is chunked.")
    # Some clients put the charset there.
    if headers.get("content-encoding", "").lower() not in ("", "identity", "utf-8"):
        raise RouterError("unsupported_encoding", "Send the body without a Content-Encoding.")


def too_large(target: bytes) -> RouterError:
    most = f"{limits.HEADER_BYTES // 1024} KiB"
    if len(target) > limits.HEADER_BYTES:
        return RouterError("target_too_long", f"The URL may have {most}.")
    return RouterError("headers_too_large", f"The headers, with any trailers, may have {most}.")


def as_dict(fields: list[str]) -> dict[str, str]:
    """`fields` has names and values by turns. The values of a repeated name are joined."""
    headers = dict(zip(map(str.lower, fields[::2]), fields[1::2], strict=False))
    if len(headers) < len(fields) // 2:
        headers.clear()
        for name, value in zip(map(str.lower, fields[::2]), fields[1::2], strict=False):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers

"""Lets the pages of chosen origins call the router from a browser."""

from collections.abc import Collection

from crossdock_router.edges.http.exchange import HttpExchange


def allow_origin(http: HttpExchange, origins: Collection[str]) -> None:
    """Keys travel in headers, never in cookies, so credentials are not allowed."""
    http.response_headers += "vary: origin\r\n"
    origin = "*" if "*" in origins else http.headers.get("origin")
    if origin not in origins:
        return
    http.response_headers += f"access-control-allow-origin: {origin}\r\n"
    if http.method != "OPTIONS":
        http.response_headers += "access-control-expose-headers: *\r\n"
        return
    # The wildcard does not cover `authorization`.
    http.response_headers += (
        "access-control-allow-methods: *\r\naccess-control-allow-headers: authorization, *\r\n"
        "access-control-max-age: 600\r\n"
    )

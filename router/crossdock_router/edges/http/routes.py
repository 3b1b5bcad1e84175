"""Finds a request's handler, checks its key, and gives errors the shape of its API."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import unquote

import msgspec
import structlog

from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.hints import read_request_id
from crossdock_router.edges.anthropic.errors import as_anthropic, is_anthropic
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.errors import RouterError, internal_error, invalid
from crossdock_router.policy.tenants import Caller

log = structlog.get_logger()

_Shape = TypeVar("_Shape")
_NOBODY = Caller("", admin=False)


class ApiRequest(msgspec.Struct):
    http: HttpExchange
    id: str
    caller: Caller
    argument: str  # what {} matched in the path

    async def json(self, shape: type[_Shape]) -> _Shape:
        try:
            return msgspec.json.decode(await self.http.read(), type=shape)
        except (ValueError, RecursionError) as error:
            raise invalid(f"The body is wrong: {error}.") from None

    def limit(self, default: int, most: int) -> int:
        text = self.http.query.get("limit", str(default))
        if not (text.isascii() and text.isdigit() and 1 <= int(text[:9]) <= most):
            raise invalid(f"limit must be from 1 to {most}.", "limit")
        return int(text)


Handler = Callable[[ApiRequest], Awaitable[None]]
Audience = Literal["anyone", "tenant", "admin"]


class ApiRoute(NamedTuple):
    method: str
    path: str  # {} matches one segment, and {...} the rest
    handler: Handler
    audience: Audience = "tenant"


class Routes:
    def __init__(self, gateway: Gateway, routes: Iterable[ApiRoute]) -> None:
        self._gateway = gateway
        self._exact: dict[str, dict[str, ApiRoute]] = {}
        self._patterns: dict[re.Pattern[str], dict[str, ApiRoute]] = {}
        for route in routes:
            if "{" in route.path:
                pattern = re.compile(route.path.replace("{...}", "(.+)").replace("{}", "([^/]+)"))
                methods = self._patterns.setdefault(pattern, {})
            else:
                methods = self._exact.setdefault(route.path, {})
            methods[route.method] = route
            if route.method == "GET" and route.audience == "anyone":
                methods["HEAD"] = route

    async def handle(self, http: HttpExchange) -> None:
        request_id = read_request_id(http.headers)
        http.response_headers = f"x-request-id: {request_id}\r\n"
        if is_anthropic(http.path):
            http.response_headers += f"request-id: {request_id}\r\n"
        try:
            route, argument = self._find(http)
            caller = _NOBODY if route.audience == "anyone" else self._gateway.identify(http.headers)
            if route.audience == "admin":
                caller.require_admin()
            await route.handler(ApiRequest(http, request_id, caller, argument))
        except RouterError as error:
            send_error(http, error, request_id)
        except Exception:
            log.exception("call_crashed", request_id=request_id)
            send_error(http, internal_error(), request_id)

    def _find(self, http: HttpExchange) -> tuple[ApiRoute, str]:
        path, argument = http.path, ""
        methods = self._exact.get(path)
        if methods is None:
            path = re.sub("/+", "/", path).rstrip("/") or "/"
            if path.startswith(("/batch/v1/", "/batch/tokenize")):
                path = path.removeprefix("/batch")
                http.headers.setdefault("x-crossdock-lane", "batch")
            methods = self._exact.get(path)
            for pattern, candidates in () if methods else self._patterns.items():
                if found := pattern.fullmatch(path):
                    methods, argument = candidates, unquote(found[1])
                    break
        if methods is None:
            hint = " The base URL should end in /v1." if f"/v1{path}" in self._exact else ""
            if path.startswith("/v1/v1/messages"):
                hint = " For Anthropic's clients the base URL should not end in /v1."
            raise RouterError("not_found", f"There is no route {http.path[:200]}.{hint}")
        if http.method not in methods:
            allowed = ", ".join(methods)
            http.response_headers += f"allow: {allowed}\r\n"
            raise RouterError("method_not_allowed", f"{path[:200]} takes {allowed}.")
        return methods[http.method], argument


def send_error(http: HttpExchange, error: RouterError, request_id: str | None = None) -> None:
    if http.started:
        return
    if error.retry_after:
        http.response_headers += f"retry-after: {error.retry_after}\r\n"
    elif error.kind == "invalid_api_key":
        http.response_headers += "www-authenticate: Bearer\r\n"
    elif error.kind == "conflict":
        http.response_headers += "x-should-retry: false\r\n"
    body = as_anthropic(error, request_id) if is_anthropic(http.path) else error.as_openai()
    http.respond_json(body, error.status.http)


def page(items: list[dict[str, object]], has_more: bool) -> dict[str, object]:
    return {
        "object": "list",
        "data": items,
        "first_id": items[0]["id"] if items else None,
        "last_id": items[-1]["id"] if items else None,
        "has_more": has_more,
    }

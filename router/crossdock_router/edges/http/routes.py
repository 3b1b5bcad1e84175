"""Finds a request's handler, checks its key, and gives errors the shape of its API."""

import io
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, NamedTuple
from urllib.parse import unquote

import msgspec
import structlog

from crossdock_router import limits
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.hints import read_request_id
from crossdock_router.edges.anthropic.errors import as_anthropic, is_anthropic
from crossdock_router.edges.body_memory import DECODED_COPIES, BodyMemory, Hold
from crossdock_router.edges.http.cors import allow_origin
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.errors import RouterError, internal_error, invalid
from crossdock_router.policy.tenants import Caller
from crossdock_router.settings import Settings

log = structlog.get_logger()

_NOBODY = Caller("", admin=False)
_ESCAPED_PLAIN = re.compile(r"%(2[de]|3[0-9]|[46][1-9a-f]|[57][0-9a]|5f|7e)", re.IGNORECASE)
_UNCOUNTED_BYTES = 2048  # the connection itself takes more memory than such a body
_COPIES = 2  # as it came, and as edited for the engine


class ApiRequest(msgspec.Struct):
    """An HTTP request whose route has been found and whose key has been checked."""

    http: HttpExchange
    id: str
    caller: Caller
    argument: str  # what {} matched in the path
    hold: Hold
    max_body_bytes: int

    async def body(self, decoded: bool = False) -> bytes:
        """Reads the body. It counts against `--body-memory` until the request ends."""
        http, copies = self.http, DECODED_COPIES if decoded else _COPIES
        if (data := http.whole_body()) is not None:
            if len(data) > _UNCOUNTED_BYTES:
                self.hold.add(len(data) * copies)
            return data
        counted = self._checked_size(int(http.headers.get("content-length", "").lstrip("0") or 0))
        self.hold.add(counted * copies)
        with io.BytesIO() as body:  # it gives its buffer away without a copy
            async for chunk in http.chunks():
                size = self._checked_size(body.tell() + len(chunk))
                if size > counted:
                    self.hold.add((size - counted) * copies)
                    counted = size
                if size > limits.MIB:
                    self.hold.add_values(chunk)
                body.write(chunk)
            return body.getvalue()

    @property
    def is_newest_first(self) -> bool:
        if (order := self.http.query.get("order", "desc")) not in ("asc", "desc"):
            raise invalid("order is 'asc' or 'desc'.", "order")
        return order == "desc"

    def limit(self, default: int, most: int) -> int:
        text = self.http.query.get("limit", str(default)).lstrip("0")
        if not (text.isascii() and text.isdigit() and 1 <= int(text[:9]) <= most):
            raise invalid(f"limit must be from 1 to {most}.", "limit")
        return int(text)

    def _checked_size(self, size: int) -> int:
        if size > self.max_body_bytes:
            mebibytes = self.max_body_bytes // limits.MIB
            raise RouterError("too_large", f"A body may have {mebibytes} MiB.")
        return size


Handler = Callable[[ApiRequest], Awaitable[None]]
Audience = Literal["anyone", "tenant", "monitor", "admin"]
_REQUIRE = {
    "tenant": Caller.require_caller,
    "monitor": Caller.require_monitor,
    "admin": Caller.require_admin,
}


class ApiRoute(NamedTuple):
    """A method and path, its handler, and who may call it."""

    method: str
    path: str  # {} matches one segment, and {...} the rest
    handler: Handler
    audience: Audience = "tenant"


async def _send_options(request: ApiRequest) -> None:
    request.http.respond(200, b"", "text/plain")


_OPTIONS = ApiRoute("OPTIONS", "*", _send_options, "anyone")


class Routes:
    """The table of all HTTP routes."""

    def __init__(
        self,
        gateway: Gateway,
        memory: BodyMemory,
        settings: Settings,
        routes: Iterable[ApiRoute],
    ) -> None:
        self._gateway, self._memory, self._origins = gateway, memory, settings.cors_origin
        self._max_body_bytes = settings.limits.body_bytes
        self._exact: dict[str, dict[str, ApiRoute]] = {}
        self._patterns: dict[re.Pattern[str], dict[str, ApiRoute]] = {}
        for route in routes:
            if "{" in route.path:
                pattern = re.compile(route.path.replace("{...}", "(.+)").replace("{}", "([^/]+)"))
                methods = self._patterns.setdefault(pattern, {})
            else:
                methods = self._exact.setdefault(route.path, {})
            methods[route.method] = route
            if route.method == "GET":
                methods["HEAD"] = route

    async def handle(self, http: HttpExchange) -> None:
        request_id = read_request_id(http.headers)
        http.response_headers = f"x-request-id: {request_id}\r\n"
        if is_anthropic(http.path):
            http.response_headers += f"request-id: {request_id}\r\n"
        if self._origins:
            allow_origin(http, self._origins)
        try:
            if http.refusal is not None:
                raise http.refusal
            route, argument = self._find(http)
            caller = _NOBODY
            if route.audience != "anyone":
                caller = self._gateway.identify(http.headers)
                _REQUIRE[route.audience](caller)
            if self._memory.is_tight and route.audience == "tenant":
                self._memory.check(caller.tenant)
            hold = Hold(self._memory, caller.tenant)
            try:
                await route.handler(
                    ApiRequest(http, request_id, caller, argument, hold, self._max_body_bytes)
                )
                if http.write_paused:  # Only the reply is left, and its caller is slow to read it.
                    hold.release()
                    http.on_backpressure = None
                    await http.wait_until_sent(hold)
            finally:
                hold.release()
        except RouterError as error:
            _send_error(http, error.detached(), request_id)
        except Exception:
            log.exception("call_crashed", request_id=request_id)
            _send_error(http, internal_error(), request_id)

    def _find(self, http: HttpExchange) -> tuple[ApiRoute, str]:
        path, argument = http.path, ""
        methods = self._exact.get(path)
        if methods is None:
            path = _ESCAPED_PLAIN.sub(lambda escape: unquote(escape[0]), path)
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
            if (http.method, path) == ("OPTIONS", "*"):
                return _OPTIONS, ""
            hint = " The base URL should end in /v1." if f"/v1{path}" in self._exact else ""
            if path.startswith("/v1/v1/messages"):
                hint = " For Anthropic's clients the base URL should not end in /v1."
            raise RouterError("not_found", f"There is no route {http.path[:200]}.{hint}")
        if http.method not in methods:
            allowed = ", ".join(methods)
            http.response_headers += f"allow: {allowed}\r\n"
            if http.method == "OPTIONS":
                return _OPTIONS, ""
            raise RouterError("method_not_allowed", f"{path[:200]} takes {allowed}.")
        return methods[http.method], argument


def _send_error(http: HttpExchange, error: RouterError, request_id: str) -> None:
    if http.started:
        return
    if error.retry_after:
        http.response_headers += f"retry-after: {error.retry_after}\r\n"
    elif error.kind == "invalid_api_key":
        http.response_headers += "www-authenticate: Bearer\r\n"
    elif error.kind == "conflict":
        http.response_headers += "x-should-retry: false\r\n"
    elif error.kind == "unsupported_encoding":
        http.response_headers += "accept-encoding: identity\r\n"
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

"""Serves the dashboard. The page holds no data, so only its state needs a key."""

from collections.abc import Iterator
from functools import partial
from importlib.resources import files

from crossdock_router.edges.dashboard.state import DashboardState
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = (
    "content-security-policy: default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'\r\nx-content-type-options: nosniff\r\ncache-control: no-cache\r\n"
)


class DashboardRoutes:
    def __init__(self, state: DashboardState) -> None:
        self._state = state

    def routes(self) -> Iterator[ApiRoute]:
        yield ApiRoute("GET", "/dashboard/state", self._send_state, "admin")
        for file in files("crossdock_router.edges.dashboard").joinpath("static").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
                yield ApiRoute("GET", path, partial(_send_file, file.read_bytes(), kind), "anyone")

    async def _send_state(self, request: ApiRequest) -> None:
        request.http.response_headers += "cache-control: no-store\r\n"
        request.http.respond_json(await self._state.read())


async def _send_file(content: bytes, kind: str, request: ApiRequest) -> None:
    request.http.response_headers += _PAGE_HEADERS
    request.http.respond(200, content, f"{kind}; charset=utf-8")

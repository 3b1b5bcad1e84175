"""Serves the dashboard. The page holds no data, so only the data's routes need a key."""

import re
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files

from crossdock_router.edges.dashboard.lookups import Lookups
from crossdock_router.edges.dashboard.recent import Json
from crossdock_router.edges.dashboard.state import DashboardState
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute
from crossdock_router.errors import invalid
from crossdock_router.store import clock
from crossdock_router.store.keys import DAY, HOUR

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = (
    "content-security-policy: default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'\r\nx-content-type-options: nosniff\r\ncache-control: no-cache\r\n"
)

Query = dict[str, str]
Reader = Callable[[Query], Awaitable[Json]]


class DashboardRoutes:
    """The routes of the dashboard's static files and of its data."""

    def __init__(self, state: DashboardState, lookups: Lookups) -> None:
        self._state, self._lookups = state, lookups

    def routes(self) -> Iterator[ApiRoute]:
        state, lookups = self._state, self._lookups
        readers: dict[str, Reader] = {
            "state": lambda _: state.read(),
            "jobs": lambda query: lookups.jobs(_page(query), query.get("show") == "ended"),
            "spend": lambda query: lookups.spend(_period(query), query.get("by", "pool")),
            "calls": lambda query: lookups.calls(query.get("id", "").strip(), _list(query)),
            "runs": lambda _: lookups.runs(),
            "history": lambda query: lookups.history(_page(query), state.version),
        }
        for name, read in readers.items():
            yield ApiRoute("GET", f"/dashboard/{name}", partial(_send_data, read), "admin")
        for file in files("crossdock_router.edges.dashboard").joinpath("static").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
                yield ApiRoute("GET", path, partial(_send_file, file.read_bytes(), kind), "anyone")


def _page(query: Query) -> int:
    if not re.fullmatch("[1-9][0-9]{0,5}", page := query.get("page", "1")):
        raise invalid("page must be a whole number from 1 to 999999.", "page")
    return int(page)


def _list(query: Query) -> str:
    if (name := query.get("list", "failed")) not in ("failed", "rejected"):
        raise invalid("list must be failed or rejected.", "list")
    return name


def _period(query: Query) -> float:
    """Returns the period in seconds. A month is the calendar month in UTC, as for budgets."""
    now = datetime.fromtimestamp(clock.now(), UTC)
    month = now - now.replace(day=1, hour=0, minute=0, second=1)
    periods = {"hour": HOUR, "day": DAY, "week": 7 * DAY, "month": month.total_seconds()}
    if (name := query.get("period", "hour")) not in periods:
        raise invalid(f"period must be one of {', '.join(periods)}.", "period")
    return max(0, periods[name])


async def _send_data(read: Reader, request: ApiRequest) -> None:
    request.http.response_headers += "cache-control: no-store\r\n"
    request.http.respond_json(await read(request.http.query))


async def _send_file(content: bytes, kind: str, request: ApiRequest) -> None:
    request.http.response_headers += _PAGE_HEADERS
    request.http.respond(200, content, f"{kind}; charset=utf-8")

"""Options and argument types that several commands share."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from crossdock._moments import is_moment, read_moment
from crossdock_policies.policy.durations import parse_duration
from crossdock_router.settings import Address

if TYPE_CHECKING:
    from crossdock import Client


class Parsed(click.ParamType[Any]):
    """A click type whose values come from a parsing function."""

    def __init__(self, name: str, parse: Callable[[str], Any], hint: str = "") -> None:
        self.name, self._parse, self._hint = name, parse, hint

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(f"{error}{self._hint}", param, ctx)


DURATION = Parsed("duration", parse_duration)
DEADLINE = Parsed(
    "time", lambda t: read_moment(t, time.time()) if is_moment(t) else parse_duration(t)
)
ADDRESS = Parsed("host:port", Address.parse, ", such as 127.0.0.1:8080.")
LANE = click.Choice(["interactive", "batch"])

max_usd = click.option(
    "--max-usd", type=click.FloatRange(0, min_open=True), metavar="N", help="Pause at this cost."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def pairs(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    for pair in given:
        if "=" not in pair.lstrip("="):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
    return {key.strip(): value for key, _, value in (pair.partition("=") for pair in given)}


labels = click.option(
    "--label", "labels", multiple=True, metavar="KEY=VALUE", callback=pairs, help="May be repeated."
)

_SERVER = "crossdock.server"


def _remember_server(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        context.meta[_SERVER] = value  # shared with subcommands, so it works in either place


server = click.option(
    "--server",
    metavar="H:P",
    expose_value=False,
    callback=_remember_server,
    help="The router's gRPC address; grpcs://H:P for TLS.  "
    "[default: CROSSDOCK_SERVER, or 127.0.0.1:50051]",
)


def connect() -> "Client":
    """A client that closes with the command. The key comes from CROSSDOCK_API_KEY."""
    from crossdock import Client

    context = click.get_current_context()
    try:
        return context.with_resource(Client(context.meta.get(_SERVER)))
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --server, passes a client first, and turns a failed call into one clear message."""

    @server
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from crossdock import CrossdockError

        try:
            command(connect(), **arguments)
        except CrossdockError as error:
            raise click.ClickException(str(error)) from None
        except UnicodeError:
            raise click.ClickException("An argument is not valid Unicode text.") from None
        except ValueError as error:  # the client's word for a bad argument or table
            raise click.ClickException(str(error)) from None
        except OverflowError as error:
            raise click.ClickException(f"An argument is too large: {error}.") from None

    return run

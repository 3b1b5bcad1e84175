"""Options and argument types that several commands share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from crossdock_router.settings import Address

if TYPE_CHECKING:
    from crossdock import Client


class _Duration(click.ParamType[float]):
    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        from crossdock_policies.policy.durations import parse_duration

        try:
            return parse_duration(value) if isinstance(value, str) else float(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _Address(click.ParamType[Address]):
    name = "host:port"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Address:
        try:
            return value if isinstance(value, Address) else Address.parse(value)
        except ValueError as error:
            self.fail(f"{error}, such as 127.0.0.1:8080.", param, ctx)


DURATION = _Duration()
ADDRESS = _Address()
LANE = click.Choice(["interactive", "batch"])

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
        except OverflowError as error:
            raise click.ClickException(f"An argument is too large: {error}.") from None

    return run

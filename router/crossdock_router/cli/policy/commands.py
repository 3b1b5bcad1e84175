"""`crossdock policy`, and its commands that change or show the live policy."""

import getpass
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import click

from crossdock import Client
from crossdock.v1 import admin_pb2
from crossdock_router.admin.messages import plain
from crossdock_router.cli import options
from crossdock_router.cli.output import moment, print_json, print_table, say
from crossdock_router.cli.policy import files as policy_files
from crossdock_router.cli.policy import preview as policy_preview

_VERSION = click.IntRange(1, 10**8)


def _edit_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that every edit has. Each is a field of the edit's request."""
    allows = "removing tenants or the last admin, or a rollback that gives access back"
    for option in (
        click.option("--note", "-m", default="", help="Why, for the history."),
        click.option("--force", is_flag=True, help=f"Allow {allows}."),
        click.option("--if-version", type=_VERSION, help="Refuse unless this one is live."),
    ):
        command = option(command)
    return command


@click.group()
@options.server
def policy() -> None:
    """Write, check, preview, apply and undo the policy."""


for command in (
    policy_files.init,
    policy_files.check,
    policy_files.schema,
    policy_preview.explain,
    policy_preview.diff,
):
    policy.add_command(command)


def _author() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()


def _print_live(version: admin_pb2.PolicyVersion, as_json: bool) -> None:
    if as_json:
        print_json(plain(version))
        return
    if version.already_live:
        say(f"Version {version.version} is live, and is the same as this file. No changes.")
    else:
        say(f"Version {version.version} is live.")
        for change in version.changes or ["No changes."]:
            say(f"  {change}")
    if version.HasField("guard_until"):
        say(f"The router guards it until {moment(version.guard_until)}. See `policy history`.")


@policy.command()
@click.argument("file")
@click.option(
    "--guard",
    type=options.DURATION,
    help="Watch errors and first-token time for this long, and roll back if they get worse.",
)
@_edit_options
@options.as_json
@options.with_client
def apply(client: Client, file: str, guard: float | None, as_json: bool, **edit: Any) -> None:
    """Make FILE the live policy on every replica."""
    text = policy_files.read_policy(file)[0]
    request = admin_pb2.ApplyPolicyRequest(text=text, filename=file, author=_author(), **edit)
    if guard is not None:
        request.guard.FromTimedelta(timedelta(seconds=guard))
    _print_live(client.call(client.admin.ApplyPolicy, request), as_json)


@policy.command()
@click.argument("version", type=_VERSION, required=False)
@_edit_options
@options.as_json
@options.with_client
def rollback(client: Client, version: int | None, as_json: bool, **edit: Any) -> None:
    """Go back to VERSION, or to the one before the live one. That makes a new version."""
    request = admin_pb2.RollbackPolicyRequest(to_version=version or 0, author=_author(), **edit)
    _print_live(client.call(client.admin.RollbackPolicy, request), as_json)


@policy.command()
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@options.as_json
@options.with_client
def history(client: Client, limit: int, as_json: bool) -> None:
    """Show who changed what and when, newest first."""
    request = admin_pb2.ListPolicyVersionsRequest(limit=limit)
    versions = client.call(client.admin.ListPolicyVersions, request).versions
    if as_json:
        print_json(plain(versions))
        return
    rows = (
        (v.version, moment(v.at), v.author, v.source, "\n".join(filter(None, [v.note, *v.changes])))
        for v in versions
    )
    print_table(["version", "when", "who", "how", "what"], rows)


@policy.command()
@click.argument("version", type=_VERSION, required=False)
@options.as_json
@options.with_client
def show(client: Client, version: int | None, as_json: bool) -> None:
    """Print the text of VERSION, or of the live policy."""
    found = client.call(client.admin.GetPolicy, admin_pb2.GetPolicyRequest(version=version or 0))
    if as_json:
        print_json(plain(found))
    else:
        click.echo(found.text, nl=False)

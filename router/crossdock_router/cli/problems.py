"""`crossdock problems`."""

import click

from crossdock import Client
from crossdock.v1 import admin_pb2
from crossdock_router.admin.messages import plain
from crossdock_router.cli import options
from crossdock_router.cli.output import moment, print_json, say


@click.command()
@options.as_json
@options.with_client
def problems(client: Client, as_json: bool) -> None:
    """List what is wrong now, with causes and next steps."""
    found = client.call(client.admin.ListProblems, admin_pb2.ListProblemsRequest()).problems
    if as_json:
        print_json(plain(found))
        return
    for problem in found:
        say(f"{problem.severity}: {problem.summary}, since {moment(problem.since)}")
        say(f"  cause    {problem.cause}")
        say(f"  affects  {problem.affects}")
        say(f"  next     {problem.next_step}")
    if not found:
        say("Nothing is wrong.")

"""`crossdock runs`."""

import click

from crossdock import Client
from crossdock_router.admin.runs import Row, by_run, summary_of
from crossdock_router.cli import options
from crossdock_router.cli.calls import fetch_calls
from crossdock_router.cli.output import (
    dollars_or_part,
    moment,
    note,
    print_json,
    print_table,
    seconds,
)


def _figures(row: Row) -> tuple[str, ...]:
    hits = f"{row['cached_tokens'] / row['prompt_tokens']:.0%}" if row["prompt_tokens"] else "-"
    tokens = f"{row['prompt_tokens']:,}", f"{row['completion_tokens']:,}"
    return (
        seconds(row["queue_seconds"]),
        *tokens,
        hits,
        dollars_or_part(row["usd"], row.get("known_usd", 0)),
    )


@click.command()
@click.argument("name", required=False, metavar="[ID]")
@click.option(
    "--limit", type=click.IntRange(1), default=20, show_default=True, help="Runs to list."
)
@options.as_json
@options.with_client
def runs(client: Client, name: str | None, limit: int, as_json: bool) -> None:
    """List recent runs of agents, or the calls of one."""
    found = by_run(fetch_calls(client, run=name or ""))
    figures = ["waited", "prompt", "output", "cached", "cost"]
    if name is None:
        rows = [summary_of(calls) for calls in found[:limit]]
        header = ["run", "tenant", "last call", "steps", "failed", *figures]
        cells = [(r["run"], r["tenant"], moment(r["at"]), r["steps"], r["failed"]) for r in rows]
    else:
        rows = [call for calls in found for call in calls[::-1]]
        if not rows:
            raise click.ClickException(f"No recent call is of the run {name!r}.")
        header = ["request", "tenant", "at", "endpoint", "outcome", *figures]
        cells = [
            (r["request_id"], r["tenant"], moment(r["at"]), _endpoint(r), r["outcome"])
            for r in rows
        ]
    if as_json:
        print_json(rows)
    elif rows:
        print_table(header, ((*c, *_figures(r)) for c, r in zip(cells, rows, strict=True)))
    else:
        note("No recent call names a run. Send the header x-crossdock-run to name one.")


def _endpoint(call: Row) -> str:
    return "{pool} {endpoint}".format(**call["attempts"][-1]) if call["attempts"] else "-"

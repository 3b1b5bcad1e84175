"""`crossdock runs`."""

from collections import defaultdict
from typing import Any

import click

from crossdock import Client
from crossdock_router.cli import options
from crossdock_router.cli.calls import fetch_calls
from crossdock_router.cli.output import dollars, moment, note, print_json, print_table, seconds

Row = dict[str, Any]


def _summary(calls: list[Row]) -> Row:
    """Of one run's calls, newest first."""
    sums = ("queue_seconds", "prompt_tokens", "cached_tokens", "completion_tokens")
    prices = [call["usd"] for call in calls if call["attempts"]]
    return {
        "run": calls[0]["run"],
        "tenant": calls[0]["tenant"],
        "at": calls[0]["at"],
        "steps": len(calls),
        "failed": sum(call["outcome"] != "ok" for call in calls),
        **{name: sum(call[name] for call in calls) for name in sums},
        "usd": None if None in prices else sum(prices),
    }


def _figures(row: Row) -> tuple[str, ...]:
    hits = f"{row['cached_tokens'] / row['prompt_tokens']:.0%}" if row["prompt_tokens"] else "-"
    tokens = f"{row['prompt_tokens']:,}", f"{row['completion_tokens']:,}"
    return seconds(row["queue_seconds"]), *tokens, hits, dollars(row["usd"])


@click.command()
@click.argument("name", required=False, metavar="[ID]")
@click.option(
    "--limit", type=click.IntRange(1), default=20, show_default=True, help="Runs to list."
)
@options.as_json
@options.with_client
def runs(client: Client, name: str | None, limit: int, as_json: bool) -> None:
    """List recent runs of agents, or the calls of one."""
    by_run: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for call in fetch_calls(client, run=name or ""):
        by_run[call["tenant"], call["run"]].append(call)
    figures = ["waited", "prompt", "output", "cached", "cost"]
    if name is None:
        rows = [_summary(calls) for calls in list(by_run.values())[:limit]]
        header = ["run", "tenant", "last call", "steps", "failed", *figures]
        cells = [(r["run"], r["tenant"], moment(r["at"]), r["steps"], r["failed"]) for r in rows]
    else:
        rows = [call for calls in by_run.values() for call in calls[::-1]]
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

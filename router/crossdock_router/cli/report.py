"""`crossdock report`."""

import csv
import sys
from datetime import timedelta
from typing import Any

import click

from crossdock import Client
from crossdock._tables.names import inert
from crossdock.v1 import admin_pb2
from crossdock_router.admin.messages import plain
from crossdock_router.cli import options
from crossdock_router.cli.output import (
    dollars,
    dollars_or_part,
    moment,
    print_json,
    print_table,
    say,
    seconds,
)


def fetch_report(client: Client, since: float, by: list[str]) -> dict[str, Any]:
    request = admin_pb2.GetReportRequest(by=by)
    request.since.FromTimedelta(timedelta(seconds=since))
    return dict(plain(client.call(client.admin.GetReport, request)))


def as_cell(value: object) -> object:
    return inert(value, keep_numbers=False) if isinstance(value, str) else value


def _print_csv(found: dict[str, Any]) -> None:
    measures = [
        f.name for f in admin_pb2.ReportRow.DESCRIPTOR.fields if f.name not in ("kind", "group")
    ]
    # With quotes, a semicolon cannot start a new cell where that is the separator.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    sys.stdout.write(",".join(_heading(name) for name in [*found["by"], "kind", *measures]) + "\n")
    for row in found["rows"]:
        groups = [as_cell(row["group"][name]) for name in found["by"]]
        writer.writerow([*groups, row["kind"], *(_measure(name, row[name]) for name in measures)])


def _heading(name: str) -> str:
    return name if name.isidentifier() else '"' + name.replace('"', '""') + '"'


def _measure(name: str, value: float | None) -> float | str:
    if value is None:
        return "unknown" if name in ("usd", "savings_usd") else ""
    return round(value, 9)


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value * 1000:,.1f} ms"


def _print_canary(found: dict[str, Any]) -> None:
    def cells(side: dict[str, Any]) -> list[str]:
        return [
            f"{side['requests']:,}",
            "-" if side["error_rate"] is None else f"{side['error_rate']:.1%}",
            seconds(side["mean_first_token_seconds"]),
            _milliseconds(side["mean_output_token_seconds"]),
            dollars(side["usd_per_million_tokens"]),
        ]

    say(f"\nCanary of the {found['lane']} lane, for {found['model']}\n")
    sides = ("canary", "rest")
    print_table(
        [
            "",
            *(f"{side} ({', '.join(found[side]['pools']) or 'none'})" for side in sides),
            "verdict",
        ],
        zip(
            ["requests", "errors", "first token", "each output token", "$/M tokens"],
            *(cells(found[side]) for side in sides),
            ["", found["errors"], found["first_token"], found["output_token"], ""],
            strict=True,
        ),
    )


def _print_table(found: dict[str, Any]) -> None:
    say(f"From {moment(found['start'])} to {moment(found['end'])}\n")
    measures = ["requests", "tokens in", "tokens out", "queue", "first token", "cost", "$/M tokens"]
    print_table(
        [*found["by"], "kind", *measures, "saved"],
        (
            (
                *(row["group"][name] or "-" for name in found["by"]),
                row["kind"],
                *(f"{row[name]:,}" for name in ("requests", "prompt_tokens", "completion_tokens")),
                seconds(row["mean_queue_seconds"]),
                seconds(row["mean_first_token_seconds"]),
                dollars_or_part(row["usd"], row["known_usd"]),
                dollars(row["usd_per_million_tokens"]) if row["kind"] == "work" else "-",
                dollars(row["savings_usd"]),
            )
            for row in found["rows"]
        ),
    )
    say(f"\nTotal cost: {dollars_or_part(found['total_usd'], found['known_usd'])}")
    if found["savings_usd"] is not None or found["notes"]:
        say(f"Saved against running all on the interactive pool: {dollars(found['savings_usd'])}")
    say("\n".join([f"Method: {found['method']} Times are means.", *found["notes"]]))
    for comparison in found["canaries"]:
        _print_canary(comparison)


@click.command()
@click.option("--since", type=options.DURATION, default="24h", show_default=True)
@click.option(
    "--by",
    multiple=True,
    metavar="GROUP",
    help="pool, model, lane, tenant, job, device, via, label or label:NAME; may be repeated.  "
    "[default: pool]",
)
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.with_client
def report(client: Client, since: float, by: tuple[str, ...], as_json: bool, as_csv: bool) -> None:
    """Show tokens, time and dollars, what routing saved, and how a canary compares."""
    if as_json and as_csv:
        raise click.UsageError("Choose --json or --csv.")
    found = fetch_report(client, since, [name.strip() for text in by for name in text.split(",")])
    (print_json if as_json else _print_csv if as_csv else _print_table)(found)

"""`crossdock calls`."""

import json
from typing import Any

import click

from crossdock import Client
from crossdock.v1 import admin_pb2
from crossdock_policies.facts import Facts
from crossdock_policies.sim.recorded import RecordedCall
from crossdock_router.admin.messages import plain
from crossdock_router.cli import options
from crossdock_router.cli.output import moment, print_fields, print_json, print_table, say, seconds


def fetch_calls(
    client: Client, request_id: str = "", limit: int = 0, run: str | None = None, prefix: str = ""
) -> list[dict[str, Any]]:
    request = admin_pb2.ListCallsRequest(
        request_id=request_id, limit=limit, run=run, request_id_prefix=prefix
    )
    pages = client.call_stream(client.admin.ListCalls, request)
    return [plain(call) for page in pages for call in page.calls]


def as_recorded(call: dict[str, Any]) -> RecordedCall:
    seen = {name: call[name] for name in Facts.__struct_fields__ if name in call}
    seen["prompt_tokens"] = call["estimated_prompt_tokens"]
    seen["lane_hint"] = call["lane_hint"] or None
    return RecordedCall(
        call["at"],
        Facts(**seen),
        frozenset(call["needs"]),
        call["pool_pin"] or None,
        _pool(call),
        call["completion_tokens"],
        call["first_token_seconds"],
        call["seconds"],
        tuple(call["prefix"]),
    )


def _pool(call: dict[str, Any]) -> str:
    return call["attempts"][-1]["pool"] if call["attempts"] else ""


def _print_call(call: dict[str, Any]) -> None:
    attempts = {
        f"attempt {n}": f"{a['pool']} {a['endpoint']} ({a['via']}): {a['outcome']} "
        f"after {seconds(a['seconds'])}"
        for n, a in enumerate(call["attempts"], 1)
    }
    print_fields(
        {
            "request": call["request_id"],
            "at": moment(call["at"]),
            "outcome": call["outcome"],
            "tenant": call["tenant"],
            "run": call["run"],
            "model": call["model"],
            "lane": call["lane"] + (", eval" if call["eval"] else ""),
            "rule": f"{call['rule']} (policy version {call['policy_version']})",
            "pool": _pool(call),
            "queue time": seconds(call["queue_seconds"]),
            "first token": seconds(call["first_token_seconds"]),
            "total time": seconds(call["seconds"]),
            "tokens": f"{call['prompt_tokens']:,} in, {call['completion_tokens']:,} out",
            **attempts,
        }
    )


@click.command()
@click.argument("request_id", required=False)
@click.option("--limit", type=click.IntRange(1, 2**31 - 1), help="[default: 20; a trace has all]")
@click.option("--trace", is_flag=True, help="Print the record as a trace for `simulate`.")
@options.as_json
@options.with_client
def calls(
    client: Client, request_id: str | None, limit: int | None, trace: bool, as_json: bool
) -> None:
    """List recent calls, or show one's rule, pool, queue time and attempts by its REQUEST_ID."""
    found = fetch_calls(client, request_id or "", limit or (0 if trace else 20))
    if request_id and not found:
        found = fetch_calls(client, limit=100, prefix=request_id)
        if len(ids := {call["request_id"] for call in found}) > 1:
            some = ", ".join(sorted(ids)[:3])
            raise click.ClickException(
                f"Several calls' ids start with {request_id}, such as {some}."
            )
    if request_id and not found:
        raise click.ClickException(f"No call {request_id} is in the record of recent calls.")
    if trace:
        from crossdock_policies.sim.traces import trace_line

        recorded = sorted(map(as_recorded, found), key=lambda call: call.at)
        for call in recorded:
            click.echo(json.dumps(trace_line(call, recorded[0].at)))
    elif as_json:
        print_json(found)
    elif request_id:
        for call_found in found:
            _print_call(call_found)
            say()
    else:
        print_table(
            ["request", "at", "outcome", "lane", "rule", "pool", "queue", "first token", "total"],
            (
                (
                    *(c["request_id"], moment(c["at"]), c["outcome"], c["lane"], c["rule"]),
                    _pool(c),
                    *map(seconds, (c["queue_seconds"], c["first_token_seconds"], c["seconds"])),
                )
                for c in found
            ),
        )

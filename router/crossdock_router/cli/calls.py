"""`crossdock calls`."""

import json
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import repeat, takewhile
from typing import Any

import click

from crossdock import Client
from crossdock.v1 import admin_pb2
from crossdock.v1.jobs_pb2 import Job
from crossdock_policies.facts import Facts
from crossdock_policies.sim.recorded import LineOf, RecordedCall
from crossdock_router.accounting.labels import PARITY_LABEL
from crossdock_router.admin.messages import plain
from crossdock_router.cli import options
from crossdock_router.cli.output import moment, print_fields, print_json, print_table, say, seconds
from crossdock_router.store.keys import DAY


def fetch_calls(
    client: Client, request_id: str = "", limit: int = 0, run: str | None = None, **filters: Any
) -> list[dict[str, Any]]:
    """`filters` are further fields of `ListCallsRequest`."""
    request = admin_pb2.ListCallsRequest(request_id=request_id, limit=limit, run=run, **filters)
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


def is_check(labels: Mapping[str, str]) -> bool:
    """Whether these labels mark one of the router's own checks."""
    return PARITY_LABEL in labels.items()


def _print_trace(found: list[dict[str, Any]], jobs: Iterable[Job]) -> None:
    from crossdock_policies.sim.traces import job_line, trace_line

    recorded = [as_recorded(call) for call in found if not is_check(call["labels"])]
    # Jobs are kept for far longer than calls, and the older ones would replay with no chat.
    since = min((call.at for call in recorded), default=0) - DAY
    ran = [job for job in takewhile(lambda job: job.created_at >= since, jobs) if job.completed]
    start = min([call.at for call in recorded] + [job.created_at for job in ran], default=0)
    lines = [(trace_line(call, start), 1) for call in recorded]
    for job in ran:
        sizes = (job.usage.prompt_tokens, job.usage.completion_tokens)
        prompt, output = (round(tokens / job.completed) for tokens in sizes)
        of = LineOf(job.id, max(1.0, job.deadline_at - job.created_at))
        line = job_line(job.created_at - start, prompt, output, of, job.pool or None)
        lines.append((line, lines_to_serve(job)))
    for line, count in sorted(lines, key=lambda pair: pair[0]["timestamp"]):
        sys.stdout.writelines(repeat(json.dumps(line) + "\n", count))


def lines_to_serve(job: Job) -> int:
    """The job's lines that count as demand. Lines that expired were wanted, so they do."""
    is_wanted = job.status == "expired" or not job.ended
    return job.total if is_wanted else job.completed


def _pool(call: dict[str, Any]) -> str:
    return call["attempts"][-1]["pool"] if call["attempts"] else ""


def _print_call(call: dict[str, Any]) -> None:
    attempts = {
        f"attempt {n}": f"{a['pool']} {a['endpoint']} ({a['via']}): {a['outcome']} "
        f"after {seconds(a['seconds'])}{a['message'] and ': '}{a['message']}"
        for n, a in enumerate(call["attempts"], 1)
    }
    has_ended = call["outcome"] not in ("queued", "running")
    tokens = f"{call['prompt_tokens']:,} in, {call['completion_tokens']:,} out"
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
            "total time" if has_ended else "time so far": seconds(call["seconds"]),
            "tokens": tokens if has_ended else None,
            **attempts,
        }
    )


def _print_list(found: list[dict[str, Any]], with_messages: bool) -> None:
    def cells(call: dict[str, Any]) -> list[str]:
        times = (call[name] for name in ("queue_seconds", "first_token_seconds", "seconds"))
        message = call["attempts"][-1]["message"] if call["attempts"] else ""
        return [
            *(call["request_id"], moment(call["at"]), call["outcome"], call["lane"], call["rule"]),
            _pool(call),
            *map(seconds, times),
            *[message] * with_messages,
        ]

    headings = ["request", "at", "outcome", "lane", "rule", "pool", "queue", "first token", "total"]
    print_table(headings + ["message"] * with_messages, map(cells, found))


@click.command()
@click.argument("request_id", required=False)
@click.option("--limit", type=click.IntRange(1, 2**31 - 1), help="[default: 20; a trace has all]")
@click.option("--trace", is_flag=True, help="Print calls and job lines as a trace for `simulate`.")
@click.option("--failed", is_flag=True, help="Only calls that the fleet failed, or kept waiting.")
@click.option("--rejected", is_flag=True, help="Only errors that callers caused.")
@options.as_json
@options.with_client
def calls(
    client: Client,
    request_id: str | None,
    limit: int | None,
    trace: bool,
    failed: bool,
    rejected: bool,
    as_json: bool,
) -> None:
    """List recent calls, or show one's rule, pool, queue time and attempts by its REQUEST_ID.

    A call that is still queued or running is found by its id too, on any replica.
    """
    if failed and rejected:
        raise click.UsageError("Choose --failed or --rejected.")
    name = "failed" if failed else "rejected" if rejected else "all"
    fetch = partial(fetch_calls, client, list=name, include_running=not trace)
    found = fetch(request_id or "", limit or (0 if trace else 20))
    if request_id and not found:
        found = fetch(limit=100, request_id_prefix=request_id)
        if len(ids := {call["request_id"] for call in found}) > 1:
            some = ", ".join(sorted(ids)[:3])
            raise click.ClickException(
                f"Several calls' ids start with {request_id}, such as {some}."
            )
    if request_id and not found:
        raise click.ClickException(f"No call {request_id} is running, or among the recent calls.")
    if trace:
        is_whole = not (request_id or limit) and name == "all"
        _print_trace(found, client.list_jobs() if is_whole else ())
    elif as_json:
        print_json(found)
    elif request_id:
        for call_found in found:
            _print_call(call_found)
            say()
    else:
        _print_list(found, with_messages=name != "all")

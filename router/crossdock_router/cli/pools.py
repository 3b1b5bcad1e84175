"""`crossdock pools`."""

import time
from collections import Counter
from collections.abc import Sequence

import click

from crossdock import Client
from crossdock.v1 import admin_pb2
from crossdock_policies.policy.durations import format_duration
from crossdock_router.admin.messages import plain
from crossdock_router.cli import options
from crossdock_router.cli.output import note, print_json, print_table

_one_endpoint = click.option(
    "--endpoint", metavar="URL", default="", help="Only this endpoint, as `--json` lists it."
)


def _state(pool: admin_pb2.Pool) -> str:
    if pool.draining:
        return "draining" if pool.running else "drained"
    if any(endpoint.healthy for endpoint in pool.endpoints):
        return "up"
    return "starting" if pool.starting else "down"


def _scaling(pool: admin_pb2.Pool) -> str:
    facts = []
    if pool.starting:
        facts.append(f"{pool.starting:,} starting")
    if pool.shortage:
        facts.append(pool.shortage)
    elif pool.overdue:
        facts.append(f"{pool.overdue:,} asked for and overdue, so check the autoscaler's limit")
    if pool.HasField("start_seconds"):
        source = "measured" if pool.start_measured else "start_time"
        facts.append(f"a start takes {format_duration(round(pool.start_seconds, 1))} ({source})")
    return "; ".join(facts)


def _device(pool: admin_pb2.Pool) -> str:
    reported = sorted({endpoint.device for endpoint in pool.endpoints if endpoint.device})
    if reported and reported != [pool.accelerator]:
        return f"{', '.join(reported)} (the policy says {pool.accelerator})"
    return f"{pool.accelerator} {pool.chip}".strip()


def show_pools(found: Sequence[admin_pb2.Pool], as_json: bool) -> None:
    if as_json:
        print_json(plain(found))
        return
    print_table(
        ["pool", "state", "device", "lanes", "healthy", "slots", "models"],
        (
            (
                pool.name,
                _state(pool),
                _device(pool),
                ", ".join(pool.roles),
                f"{sum(endpoint.healthy for endpoint in pool.endpoints)}/{len(pool.endpoints)}",
                f"{pool.running}/{pool.capacity}",
                ", ".join(pool.models),
            )
            for pool in found
        ),
    )
    for pool in found:
        if scaling := _scaling(pool):
            note(f"{pool.name} endpoints: {scaling}")
        for why in sorted({endpoint.why_restarts for endpoint in pool.endpoints} - {""}):
            note(f"{pool.name}: {why}")
        for why, count in Counter(endpoint.why_no_tools for endpoint in pool.endpoints).items():
            if why:
                share = f"{count}/{len(pool.endpoints)}"
                note(f"{pool.name}: {share} endpoints cannot call tools; {why}")
        for endpoint in pool.endpoints:
            if endpoint.draining:
                state = "draining" if endpoint.running else "drained"
                note(f"{pool.name} {endpoint.url} is {state}")
            if endpoint.problem:
                state = "" if endpoint.problem.startswith("ejected for ") else "down: "
                note(f"{pool.name} {endpoint.url} is {state}{endpoint.problem}")


@click.group(invoke_without_command=True)
@options.as_json
@options.with_client
def pools(client: Client, as_json: bool) -> None:
    """Show the fleet, or drain a pool or an endpoint."""
    if click.get_current_context().invoked_subcommand is None:
        found = client.call(client.admin.ListPools, admin_pb2.ListPoolsRequest())
        show_pools(found.pools, as_json)
        for error in found.plugin_errors:
            times = f" ({error.count:,} errors so far)" if error.count > 1 else ""
            note(f"The plug-in {error.plugin} {error.latest}{times}")


def _set_drained(client: Client, pool: str, url: str, drained: bool) -> Sequence[admin_pb2.Pool]:
    request = admin_pb2.DrainPoolRequest(pool=pool, endpoint=url, drain=drained)
    return client.call(client.admin.DrainPool, request).pools


@pools.command()
@click.argument("pool")
@_one_endpoint
@click.option("--wait", is_flag=True, help="Return once its last work has finished.")
@options.as_json
@options.with_client
def drain(client: Client, pool: str, endpoint: str, wait: bool, as_json: bool) -> None:
    """Let a pool or an endpoint finish its work, and give it no more."""
    found = _set_drained(client, pool, endpoint, True)
    while wait:
        time.sleep(1)  # long enough for every replica to hear of it and to report back
        found = client.list_pools()
        members = (each for other in found if other.name == pool for each in other.endpoints)
        wait = any(each.running for each in members if each.draining or not endpoint)
    show_pools(found, as_json)


@pools.command()
@click.argument("pool")
@_one_endpoint
@options.as_json
@options.with_client
def undrain(client: Client, pool: str, endpoint: str, as_json: bool) -> None:
    """Put a drained pool or endpoint back in service."""
    show_pools(_set_drained(client, pool, endpoint, False), as_json)

"""The `policy` commands that show what a policy would do: explain and diff."""

from collections.abc import Sequence
from typing import Any

import click
import msgspec

from crossdock import Client, CrossdockError
from crossdock.v1 import admin_pb2
from crossdock_backends.routes import PATHS
from crossdock_policies.encoding import decode_text
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.plugins import PluginError, load_plugin
from crossdock_policies.policy.load import PolicyError, load_stored_policy
from crossdock_policies.policy.schema import Policy
from crossdock_policies.preview import diff as replays
from crossdock_policies.preview.changes import describe_changes
from crossdock_policies.preview.endpoints import endpoints_under
from crossdock_policies.preview.explain import Explanation
from crossdock_policies.preview.explain import explain as explain_request
from crossdock_router.calls.bodies import edit_body, read_body
from crossdock_router.calls.hints import read_hints
from crossdock_router.calls.request import Sender, parse_request
from crossdock_router.cli import options
from crossdock_router.cli.calls import as_recorded, fetch_calls
from crossdock_router.cli.output import dollars, note, print_json, print_table, say, seconds
from crossdock_router.cli.policy.files import read_policy
from crossdock_router.errors import RouterError

_REPLAYED_CALLS = 20_000


def _live_policy(client: Client, warn: bool = True) -> tuple[int, Policy]:
    live = client.call(client.admin.GetPolicy, admin_pb2.GetPolicyRequest())
    policy = load_stored_policy(live.text, f"version {live.version}")
    for entry in policy.plugins if warn else ():
        try:
            load_plugin(entry.name, entry.options)
        except PluginError as error:
            note(f"Warning: here, the live version allows no request: {error}")
    return live.version, policy


def _statuses(pools: Sequence[admin_pb2.Pool]) -> list[EndpointStatus]:
    return [
        EndpointStatus(
            pool.name,
            endpoint.url,
            endpoint.healthy,
            frozenset(endpoint.models) or None,
            frozenset(endpoint.features),
            "operator" if pool.draining else None,
            contexts=dict(endpoint.contexts),
        )
        for pool in pools
        for endpoint in pool.endpoints
    ]


@click.command()
@click.argument("file", required=False)
@click.option("--request", type=click.File("rb"), help="A file with a request's JSON body.")
@click.option("--route", type=click.Choice(list(PATHS)), help="[default: from the body, or chat]")
@click.option("--model")
@click.option("--tenant", default="")
@click.option("--lane", type=options.LANE, help="The caller's hint.")
@click.option("--pool", help="The caller's pin.")
@click.option("--eval", "is_eval", is_flag=True)
@click.option("--deadline", type=options.DURATION)
@click.option("--prompt-tokens", type=click.IntRange(0))
@click.option("--max-tokens", type=click.IntRange(0))
@click.option("--service-tier")
@click.option("--stream", is_flag=True, default=None)
@click.option("--job", is_flag=True, help="As a line of a job.")
@options.labels
@click.option("--header", "headers", multiple=True, metavar="NAME=VALUE", callback=options.pairs)
@options.as_json
@options.with_client
def explain(client: Client, file: str | None, as_json: bool, **sample: Any) -> None:
    """Show a sample request's rule, and the filters, tiers and scorers that place it.

    It uses FILE, or else the live policy. With FILE it needs no router.
    """
    policy = live = read_policy(file)[1] if file else _live_policy(client)[1]
    try:
        statuses = _statuses(client.list_pools())
        live = _live_policy(client, warn=False)[1] if file else policy
    except (CrossdockError, PolicyError) as error:
        note(f"Health and models are unknown. {error}")
        statuses = []
    try:
        found = _explain(policy, endpoints_under(policy, live, statuses), sample)
    except RouterError as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        print_json(msgspec.to_builtins(found))
        return
    say(f"Lane {found.lane}, by rule {found.rule}{'; an eval' if found.eval else ''}.\n")
    if found.rules:
        print_table(["rule", "outcome"], ((rule.name, rule.why) for rule in found.rules))
        say()
    print_table(["filter", "keeps an endpoint that"], ((f.name, f.about) for f in found.filters))
    say()
    rows = (
        (pool.name, f"taken, tier {pool.tier}" if pool.taken else "dropped", pool.why)
        for pool in found.pools
    )
    print_table(["pool", "", "why"], rows)
    say()
    scorers = ((scorer.name, f"{scorer.weight:g}", scorer.about) for scorer in found.scorers)
    print_table(["scorer", "weight", "prefers an endpoint if"], scorers)
    if found.refusal:
        say(f"\nThe call would be refused: {found.refusal}")


def _explain(policy: Policy, fleet: list[EndpointStatus], sample: dict[str, Any]) -> Explanation:
    data = decode_text(sample["request"].read()).encode() if sample["request"] else b"{}"
    read_body(data)
    flags = ("model", "max_tokens", "service_tier", "stream")
    data = edit_body(data, {f: sample[f] for f in flags if sample[f] is not None})
    served = [m for pool in policy.pools.values() for m in pool.models or ()]
    served += sorted(model for status in fleet for model in status.models or ())
    route = sample["route"] or ("completions" if read_body(data).prompt else "chat")
    headers = {name.lower(): value for name, value in sample["headers"].items()}
    headers.pop("authorization", None)
    headers.pop("x-api-key", None)
    hints = read_hints(headers)
    hints.lane, hints.pool = sample["lane"] or hints.lane, sample["pool"] or hints.pool
    hints.deadline = sample["deadline"] or hints.deadline
    hints.eval |= sample["is_eval"]
    hints.labels |= sample["labels"]
    if sample["tenant"] and sample["tenant"] not in policy.tenants:
        note(f"Warning: the policy has no tenant {sample['tenant']}.")
    model = next(iter(served), "any")
    sender = Sender(sample["tenant"], headers, hints, policy.aliases, False, lambda _: model)
    request = parse_request("", route, data, sender)
    tokens = request.prompt_tokens if sample["prompt_tokens"] is None else sample["prompt_tokens"]
    facts = msgspec.structs.replace(request, job=sample["job"], prompt_tokens=tokens)
    return explain_request(policy, facts, request.needs, hints.pool, fleet)


@click.command()
@click.argument("file")
@click.option("--against", metavar="FILE", help="Compare with this file, and need no router.")
@options.as_json
@options.with_client
def diff(client: Client, file: str, against: str | None, as_json: bool) -> None:
    """Say how FILE differs from the live policy, and replay recent calls under both."""
    new, version, replay = read_policy(file)[1], None, None
    if against:
        old = read_policy(against)[1]
    else:
        version, old = _live_policy(client)
        if calls := [as_recorded(call) for call in fetch_calls(client, limit=_REPLAYED_CALLS)]:
            replay = replays.replay_change(old, new, calls, _statuses(client.list_pools()))
    changes = describe_changes(old, new)
    if as_json:
        found = {"live_version": version, "changes": changes, "replay": replay}
        print_json(msgspec.to_builtins(found))
        return
    say(f"Against {against or f'the live version {version}'}:")
    say("\n".join(f"  {change}" for change in changes or ["No changes."]))
    if changes and replay:
        _print_replay(replay)
    elif changes and not against:
        say("\nThere are no recent calls to replay.")


def _print_replay(replay: replays.ChangeReplay) -> None:
    say(f"\n{replay.moved:,} of {replay.calls:,} recent calls would move.")
    for move in replay.moves:
        say(f"  {move.calls:,} from {move.source} to {move.target}")
    say()
    measures = (
        ("cost of the fleet", "usd", dollars),
        ("cost of these calls", "usd_of_calls", dollars),
        ("first token, median", "first_token_p50", seconds),
        ("first token, p95", "first_token_p95", seconds),
        ("whole call, p95", "call_seconds_p95", seconds),
    )
    rows = [
        (label, show(getattr(replay.before, name)), show(getattr(replay.after, name)))
        for label, name, show in measures
    ]
    refused = ("refused calls", replay.before.refused, replay.after.refused)
    print_table(["simulated", "now", "after the edit"], [*rows, refused])

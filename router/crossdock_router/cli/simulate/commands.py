"""`crossdock simulate`: reach a verdict, replay traces, size a fleet, or fit a profile."""

import os
from pathlib import Path
from typing import Any

import click

from crossdock import CrossdockError
from crossdock_policies.encoding import decode_text
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.autoscaler import SpotMarket
from crossdock_policies.sim.comparison import compare, size_all
from crossdock_policies.sim.day.sizing import DaySizer
from crossdock_policies.sim.day.verdict import reach_verdict
from crossdock_policies.sim.hardware.models import ModelError
from crossdock_policies.sim.sizing import SizingError
from crossdock_policies.sim.spot import read_availability
from crossdock_policies.sim.traces import TraceCall, TraceError, read_trace
from crossdock_policies.sim.workload import Workload, build_workload
from crossdock_policies.suggest import suggest
from crossdock_router.cli.calls import fetch_calls
from crossdock_router.cli.options import as_json, connect, server
from crossdock_router.cli.policy.files import read_policy
from crossdock_router.cli.simulate import plot, report, verdict, written_policy
from crossdock_router.cli.simulate.fit import measure_profile, recorded_profile
from crossdock_router.cli.simulate.hardware import with_model
from crossdock_router.cli.simulate.options import DAY, TRACES, declare, first_given
from crossdock_router.cli.simulate.progress import Progress
from crossdock_router.cli.simulate.question import read_question

_MAX_ENDPOINTS = 10_000
_LONGEST_TRACE_SECONDS = 366 * 86_400


@click.command(
    epilog="""\b
Examples:
  crossdock simulate --model qwen3-32b --calls-per-second 5 --gpu-price 6 --tpu-price 2.70
  crossdock simulate --policy policy.yaml --interactive chat.csv --batch jobs.csv
  crossdock simulate --policy policy.yaml --interactive chat.csv --batch jobs.csv --size
  crossdock simulate --fit http://127.0.0.1:8001"""
)
@declare
@server
@as_json
def simulate(**options: Any) -> None:
    """Find the cheapest fleet of GPUs and TPUs, or replay traces through a policy.

    Every figure comes from a model of the engines, not from a measurement.
    """
    try:
        (_fit if options["fit"] or options["fit_pool"] else _simulate)(options)
    except (CrossdockError, ModelError, SizingError, TraceError) as error:
        raise click.ClickException(str(error)) from None


def _simulate(options: dict[str, Any]) -> None:
    if options["plot"]:
        plot.check_can_draw(options["plot"])
    traced, described = first_given(TRACES), first_given(DAY)
    if traced and described:
        raise click.UsageError(
            f"{described} is for a day with no traces; it cannot go with {traced}"
        )
    if described or (options["model"] and not traced):
        _verdict(options)
        return
    if options["policy"] is None or not (options["interactive"] or options["batch"]):
        raise click.UsageError(
            "give --policy, and a trace with --interactive or --batch; "
            "or give --model, --calls-per-second, --gpu-price and --tpu-price"
        )
    if options["size"] and (options["plot"] or options["endpoints"]):
        raise click.UsageError(
            "--size picks the endpoints; it takes neither --endpoints nor --plot"
        )

    policy = read_policy(str(options["policy"]))[1]
    workload = _workload(policy, options)
    policy, sources = with_model(policy, workload, options)
    (_size if options["size"] else _replay)(policy, workload, sources, options)


def _verdict(options: dict[str, Any]) -> None:

    if not options["baselines"]:
        raise click.UsageError("a verdict needs the baselines; leave out --no-baselines")
    question = read_question(options)
    if options["write_policy"]:
        written_policy.check_can_write(options["write_policy"])
    try:
        with Progress() as progress:
            sizer = DaySizer(question.policy, question.load, progress.on_replay)
            answer = reach_verdict(sizer, question.endpoint_price("tpu"), progress.on_stage)
    except SizingError as error:
        raise click.ClickException(
            f"{error}; raise --ttft or --tpot, or give more --chips"
        ) from None
    verdict.print_verdict(question, answer, sizer.workload.seconds, options["as_json"])
    if options["write_policy"]:
        written_policy.write(question, answer.fleet, options["write_policy"])
    if options["plot"]:
        plot.draw_verdict(question, sizer, answer, options["plot"])


def _replay(
    policy: Policy, workload: Workload, sources: dict[str, str], options: dict[str, Any]
) -> None:

    counts, market = _counts(policy, options["endpoints"]), _market(policy, options)
    for name, pool in policy.pools.items():
        if scale := pool.scale:
            limits = {"min": min(scale.min, counts[name]), "max": counts[name]}
            policy = policy.with_pools({name: {"scale": scale.model_copy(update=limits)}})
    with Progress() as progress:
        comparison, records = compare(
            policy, workload, counts, options["baselines"], progress.on_replay, market
        )
    report.print_comparison(policy, comparison, sources, options["as_json"])
    if options["plot"]:
        plot.draw(policy, records, options["plot"])


def _size(
    policy: Policy, workload: Workload, sources: dict[str, str], options: dict[str, Any]
) -> None:

    with Progress() as progress:
        sizing = size_all(policy, workload, options["baselines"], progress.on_replay)
    report.print_sizing(policy, sizing, sources, options["as_json"])
    if sizing.fleets["crossdock"] is None:
        raise click.ClickException("the search ended with no fleet that meets the goals")


def _fit(options: dict[str, Any]) -> None:

    variable = options["key_env"]
    key = os.environ.get(variable or "")
    if variable and not key:
        raise click.ClickException(f"the variable {variable} is not set")
    concurrency, chunk = options["concurrency"], options["prefill_chunk"]
    if options["fit"] and options["fit_pool"]:
        raise click.UsageError("give --fit or --fit-pool, not both")
    if options["fit"]:
        profile = measure_profile(options["fit"], options["model"], concurrency, chunk, key)
    else:
        profile = recorded_profile(fetch_calls(connect()), options["fit_pool"], chunk)
    if options["as_json"]:
        click.echo(profile.model_dump_json(exclude_unset=True))
        return
    click.echo("profile:")
    for name, value in profile.model_dump(exclude_unset=True).items():
        click.echo(f"  {name}: {value:.10g}")


def _read_trace(path: Path | None) -> list[TraceCall]:

    try:
        calls = read_trace(path.read_bytes(), str(path)) if path else []
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
    if calls and calls[-1].at > _LONGEST_TRACE_SECONDS:
        raise click.ClickException(f"{path}: the trace spans over a year; check its timestamps")
    return calls


def _workload(policy: Policy, options: dict[str, Any]) -> Workload:

    return build_workload(
        _read_trace(options["interactive"]),
        _read_trace(options["batch"]),
        job_every=options["job_every"],
        deadline=options["deadline"] or min(policy.lanes.batch.deadline, 3600),
        load=options["load"],
        keep_up=options["size"],
    )


def _market(policy: Policy, options: dict[str, Any]) -> SpotMarket:
    spot, traces = [name for name, pool in policy.pools.items() if pool.is_spot], {}
    for name, path in options["spot_trace"].items():
        if name not in spot:
            cause = suggest(name, spot) if spot else "no pool has `billing: spot`"
            raise click.BadParameter(
                f"{name!r} is no spot pool; {cause}", param_hint="--spot-trace"
            )
        try:
            traces[name] = read_availability(decode_text(Path(path).read_bytes()), path)
        except (OSError, UnicodeDecodeError) as error:
            raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return SpotMarket(traces, options["spot_notice"], options["spot_seed"])


def _counts(policy: Policy, given: tuple[str, ...]) -> dict[str, int]:
    counts = {n: p.scale.max if p.scale else len(p.endpoints) for n, p in policy.pools.items()}
    for item in (part for text in given for part in text.split(",")):
        name, _, number = (word.strip() for word in item.partition("="))
        if name not in counts:
            cause = f"unknown pool {name!r}; {suggest(name, counts)}"
        elif not number.isdecimal() or len(number) > 5 or int(number) > _MAX_ENDPOINTS:
            cause = f"expected {name}=N, with N from 0 to {_MAX_ENDPOINTS:,}"
        else:
            counts[name] = int(number)
            continue
        raise click.BadParameter(cause, param_hint="--endpoints")
    return counts

"""`crossdock simulate`: reach a verdict, replay traces, size a fleet, or fit a profile."""

import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from crossdock import CrossdockError
from crossdock_policies.encoding import decode_text
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.autoscaler import SpotMarket
from crossdock_policies.sim.baselines import with_pools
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
from crossdock_router.cli.options import DURATION, as_json, connect, pairs, server
from crossdock_router.cli.policy.files import read_policy
from crossdock_router.cli.simulate import day_options, plot, report, verdict, written_policy
from crossdock_router.cli.simulate.fit import measure_profile, recorded_profile
from crossdock_router.cli.simulate.hardware import with_model
from crossdock_router.cli.simulate.progress import Progress
from crossdock_router.cli.simulate.question import read_question

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MAX_ENDPOINTS = 10_000
_LONGEST_TRACE_SECONDS = 366 * 86_400


def _above_zero(ctx: click.Context, param: click.Parameter, seconds: float | None) -> float | None:
    if seconds == 0:
        raise click.BadParameter("must be more than 0")
    return seconds


def _load(ctx: click.Context, param: click.Parameter, factor: float) -> float:
    if not 0.01 <= factor <= 1000:
        raise click.BadParameter("must be from 0.01 to 1000")
    return factor


@click.command(
    epilog="""\b
Examples:
  crossdock simulate --model qwen3-32b --calls-per-second 5 --gpu-price 6 --tpu-price 2.70
  crossdock simulate --policy policy.yaml --interactive chat.csv --batch jobs.csv
  crossdock simulate --policy policy.yaml --interactive chat.csv --batch jobs.csv --size
  crossdock simulate --fit http://127.0.0.1:8001"""
)
@click.option(
    "--model",
    metavar="NAME|CONFIG",
    help="The model's name or its config.json. With --fit: its name on the endpoint.",
)
@click.option(
    "--precision",
    multiple=True,
    metavar="[POOL=]bf16|fp8|fp4",
    help="[default: the model's own]",
)
@click.option(
    "--chips",
    multiple=True,
    metavar="[POOL=]N",
    help="Chips to an endpoint.  [default: 1 with --policy, or else enough for the model]",
)
@day_options.declare
@click.option("--policy", "policy_file", type=_FILE, help="The policy to run.")
@click.option(
    "--interactive", type=_FILE, help="A trace of calls: Azure CSV or Mooncake JSON Lines."
)
@click.option("--batch", type=_FILE, help="A trace to run as job lines.")
@click.option(
    "--job-every",
    default="10m",
    show_default=True,
    type=DURATION,
    callback=_above_zero,
    help="Each such period of the batch trace is one job, submitted at its start.",
)
@click.option(
    "--deadline",
    type=DURATION,
    callback=_above_zero,
    help="Each job's deadline.  [default: the policy's, at most 1h; with no policy, 08:00]",
)
@click.option(
    "--load",
    default=1.0,
    callback=_load,
    help="Play the traces this many times faster.",
)
@click.option(
    "--endpoints",
    "counts",
    multiple=True,
    metavar="POOL=N",
    help="Give a pool N endpoints in place of those that the policy lists, or of scale.max.",
)
@click.option(
    "--spot-trace",
    "spot_traces",
    multiple=True,
    metavar="POOL=FILE",
    callback=pairs,
    help="A spot pool's availability, in SkyPilot's format.  [default: generated]",
)
@click.option(
    "--spot-notice",
    default="15s",
    show_default=True,
    type=DURATION,
    help="How long a reclaimed endpoint goes on working.",
)
@click.option("--spot-seed", default=1, show_default=True, help="Draws the generated availability.")
@click.option("--size", is_flag=True, help="Search for the cheapest fleet that meets the goals.")
@click.option("--baselines/--no-baselines", default=True, help="Compare with simpler strategies.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the replay or the verdict to a .png, .svg or .pdf file.",
)
@click.option("--fit", metavar="URL", help="Measure an idle endpoint and print a pool's profile.")
@click.option("--fit-pool", metavar="POOL", help="Print a profile from a live pool's recent calls.")
@server
@click.option(
    "--concurrency",
    type=click.IntRange(2, 1024),
    default=8,
    show_default=True,
    help="With --fit: the most calls at once.",
)
@click.option(
    "--prefill-chunk",
    type=click.IntRange(1, 10**9),
    metavar="TOKENS",
    default=2048,
    show_default=True,
    help="With --fit: the most tokens that the engine takes in one step.",
)
@click.option("--key-env", metavar="VARIABLE", help="With --fit: where the engine's API key is.")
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
    traced = _given(
        "policy_file",
        "interactive",
        "batch",
        "job_every",
        "load",
        "counts",
        "spot_traces",
        "spot_notice",
        "spot_seed",
    )
    described = _given(*day_options.NAMES)
    if traced and described:
        raise click.UsageError(
            f"{described} is for a day with no traces; it cannot go with {traced}"
        )
    if described or (options["model"] and not traced):
        _verdict(options)
        return
    if options["policy_file"] is None or not (options["interactive"] or options["batch"]):
        raise click.UsageError(
            "give --policy, and a trace with --interactive or --batch; "
            "or give --model, --calls-per-second, --gpu-price and --tpu-price"
        )
    if options["size"] and (options["plot"] or options["counts"]):
        raise click.UsageError(
            "--size picks the endpoints; it takes neither --endpoints nor --plot"
        )

    policy = read_policy(str(options["policy_file"]))[1]
    workload = _workload(policy, options)
    policy, sources = with_model(policy, workload, options)
    (_size if options["size"] else _replay)(policy, workload, sources, options)


def _given(*names: str) -> str | None:
    """The flag of the first of these options that the user gave."""
    context = click.get_current_context()
    given = {n for n in names if context.get_parameter_source(n) != ParameterSource.DEFAULT}
    return next((each.opts[0] for each in context.command.params if each.name in given), None)


def _verdict(options: dict[str, Any]) -> None:

    if not options["baselines"]:
        raise click.UsageError("a verdict needs the baselines; leave out --no-baselines")
    question = read_question(options)
    if options["plot"]:
        plot.check_can_draw(options["plot"])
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

    counts, market = _counts(policy, options["counts"]), _market(policy, options)
    scales = {n: p.scale for n, p in policy.pools.items() if p.scale}
    limits = {
        n: {"scale": s.model_copy(update={"max": counts[n], "min": min(s.min, counts[n])})}
        for n, s in scales.items()
    }
    policy = with_pools(policy, limits)
    if options["plot"]:
        plot.check_can_draw(options["plot"])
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
    if variable and not os.environ.get(variable):
        raise click.ClickException(f"the variable {variable} is not set")
    key = os.environ[variable] if variable else None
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
    for name, path in options["spot_traces"].items():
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

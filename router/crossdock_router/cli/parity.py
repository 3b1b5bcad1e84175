"""`crossdock parity`."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import click
import grpc

from crossdock import Client, CrossdockError, GenerateResponse
from crossdock_policies.encoding import decode_text
from crossdock_router.accounting.labels import PARITY_LABEL
from crossdock_router.admin.parity import compare, judge
from crossdock_router.cli import options
from crossdock_router.cli.output import print_fields, print_json, say
from crossdock_router.cli.sample_prompts import PARITY_PROMPTS


def _prompts(file: IO[bytes] | None) -> list[str]:
    if file is None:
        return list(PARITY_PROMPTS)
    prompts = [line.strip() for line in decode_text(file.read()).splitlines() if line.strip()]
    if not prompts:
        raise click.ClickException(f"{file.name} has no prompts.")
    return prompts


def _ask(client: Client, pool: str, prompt: str, raw: bool, **settings: Any) -> GenerateResponse:
    """One greedy answer from a pool. A pin must name a pool of its lane, so this tries both."""
    settings |= {"prompt": prompt} if raw else {"messages": prompt}
    settings |= {"pool": pool, "temperature": 0, "logprobs": 5, "labels": dict([PARITY_LABEL])}
    try:
        reply = client.generate(lane="interactive", **settings)
    except CrossdockError as error:
        if error.status is not grpc.StatusCode.INVALID_ARGUMENT or error.code != "unknown_pool":
            raise
        reply = client.generate(lane="batch", **settings)
    if reply.text and not reply.logprobs:
        raise click.ClickException(f"Pool {pool} returned no log-probabilities.")
    return reply


@click.command()
@click.argument("pool_a")
@click.argument("pool_b")
@click.option("--model", help="Needed when the fleet serves several.")
@click.option("--prompts", type=click.File("rb"), help="One prompt a line.  [default: built in]")
@click.option("--raw", is_flag=True, help="Send raw prompts, for a model with no chat template.")
@click.option("--max-tokens", type=click.IntRange(1, 100_000), default=32, show_default=True)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=0.1,
    show_default=True,
    help="The largest allowed difference in a token's log-probability.",
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    default=0.98,
    show_default=True,
    help="The smallest allowed share of equal tokens. Near ties do not count against it.",
)
@options.as_json
@options.with_client
def parity(
    client: Client,
    pool_a: str,
    pool_b: str,
    prompts: IO[bytes] | None,
    tolerance: float,
    min_agreement: float,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run the same prompts greedily on two pools, and exit with 1 if they disagree."""
    texts = _prompts(prompts)
    try:
        with ThreadPoolExecutor(8) as threads:
            asks = [(pool, text) for text in texts for pool in (pool_a, pool_b)]
            replies = list(threads.map(lambda ask: _ask(client, *ask, **settings), asks))
    except (CrossdockError, click.ClickException) as error:
        if as_json:
            print_json({"outcome": "could_not_run", "passed": False, "error": str(error)})
        raise click.ClickException(f"The comparison could not run: {error}") from None
    firsts, seconds = replies[::2], replies[1::2]
    comparisons = [compare(a.logprobs, b.logprobs) for a, b in zip(firsts, seconds, strict=True)]
    found = judge(comparisons, tolerance, min_agreement)
    pools = [
        {"pool": route.pool, "device": route.device, "engine": route.engine}
        for route in (firsts[0].route, seconds[0].route)
    ]
    differences = [
        {"prompt": number, "position": c.agreed, "tokens": c.divergence, "gap": c.gap}
        for number, c in enumerate(comparisons, 1)
        if c.divergence
    ]
    if as_json:
        verdict = {"passed": not found.failures, "pools": pools, "differences": differences}
        verdict["outcome"] = "differ" if found.failures else "agree"
        print_json(verdict | dataclasses.asdict(found))
    else:
        print_fields(
            {
                "pools": " against ".join(
                    "{pool} ({engine} on {device})".format(**p) for p in pools
                ),
                "prompts": f"{found.identical} of {found.prompts} identical; "
                f"{found.near_ties} part at a near tie",
                "token agreement": f"{found.token_agreement:.1%}",
                "log-probability drift": f"mean {found.mean_drift:.2g}, max {found.max_drift:.2g}",
            }
        )
        for difference in differences[:10]:
            say("  prompt {prompt} differs at token {position}: {tokens}".format(**difference))
    if found.failures:
        raise click.ClickException(f"The pools disagree: {'; '.join(found.failures)}.")

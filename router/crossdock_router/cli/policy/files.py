"""The `policy` commands that need no router: init, check and schema."""

import asyncio
import time
from pathlib import Path
from urllib.parse import urlsplit

import click
import msgspec

from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS
from crossdock_backends.failures import Disconnected, EngineFailure, Unreachable
from crossdock_backends.probe import PROBE_SECONDS, Inventory, find_api_path, read_inventory
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.load import (
    PolicyError,
    decode_policy,
    json_schema,
    load_policy,
    policy_warnings,
)
from crossdock_policies.policy.schema import Policy
from crossdock_policies.policy.starter import StarterPool, starter_policy
from crossdock_router.cli import options
from crossdock_router.cli.output import note, print_json, say, write_new_file

_RETRY_SECONDS = 0.5


def _read(file: str) -> bytes:
    try:
        with click.open_file(file, "rb") as stream:
            return bytes(stream.read())
    except OSError as error:
        raise click.ClickException(f"Cannot read {file}: {error.strerror}.") from None


def read_policy(file: str) -> tuple[str, Policy]:
    """Exits after listing every error."""
    try:
        text = decode_policy(_read(file), file)
        policy = load_policy(text, file)
    except PolicyError as error:
        note(str(error))
        raise click.exceptions.Exit(1) from None
    for warning in policy_warnings(text, file):
        note(f"{warning.source}:{warning.line}:{warning.column}: warning: {warning.message}")
    return text, policy


@click.command()
@click.argument("file")
@options.as_json
def check(file: str, as_json: bool) -> None:
    """Report every error in FILE, as FILE:LINE:COLUMN: cause."""
    if not as_json:
        policy = read_policy(file)[1]
        sizes = {"pool": policy.pools, "rule": policy.classify, "tenant": policy.tenants}
        counts = (f"{len(each)} {noun}{'s' * (len(each) != 1)}" for noun, each in sizes.items())
        say(f"{file} is valid: {', '.join(counts)}")
        return
    data, errors = _read(file), []
    try:
        load_policy(data, file)
    except PolicyError as error:
        errors = error.problems
    found = {"valid": not errors, "errors": errors, "warnings": policy_warnings(data, file)}
    print_json(msgspec.to_builtins(found))
    if errors:
        raise click.exceptions.Exit(1)


@click.command()
def schema() -> None:
    """Print the policy's JSON Schema, for editors."""
    print_json(json_schema())


@click.command(
    epilog="""\b
Example:
  crossdock policy init gpu=http://gpu-1:8000 tpu=http://tpu-1:8000 --output policy.yaml"""
)
@click.argument("endpoints", nargs=-1, required=True, metavar="[POOL=]URL...")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="A new file.")
@click.option(
    "--wait",
    type=options.DURATION,
    default="1m",
    show_default=True,
    help="How long to wait for each pool whose engine is still starting.",
)
@click.option(
    "--engine", type=click.Choice(list(DIALECTS)), help="Every pool's engine. None is then asked."
)
def init(endpoints: tuple[str, ...], output: Path | None, wait: float, engine: str | None) -> None:
    """Write a commented policy for the endpoints that you name.

    Each is asked for its engine and models. URLs with the same POOL form one pool.
    """
    urls: dict[str, list[str]] = {}
    for number, given in enumerate(endpoints, 1):
        name, _, url = given.partition("=") if "=" in given.partition("://")[0] else ("", "", given)
        url = url if "://" in url else f"http://{url}"
        urls.setdefault(name or f"pool{number}", []).append(url.rstrip("/").removesuffix("/v1"))
    stated = Inventory(frozenset(), engine=engine or "")
    pools = [_pool(name, members, stated) for name, members in urls.items()]
    try:
        load_policy(starter_policy(pools), "policy")
    except PolicyError as error:
        raise click.UsageError("\n".join(problem.message for problem in error.problems)) from None
    if engine is None:
        pools = [_pool(n, members, asyncio.run(_ask(members, wait))) for n, members in urls.items()]
    text = starter_policy(pools)
    if output is None:
        click.echo(text, nl=False)
        return
    write_new_file(output, text)
    note(f"Wrote {output}. Next: crossdock serve --policy {output}")


async def _ask(urls: list[str], wait_seconds: float) -> Inventory:
    """Returns what the first endpoint that is ready lists. Waits while all of them are starting."""
    give_up_at, has_warned = time.monotonic() + wait_seconds, False
    while True:
        for url in urls:
            try:
                return await _inventory_of(url)
            except EngineFailure as failure:
                cause = f"{urlsplit(url).netloc} is not ready. {failure}"
        if time.monotonic() >= give_up_at:
            raise click.ClickException(
                f"{cause} Its engine is unknown, so no policy was written. "
                "Allow it more time with --wait, or name the engine with --engine."
            )
        if not has_warned:
            has_warned = True
            note(f"{cause} Waiting up to {format_duration(wait_seconds)} for it to start.")
        await asyncio.sleep(_RETRY_SECONDS)


async def _inventory_of(url: str) -> Inventory:
    """Raises if the engine may be starting. While they load, engines are silent or answer 503."""
    origin = Origin(url.removeprefix("dns+").removeprefix("k8s+"))
    try:
        await find_api_path(origin)
        status, _ = await origin.get("/v1/models", PROBE_SECONDS)
        if status >= 500 or status in (408, 429):
            raise EngineFailure(f"/v1/models answered {status}.")
        try:
            return await read_inventory(origin)
        except (Unreachable, Disconnected):
            raise
        except EngineFailure as failure:
            note(f"Warning: {urlsplit(url).netloc} does not say which engine it is. {failure}")
            return Inventory(frozenset())
    finally:
        origin.close()


def _pool(name: str, urls: list[str], found: Inventory) -> StarterPool:
    named = next((kind for kind in ("gpu", "tpu", "cpu") if kind in name.lower()), "unknown")
    engine = found.engine if found.engine in DIALECTS else "openai"
    return StarterPool(name, found.device or named, engine, urls, sorted(found.models) or None)

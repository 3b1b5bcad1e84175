"""The `policy` commands that need no router: init, check and schema."""

import asyncio
from pathlib import Path
from urllib.parse import urlsplit

import click
import msgspec

from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS
from crossdock_backends.failures import EngineFailure
from crossdock_backends.probe import Inventory, find_api_path, read_inventory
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
def init(endpoints: tuple[str, ...], output: Path | None) -> None:
    """Write a commented policy for the endpoints that you name.

    Each is asked for its engine and models. URLs with the same POOL form one pool.
    """
    urls: dict[str, list[str]] = {}
    for number, given in enumerate(endpoints, 1):
        name, _, url = given.partition("=") if "=" in given.partition("://")[0] else ("", "", given)
        url = url if "://" in url else f"http://{url}"
        urls.setdefault(name or f"pool{number}", []).append(url.rstrip("/").removesuffix("/v1"))
    unprobed = [_pool(name, members, Inventory(frozenset())) for name, members in urls.items()]
    try:
        load_policy(starter_policy(unprobed), "policy")
    except PolicyError as error:
        raise click.UsageError("\n".join(problem.message for problem in error.problems)) from None
    text = starter_policy([_pool(n, u, asyncio.run(_ask(u[0]))) for n, u in urls.items()])
    if output is None:
        click.echo(text, nl=False)
        return
    write_new_file(output, text)
    note(f"Wrote {output}. Next: crossdock serve --policy {output}")


async def _ask(url: str) -> Inventory:
    origin = Origin(url.removeprefix("dns+"))
    try:
        await find_api_path(origin)
        return await read_inventory(origin)
    except EngineFailure as failure:
        note(f"Warning: {urlsplit(url).netloc} did not answer, so its engine is a guess. {failure}")
        return Inventory(frozenset())
    finally:
        origin.close()


def _pool(name: str, urls: list[str], found: Inventory) -> StarterPool:
    named = next((kind for kind in ("gpu", "tpu", "cpu") if kind in name.lower()), "unknown")
    engine = found.engine if found.engine in DIALECTS else "openai"
    return StarterPool(name, found.device or named, engine, urls, sorted(found.models) or None)

"""`crossdock chat`."""

import sys
import time
from typing import Any

import click

from crossdock import LANE_BATCH, Client, GenerateResponse
from crossdock_policies.encoding import decode_text
from crossdock_router.admin.messages import plain
from crossdock_router.cli import options
from crossdock_router.cli.output import note, print_json, printable, seconds


@click.command()
@click.argument("text", required=False)
@click.option("--model", help="Needed when the fleet serves several.")
@click.option("--lane", type=options.LANE, help="A hint; the policy's rules come first.")
@click.option("--pool", help="Pin the call to one of its lane's pools.")
@click.option("--system", help="A system message.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1))
@click.option("--temperature", type=float)
@options.labels
@options.as_json
@options.with_client
def chat(
    client: Client, text: str | None, system: str | None, as_json: bool, **settings: Any
) -> None:
    """Stream one answer over gRPC. With no TEXT or with -, read it from standard input."""
    if text is None and sys.stdin.isatty():
        raise click.UsageError("Give the TEXT, or pipe it in.")
    if text in (None, "-") and not (text := decode_text(sys.stdin.buffer.read())).strip():
        raise click.UsageError("Standard input is empty.")
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text or ""})
    started, first_token, answer = time.monotonic(), None, []
    last = GenerateResponse()
    try:
        for last in client.stream_generate(messages, **settings):
            first_token = first_token or time.monotonic() - started
            answer.append(piece := last.text + last.refusal)
            if not as_json:
                safe = printable(piece.replace("\t", "    "))
                click.echo(safe if sys.stdout.isatty() else piece, nl=False)
    finally:
        if answer and not as_json:
            click.echo()
    route = last.route
    lane = "batch" if route.lane == LANE_BATCH else "interactive"
    if as_json:
        reply = plain(last) | {"text": "".join(answer), "first_token_seconds": first_token}
        print_json(reply | {"route": plain(route) | {"lane": lane}})
    else:
        note(
            f"[{lane} lane by rule {route.rule}; pool {route.pool} on {route.device}; first token "
            f"{seconds(first_token)}; {last.usage.completion_tokens} tokens; {route.request_id}]"
        )

"""gRPC: CPU per call and per streamed chunk, beside a bare gRPC-to-HTTP relay."""

from benchmarks.gateway.callers import CONNECTIONS, KEY, keep_calling, messages, new_ticket
from benchmarks.gateway.contenders import Bench, Contender
from benchmarks.gateway.echo_engine import MODEL
from benchmarks.report import print_header
from crossdock import AsyncClient

_CHUNKS = 100


async def _call(client: AsyncClient, tokens: int) -> int:
    """Returns how many messages the answer took."""
    ticket = new_ticket()
    options = {"model": MODEL, "labels": {"job": ticket}}  # A rule reads this label.
    if tokens:
        stream = client.stream_generate(messages(ticket), max_tokens=tokens, **options)
        replies = [reply async for reply in stream]
    else:
        replies = [await client.generate(messages(ticket), max_tokens=41, **options)]
    text = "".join(reply.text for reply in replies)
    whole = text.startswith(ticket) and text.count(" word") == (tokens - 1 if tokens else 40)
    if not (whole and replies[-1].finish_reason):
        raise RuntimeError(f"Wrong reply to {ticket}: {text[:400]!r}")
    return len(replies)


async def compare(bench: Bench) -> None:
    contenders = [await bench.crossdock(), await bench.bare_grpc()]
    bench.engine.pace = 0.02  # slow enough that Crossdock has no backlog to merge

    async def per_message(gateway: Contender, tokens: int = _CHUNKS) -> float:
        counts: list[int] = []
        async with AsyncClient(gateway.grpc, api_key=KEY) as client:

            async def call() -> None:
                counts.append(await _call(client, tokens))

            each = await gateway.microseconds_each(
                keep_calling([call] * CONNECTIONS, bench.seconds)
            )
        return each * len(counts) / sum(counts)

    async def per_call(gateway: Contender) -> float:
        return await per_message(gateway, tokens=0)

    columns = [await bench.medians(contenders, measure) for measure in (per_call, per_message)]
    print_header("gRPC gateway", "CPU per call", "CPU per message")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.1f} µs' for column in columns)} |")
    ratios = [f"{column['Crossdock'] / column['bare relay']:.2f}" for column in columns]
    print(f"| Crossdock / bare relay | {' | '.join(ratios)} |")

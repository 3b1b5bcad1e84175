"""HTTP: CPU per request and per chunk, added latency and memory; and the CPU of a job's line."""

import json
import statistics

from benchmarks.gateway.callers import BLANK, KEY, call_over_http, messages, new_ticket
from benchmarks.gateway.contenders import Bench, Contender
from benchmarks.gateway.echo_engine import MODEL
from benchmarks.report import print_header
from crossdock import AsyncClient

_CHUNKS = 250
_LINES = 20_000


async def compare(bench: Bench) -> None:
    peers = [name for name in ("litellm", "nginx", "granian") if name not in bench.without]
    contenders = [await getattr(bench, name)() for name in ("crossdock", "smg", *peers)]
    seconds = bench.seconds

    async def per_request(gateway: Contender) -> float:
        return await gateway.microseconds_each(call_over_http(gateway.port, seconds))

    async def per_chunk(gateway: Contender) -> float:
        streams = call_over_http(gateway.port, seconds / 2, tokens=_CHUNKS)
        return await gateway.microseconds_each(streams, _CHUNKS)

    async def added_latency(gateway: Contender) -> float:
        through, direct = [
            statistics.median(await call_over_http(port, seconds / 4, connections=1))
            for port in (gateway.port, bench.engine.port)
        ]
        return (through - direct) * 1e6

    columns = [await bench.medians(contenders, m) for m in (per_request, per_chunk, added_latency)]
    print_header("gateway", "CPU per request", "CPU per chunk", "added median latency", "memory")
    for gateway in contenders:
        cells = [f"{column[gateway.name]:,.1f} µs" for column in columns]
        print(f"| {gateway.name} | {' | '.join(cells)} | {gateway.megabytes():.0f} MB |")
    ratios = [f"{column['Crossdock'] / column['SMG']:.2f}" for column in columns]
    print(f"| Crossdock / SMG | {' | '.join(ratios)} | |")

    per_line = (await bench.medians(contenders[:1], _per_line))["Crossdock"]
    print(
        f"\nA job's line, from submit to results, router and Redis together: {per_line:.1f} µs. "
        f"That is {columns[0]['SMG'] / per_line:.2f} lines for each of SMG's requests."
    )


async def chunks(bench: Bench) -> None:
    """A chunk's CPU, with the cost of the stream's request spread over its chunks."""
    contenders = [await bench.crossdock(), await bench.smg()]
    long = {"messages": [*messages(BLANK), {"role": "user", "content": "A long prompt. " * 4400}]}
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    print_header("stream", "Crossdock", "SMG", "ratio")
    for name, fields in {
        "plain": {},
        "after a long prompt": long,
        "with `stop`": long | {"stop": ["\nQuestion:"]},
        "with tools": long | {"tools": tools},
    }.items():

        async def per_chunk(gateway: Contender, fields: dict = fields) -> float:
            streams = call_over_http(gateway.port, bench.seconds / 2, tokens=_CHUNKS, **fields)
            return await gateway.microseconds_each(streams, _CHUNKS)

        ours, theirs = (await bench.medians(contenders, per_chunk)).values()
        print(f"| {name} | {ours:.1f} µs | {theirs:.1f} µs | {ours / theirs:.2f} |", flush=True)


async def long_lines(bench: Bench) -> None:
    routers = {
        "resuming": await bench.crossdock(),
        "`features: [-resume]`": await bench.crossdock(features=["-resume"]),
    }
    bench.engine.pace = 0.004
    costs = await bench.medians(list(routers.values()), lambda r: _per_line(r, 512, 1000))
    print_header("pool", "CPU for a line of 1,000 tokens, router and Redis together")
    for name, router in routers.items():
        print(f"| {name} | {costs[router.name]:,.0f} µs |")


async def _per_line(router: Contender, count: int = _LINES, tokens: int = 41) -> float:
    tickets = [new_ticket() for _ in range(count)]
    request = {"method": "POST", "url": "/v1/chat/completions"}
    body = {"model": MODEL, "max_tokens": tokens}
    lines = (request | {"custom_id": t, "body": body | {"messages": messages(t)}} for t in tickets)
    data = "\n".join(map(json.dumps, lines)).encode()

    async def run_job() -> list:
        async with AsyncClient(router.grpc, api_key=KEY) as client:
            job = await client.submit_job(data)
            await client.wait_for_job(job.id)
            answers = [line["response"]["body"] async for line in client.results(job.id)]
        texts = [answer["choices"][0]["message"]["content"].split() for answer in answers]
        if [(words[0], len(words)) for words in texts] != [(t, tokens) for t in tickets]:
            raise RuntimeError(f"The results do not match the lines. The first is {answers[0]}")
        return answers

    return await router.microseconds_each(run_job())

"""Many open streams on one process, and many endpoints in one pool."""

import asyncio

from benchmarks.gateway.callers import HttpCaller, call_over_http
from benchmarks.gateway.contenders import Bench, Contender
from support.waiting import until

_STREAMS = 9000


async def open_streams(bench: Bench) -> None:
    router = await bench.crossdock(slots=_STREAMS)
    bench.engine.pace = 1.0

    async def stream() -> None:
        caller = await HttpCaller.of_chat(tokens=15).connect(router.port)
        try:
            await caller.call()
        finally:
            caller.transport.close()

    calls = asyncio.gather(*(stream() for _ in range(_STREAMS)), return_exceptions=True)
    most_open = most_memory = 0

    def ended() -> bool:
        nonlocal most_open, most_memory
        most_open = max(most_open, len(bench.engine.streams))
        most_memory = max(most_memory, router.megabytes())
        return calls.done()

    await until(ended, 120)
    errors = [error for error in calls.result() if error]
    print(
        f"{most_open:,} streams open at once: {len(errors)} errors, {most_memory:.0f} MB at most."
    )
    if errors:
        print(f"The first error: {errors[0]}")


async def many_endpoints(bench: Bench) -> None:
    few, many = routers = [await bench.crossdock(endpoints) for endpoints in (10, 1000)]
    used = {}

    async def per_request(router: Contender) -> float:
        bench.engine.paths.clear()
        each = await router.microseconds_each(call_over_http(router.port, bench.seconds))
        used[router.name] = len(bench.engine.paths)
        return each

    cost = await bench.medians(routers, per_request)
    for router in routers:
        print(f"{used[router.name]:,} endpoints used: {cost[router.name]:.1f} µs of CPU a request.")
    print(f"Ratio: {cost[many.name] / cost[few.name]:.2f}.")

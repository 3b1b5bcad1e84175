"""CPU for a coding agent's call of 350 KB, beside SMG with each of two policies."""

import uuid
from functools import partial

from benchmarks.gateway.agent_body import agent_body
from benchmarks.gateway.callers import BLANK, HttpCaller, keep_calling
from benchmarks.gateway.contenders import Bench, Contender

_AGENTS = 8
_TOKENS = 41
_RUN = "x-crossdock-lane: batch\r\nx-crossdock-run: {agent}\r\n"
_HEADERS = {
    "Crossdock, interactive": "",
    "Crossdock, batch run": _RUN,
    "Crossdock, batch run, no resuming": _RUN + "x-crossdock-resume: false\r\n",
}


async def compare(bench: Bench) -> None:
    routers = []
    for name in _HEADERS:
        routers.append(await bench.crossdock())
        routers[-1].name = name
    peers = [await bench.smg(policy) for policy in ("round_robin", "cache_aware")]
    agents = [uuid.uuid4().hex for _ in range(_AGENTS)]
    bench.engine.pace = 0.004

    async def per_call(bodies: dict[str, bytes], gateway: Contender) -> float:
        headers = _HEADERS.get(gateway.name, "")
        callers = [
            await HttpCaller(body, headers.format(agent=agent), _TOKENS - 1).connect(gateway.port)
            for agent, body in bodies.items()
        ]
        try:
            calls = keep_calling([caller.call for caller in callers], bench.seconds)
            return await gateway.microseconds_each(calls)
        finally:
            for caller in callers:
                caller.transport.close()

    print(f"| answer | gateway | CPU per call | {' | '.join(f'/ {p.name}' for p in peers)} |")
    print("|---|---|---|---|---|")
    for answer, stream in (("whole", False), ("streamed", True)):
        bodies = {agent: agent_body(agent, BLANK, _TOKENS, stream) for agent in agents}
        costs = await bench.medians([*routers, *peers], partial(per_call, bodies))
        for name, cost in costs.items():
            ratios = " | ".join(f"{cost / costs[peer.name]:.2f}" for peer in peers)
            print(f"| {answer} | {name} | {cost:,.0f} µs | {ratios} |", flush=True)

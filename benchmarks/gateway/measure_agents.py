"""CPU for a coding agent's call of 350 KB, beside SMG with each of two policies."""

import uuid

from agent_body import agent_body
from callers import BLANK, HttpCaller, keep_calling
from contenders import Bench, Contender

_AGENTS = 8
_TOKENS = 41


async def compare(bench: Bench) -> None:
    routers = {"interactive": await bench.crossdock(), "batch": await bench.crossdock()}
    peers = [await bench.smg(policy) for policy in ("round_robin", "cache_aware")]
    agents = [uuid.uuid4().hex for _ in range(_AGENTS)]
    bodies = {agent: agent_body(agent, BLANK, _TOKENS) for agent in agents}
    bench.engine.pace = 0.004

    async def per_call(gateway: Contender) -> float:
        callers = []
        for agent, body in bodies.items():
            run = f"x-crossdock-lane: batch\r\nx-crossdock-run: {agent}\r\n"
            headers = run if gateway is routers["batch"] else ""
            callers.append(await HttpCaller(body, headers, _TOKENS - 1).connect(gateway.port))
        try:
            calls = keep_calling([caller.call for caller in callers], bench.seconds)
            return await gateway.microseconds_each(calls)
        finally:
            for caller in callers:
                caller.transport.close()

    costs = await bench.medians([*routers.values(), *peers], per_call)
    rows = {f"Crossdock, {lane}": router for lane, router in routers.items()}
    rows |= {peer.name: peer for peer in peers}
    print(f"| gateway | CPU per call | {' | '.join(f'/ {peer.name}' for peer in peers)} |")
    print("|---|---|---|---|")
    for name, gateway in rows.items():
        ratios = " | ".join(f"{costs[gateway.name] / costs[peer.name]:.2f}" for peer in peers)
        print(f"| {name} | {costs[gateway.name]:,.0f} µs | {ratios} |")

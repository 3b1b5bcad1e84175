"""A job on spot pods that are reclaimed, and the same night in the simulator."""

import asyncio
import math
import time

from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.autoscaler import Autoscaled
from crossdock_policies.sim.replay import Replay
from crossdock_policies.sim.spot import Availability
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload
from support.kubernetes.engine_container import EngineSpeed
from support.kubernetes.scenarios import MODEL
from support.kubernetes.traffic import Job
from support.waiting import until

PRICES = {"spot": 0.3, "tpu": 1.0}
"""Dollars for each second of a pod."""
_PODS, _SLOTS, _START, _TOKEN, _WORDS = 2, 4, 4, 0.02, 150
_LINES, _DEADLINE, _RECLAIM_AFTER = 80, 75, 14
_PRE_STOP_SECONDS = 5
_FORGET_SECONDS = 5
"""Kubernetes removes the pod of a lost node only once it finds the node gone."""


async def install(cluster):
    def rented(name):
        settings = {"start_time": f"{_START}s", "usd_per_endpoint_hour": PRICES[name] * 3600}
        settings["profile"] = {"prefill_tokens_per_second": 1e6, "step_ms": _TOKEN * 1000}
        scaled = {"autoscale": {"enabled": True, "max": _PODS}}
        return scaled | {"accelerator": "tpu", "policy": settings}

    engine = {"engine": "vllm", "image": "vllm", "shutdownSeconds": 30, "maxConcurrency": _SLOTS}
    pools = {"gpu": {"replicas": 1}, "tpu": rented("tpu"), "spot": rented("spot") | {"spot": "gke"}}
    values = {"model": MODEL, "router": {"replicas": 2}, "poolDefaults": engine, "pools": pools}
    values["policy"] = {"lanes": {"batch": {"pools": ["spot", "tpu"], "backfill": []}}}
    await cluster.helm("install", values)
    await until(lambda: len(cluster.fronts()) == 2, 120)
    await _at_zero(cluster)
    # Binding, probes and the routers' own probes take about a second of each start.
    cluster.node.speed = EngineSpeed(_START - 1, _TOKEN)


async def lose_spot(cluster, notice_seconds):
    """Reclaims every spot pod in mid-job, after which no spot pod can be scheduled."""
    node, before, began = cluster.node, len(cluster.node.pods), time.monotonic()
    policy, usd = await _live_policy(cluster), await _bill(cluster)
    job = await Job(cluster, MODEL, [_WORDS] * _LINES).submit(deadline=_DEADLINE)
    await until(lambda: time.monotonic() - began > _RECLAIM_AFTER and node.ready("spot"))
    reclaimed_at, reclaimed = time.monotonic() - began, node.ready("spot")
    node.limit_pods("spot", 0)
    try:
        await asyncio.gather(*(_reclaim(node, pod, notice_seconds) for pod in reclaimed))
        problems = set(await cluster.problems())
        lines, spare_seconds = await job.finish()
        await _at_zero(cluster)
    finally:
        node.limit_pods("spot", math.inf)
    written = sum(pod.engine.tokens_written for pod in node.pods[before:] if pod.container)
    needed = (await job.status()).usage.completion_tokens
    return {
        "failures": lines.failures,
        "spare_seconds": spare_seconds,
        "problems": sorted(problems),
        "lines_by_pool": dict((await job.status()).lines_by_pool),
        "generated_twice": written / needed - 1,
        "usd": await _bill(cluster) - usd,
        "simulated_usd": _simulate(policy, reclaimed_at, notice_seconds),
    }


async def _reclaim(node, pod, notice_seconds):
    await node.reclaim(pod, notice_seconds)
    if not notice_seconds:
        await asyncio.sleep(_FORGET_SECONDS)
        await node.forget(pod)


async def _at_zero(cluster):
    await until(lambda: not any(map(cluster.node.present, PRICES)), 90)


async def _bill(cluster):
    """Returns what the routers' ledger says that the rented pools have cost."""
    for front in cluster.fronts():  # Each replica publishes its share when it is asked.
        report = await front.admin("GetReport")
    return sum(row.usd for row in report.rows if row.group["pool"] in PRICES)


async def _live_policy(cluster):
    command = r"kubectl get configmap crossdock-policy --output 'jsonpath={.data.policy\.yaml}'"
    return load_policy(await cluster.shell(command), "policy.yaml")


def _simulate(policy, reclaimed_at, notice_seconds):
    spot = Availability([0, reclaimed_at], [1, 0])
    autoscaled = {
        "spot": Autoscaled(_START, 0, _PODS, 0.5, spot, notice_seconds),
        "tpu": Autoscaled(_START, 0, _PODS, 0.5, stop_seconds=_PRE_STOP_SECONDS),
    }
    job = TraceJob(0, _DEADLINE, [TraceCall(0, 10, _WORDS)] * _LINES, "admin")
    record = Replay(policy, Workload((), [job]), [], autoscaled=autoscaled).run()
    return sum(e.billed_seconds(True, record.seconds) * PRICES[e.pool] for e in record.endpoints)

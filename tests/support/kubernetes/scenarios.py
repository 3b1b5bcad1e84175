"""What the tests assert on and the benchmark prints. Each takes a cluster and returns figures."""

import asyncio
import time

from support.kubernetes.cluster import CHART, RELEASE
from support.kubernetes.traffic import Job, Tally, ask_over_http, chatting
from support.waiting import until

MODEL = "Qwen/Qwen3-8B"
EVAL_MODELS = [f"org/model-{number}" for number in range(6)]
QUOTA = 2
_FIXED = {"router", "gpu"}


async def install_by_the_guide(cluster):
    await cluster.follow_guide()
    await cluster.routers_use("gpu", 2)


async def install_for_scaling(cluster):
    """Installs two routers, a pool for chat, and pools at zero: `tpu`, and one for each eval."""
    scaled = {"autoscale": {"enabled": True, "max": 3}, "policy": {"start_time": "5s"}}
    evals = {
        model.removeprefix("org/"): scaled | {"accelerator": "gpu", "model": model, "quota": "h100"}
        for model in EVAL_MODELS
    }
    engine = {"engine": "vllm", "image": "vllm", "shutdownSeconds": 30, "maxConcurrency": 4}
    values = {
        "model": MODEL,
        "router": {"replicas": 2},
        "poolDefaults": engine,
        "pools": {"gpu": {"replicas": 1}, "tpu": scaled, **evals},
        "policy": {
            "quotas": {"h100": QUOTA},
            "lanes": {"batch": {"pools": ["tpu", *evals], "backfill": []}},
        },
    }
    await cluster.helm("install", values)
    await until(lambda: len(cluster.fronts()) == 2, 120)
    await until(lambda: {p.component for p in cluster.node.pods if not p.is_gone} == _FIXED, 90)
    await cluster.routers_use("gpu", 1)


async def replace_a_busy_pod(cluster):
    """Deletes a pod of pool gpu under long chat streams and lines, and awaits its replacement."""
    node, chat = cluster.node, Tally()
    await cluster.routers_use("gpu", 2)
    pods, questions = node.ready("gpu"), [f"write 500 stream {number}" for number in range(6)]
    job = await Job(cluster, MODEL, [500] * 6).submit(pool="gpu")
    answers = asyncio.gather(*(ask_over_http(cluster.front, MODEL, q) for q in questions))

    def under_way():
        return [each for pod in pods for each in pod.engine.work if each.written > 10]

    await until(lambda: len(under_way()) == 12)
    doomed = max(pods, key=lambda pod: len(kinds_of(each.question for each in pod.engine.work)))
    cut, deleted_at = list(doomed.engine.work), time.monotonic()
    await node.delete(doomed)
    await until(lambda: not doomed.engine.work)
    moved_seconds, was_signalled = time.monotonic() - deleted_at, doomed.engine.is_stopping
    await cluster.routers_use("gpu", 2)
    ready_seconds = time.monotonic() - node.ready("gpu")[-1].ready_at
    resumed = {
        each.question for pod in node.ready("gpu") for each in pod.engine.answers if each.before
    }
    for question, answer in zip(questions, await answers, strict=True):
        chat.add(question, answer)
    lines, _ = await job.finish()
    return {
        "moved_seconds": moved_seconds,
        "ready_seconds": ready_seconds,
        "moved_before_sigterm": not was_signalled,
        "cut": sorted(each.question for each in cut),
        "resumed": sorted(resumed),
        "failures": chat.failures + lines.failures,
    }


def kinds_of(questions):
    """Returns which of "stream" and "line" the questions are."""
    return {question.split()[2] for question in questions}


async def roll_everything(cluster):
    """Replaces every engine and router under chat, while one job follows another."""
    node, lines = cluster.node, Tally()
    old = [*node.ready("gpu"), *node.ready("router")]
    async with chatting(cluster, MODEL) as chat:
        job = await Job(cluster, MODEL, [500] * 16).submit(pool="gpu")
        await cluster.shell(
            f"helm upgrade {RELEASE} {CHART} --reuse-values --set images.tag=next"
            " --set pools.gpu.image=vllm/vllm-openai:next"
        )
        while job:
            tally, _ = await job.finish()
            lines.right += tally.right
            lines.failures += tally.failures
            is_done = all(pod.is_gone for pod in old)
            job = not is_done and await Job(cluster, MODEL, [500] * 16).submit(pool="gpu")
        await cluster.rolled_out()
    failures = chat.failures + lines.failures
    return {"replaced": len(old), "calls": chat.right, "lines": lines.right, "failures": failures}


async def lose_the_api_server(cluster, seconds):
    """Stops the control plane under chat and a job, until the routers say so and `seconds` pass."""
    async with chatting(cluster, MODEL) as chat:
        cluster.control_plane.stop()
        try:
            outage = asyncio.create_task(asyncio.sleep(seconds))
            problem = await cluster.problem("kubernetes_failing")
            lines, _ = await (await Job(cluster, MODEL, [50] * 8).submit(pool="gpu")).finish()
            await outage
        finally:
            await cluster.control_plane.start()
        await cluster.problem_ends("kubernetes_failing")
    return {"calls": chat.right, "failures": chat.failures + lines.failures, "cause": problem.cause}


async def scale_from_zero_and_back(cluster):
    """Runs a job that one pod cannot finish in time. Its last lines end one by one."""
    node, before = cluster.node, len(cluster.node.history("tpu"))
    assert not node.present("tpu")
    lengths = [400] * 20 + [200, 400, 600, 800]
    lines, spare_seconds = await (await Job(cluster, MODEL, lengths).submit(deadline=50)).finish()
    await until(lambda: not node.present("tpu"), 60)
    pods = node.history("tpu")[before:]
    return {
        "failures": lines.failures,
        "spare_seconds": spare_seconds,
        "work_at_removal": [pod.work_at_removal for pod in pods],
        "replicas": await cluster.replicas("tpu"),
    }


async def run_six_evals(cluster):
    """The cluster has spare chips, so that only the router keeps the pools within their quota."""
    node, before, peak = cluster.node, len(cluster.node.loads), 0
    deadlines = dict(zip(EVAL_MODELS, (200, 100, 220, 120, 180, 160), strict=True))
    jobs = [
        await Job(cluster, model, [100] * 8).submit(eval=True, deadline=seconds)
        for model, seconds in deadlines.items()
    ]
    ends = asyncio.gather(*(job.finish() for job in jobs))

    def is_over():
        nonlocal peak
        held = sum(not pod.is_gone for pod in node.pods if pod.component.startswith("model-"))
        peak = max(peak, held)
        return ends.done() and not held

    await until(is_over, 150)
    return {
        "failures": [failure for lines, _ in await ends for failure in lines.failures],
        "spare_seconds": min(seconds for _, seconds in await ends),
        "loads": node.loads[before:],
        "deadlines": deadlines,
        "peak_pods": peak,
    }

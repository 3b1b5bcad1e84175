"""Faults that happen on one replica, each with the words that the other's dashboard must show."""

import asyncio
import contextlib
import time
from datetime import timedelta

import aiohttp
from aiohttp import web

from support.browser import open_calm_dashboard, wait_for_problem
from support.stack import chat, job_file, policy, pool
from support.waiting import until

PATIENCE_SECONDS = 3


class Scene:
    """Two replicas with default timings, a chat pool, and a batch pool that chat may spill to."""

    async def start(self, stack):
        self.stack, self.redis = stack, await stack.redis()
        self.gpu, self.tpu = await stack.engine(prefill=0.05), await stack.engine(prefill=0.05)
        gpu = pool(self.gpu, key_env="GPU_KEY")
        rules = policy(gpu, self.tpu, interactive={"spill": ["tpu"], "ttft_p95": "1s"})
        self.fronts = [
            await stack.router_process(rules, redis=self.redis, GPU_KEY=key)
            for key in ("old", "new")
        ]
        self.troubled, self.watched = self.fronts
        for front in self.fronts:
            assert await self.ask(front, stream=True)
        return self

    async def ask(self, front, **fields):
        """Returns whether a caller with little patience was served."""
        url, timeout = f"{front.url}/v1/chat/completions", aiohttp.ClientTimeout(PATIENCE_SECONDS)
        with contextlib.suppress(TimeoutError):
            body = chat("a b c", **fields)
            async with self.stack.session.post(url, json=body, timeout=timeout) as reply:
                await reply.read()
                return reply.ok
        return False

    def hang(self):
        self.gpu.script = lambda request, body: asyncio.Event().wait()

    async def seconds_until_shown(self, page, fault):
        cause, words = FAULTS[fault]
        await open_calm_dashboard(page, self.watched)
        started = time.monotonic()
        causing = asyncio.create_task(cause(self))
        await wait_for_problem(page, words)
        seconds = time.monotonic() - started
        await causing
        return seconds


async def _hang(scene):
    scene.hang()
    for _ in range(3):
        await scene.ask(scene.troubled)


async def _give_up(scene):
    scene.gpu.prefill = scene.tpu.prefill = 60
    await asyncio.gather(*(scene.ask(scene.troubled, stream=True) for _ in range(4)))


async def _rotate_key(scene):
    scene.gpu.key = "new"
    for _ in range(20):
        await scene.troubled.post(chat("hi"), x_crossdock_pool="gpu")


async def _kill_replica(scene):
    scene.troubled.process.kill()


async def _kill_redis(scene):
    scene.redis.kill()


async def _shed_batch(scene):
    async def sheds(request, body):
        return web.Response(status=429, headers={"retry-after": "20"})

    scene.tpu.script = sheds
    await scene.troubled.client.submit_job(job_file(["a"]))
    await until(lambda: scene.tpu.seen)


async def _break_policy(scene):
    with scene.troubled.policy_file.open("a") as file:
        file.write("lanse: {}\n")


async def _drain_lane(scene):
    await scene.troubled.admin("DrainPool", pool="tpu", drain=True)


async def _expire_job(scene):
    await scene.troubled.client.submit_job(job_file(["hold"]), deadline=timedelta(seconds=1))


async def _fail_job(scene):
    await scene.troubled.run_job(job_file(["reject"] * 3))


FAULTS = {
    "an engine hangs": (_hang, "does not answer a probe"),
    "callers give up": (_give_up, "callers gave up"),
    "one replica's calls fail": (_rotate_key, "calls failed in the last minute (on replica"),
    "a replica is killed": (_kill_replica, "has disappeared"),
    "Redis is killed": (_kill_redis, "Redis does not answer"),
    "batch work is shed": (_shed_batch, "is shedding load"),
    "the policy file is broken": (_break_policy, "policy file was rejected"),
    "a lane is drained": (_drain_lane, "batch lane has no pool left"),
    "a job expires": (_expire_job, "1 job expired"),
    "a job's lines fail": (_fail_job, "Most lines of 1 job failed"),
}

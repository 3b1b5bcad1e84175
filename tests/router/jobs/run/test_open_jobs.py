"""Nothing that a router does regularly, or for one submit, reads every job."""

import asyncio
import time

import msgspec
import pytest

from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import Job
from crossdock_router.store import keys
from support.stack import job_file, policy
from support.waiting import until

JOBS = 400


@pytest.fixture
async def front(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    await front.admin("DrainPool", pool="gpu", drain=True)
    await until(lambda: front.router.redis.command("GET", keys.RECOVERY_DONE))
    queue = Queue(front.router.redis)
    first = await queue.get((await front.client.submit_job(job_file(["a"]))).id[6:])
    for _ in range(JOBS - 1):
        submission = msgspec.structs.replace(first.submission, id=keys.new_id())
        (stack.blobs / keys.job_manifest(submission.id)).write_bytes(
            msgspec.json.encode(submission)
        )
        await queue.add(Job(submission, first.plan))
    await until(lambda: len(front.router._dispatcher.jobs) == JOBS)
    return front


def size(reply):
    return sum(map(size, reply)) if isinstance(reply, list) else 1


async def test_a_submit_and_a_sweep_read_few_jobs_and_a_round_a_bounded_number(front):
    router, replies, paths = front.router, [], []
    ask, get = router.redis._ask, router.blobs.get

    async def counted_ask(call):
        replies.append(reply := await ask(call))
        return reply

    router.redis._ask = counted_ask
    router.blobs.get = lambda path: paths.append(path) or get(path)
    await front.client.submit_job(job_file(["b"]))
    await until(lambda: len(router._dispatcher.jobs) == JOBS + 1)
    await router.retention.sweep()
    assert size(replies) < JOBS
    await router.recovery.run_round(recount=False)
    assert 0 < sum(path.startswith(keys.JOB_MANIFESTS) for path in paths) <= 100


async def test_the_gauges_count_every_job_and_an_end_that_left_no_note_is_seen(front):
    async def shows(count):
        text = (await front.request("GET", "/metrics")).content_bytes.decode()
        names = ("jobs_active", "jobs_waiting", "job_lines_left")
        return all(f"crossdock_{name} {count}.0" in text for name in names)

    await until(lambda: shows(JOBS))
    await front.router.redis.command("ZPOPMIN", keys.ACTIVE_JOBS)
    await until(lambda: shows(JOBS - 1))


async def test_small_jobs_on_two_replicas_each_run_once_or_expire(stack, engine):
    redis = await stack.redis()
    first, second = [await stack.router(policy(engine), redis) for _ in range(2)]
    await first.admin("DrainPool", pool="gpu", drain=True)
    await until(lambda: second.router.endpoints.drained)
    jobs = [await first.client.submit_job(job_file([f"n{n}"])) for n in range(20)]
    await second.client.update_job(jobs.pop(15).id, deadline=0.1)
    await until(lambda: first.router.redis.command("ZCOUNT", keys.ENDED_JOBS, 0, time.time()))
    await first.admin("DrainPool", pool="gpu", drain=False)
    ended = await asyncio.gather(*(second.client.wait_for_job(job.id) for job in jobs))
    assert [job.completed for job in ended] == [1] * 19
    assert sorted(seen.prompt for seen in engine.seen) == sorted(
        f"n{n}" for n in range(20) if n != 15
    )
    await until(lambda: not first.router._dispatcher.jobs and not second.router._dispatcher.jobs)

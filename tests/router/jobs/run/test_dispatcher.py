"""A store that fails for one job holds up that job alone."""

import asyncio
import time

import pytest

from crossdock_router.errors import StoreUnavailable
from crossdock_router.limits import Limits
from crossdock_router.store import keys
from crossdock_router.timings import Timings
from support.stack import job_file, policy, pool
from support.waiting import until


@pytest.fixture
async def front(stack, engine):
    front = await stack.router(
        policy(pool(engine, max_concurrency=2)),
        await stack.redis(),
        timings=Timings(slow_store=0.5),
        limits=Limits(unrecorded_result_bytes=1),
    )
    await front.admin("DrainPool", pool="gpu", drain=True)
    return front


def break_store(front, method, part_of_path, hangs=False):
    real, mended = getattr(front.router.blobs, method), asyncio.Event()

    async def broken(path, *arguments):
        if part_of_path in path and not mended.is_set():
            if not hangs:
                raise StoreUnavailable("The blob store failed: no space")
            await mended.wait()
        return await real(path, *arguments)

    setattr(front.router.blobs, method, broken)
    return mended


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize(
    ("method", "why"), [("create", "results cannot be written"), ("get_range", "cannot be read")]
)
async def test_a_job_that_the_store_fails_waits_alone_and_says_why(front, method, why, hangs):
    stuck = await front.client.submit_job(job_file(["a"] * 200), deadline=60)
    mended = break_store(front, method, stuck.id[6:], hangs)
    await front.admin("DrainPool", pool="gpu", drain=False)
    await front.job_reaches(stuck.id, lambda job: why in job.waiting)
    assert (await front.run_job(job_file(["b"] * 70)))[0].completed == 70
    mended.set()
    assert (await front.client.wait_for_job(stuck.id, timeout=30)).completed == 200


async def test_a_full_store_stops_all_leasing_once_enough_is_held(front, engine):
    first = [await front.client.submit_job(job_file(["a"])) for _ in range(2)]
    mended = break_store(front, "create", "/results/")
    await front.admin("DrainPool", pool="gpu", drain=False)
    for job in first:
        await front.job_reaches(job.id, lambda job: "no space" in job.waiting)
    late = await front.client.submit_job(job_file(["b"]))
    await front.job_reaches(late.id, lambda job: "other jobs" in job.waiting)
    assert len(engine.seen) == 2
    mended.set()
    for job in (*first, late):
        assert (await front.client.wait_for_job(job.id, timeout=30)).completed == 1
    assert len(engine.seen) == 3


async def test_a_slow_blob_write_does_not_make_lines_run_or_be_billed_twice(stack, engine):
    redis, timings = await stack.redis(), Timings(lease=1)
    slow = await stack.router(policy(engine), redis, timings=timings)
    mended = break_store(slow, "create", "/results/", hangs=True)
    jobs = [await slow.client.submit_job(job_file(each)) for each in (["a", "hold"], ["b"])]
    await until(lambda: len(engine.seen) == 3)
    other = await stack.router(policy(engine), redis, timings=timings)

    async def expiries():
        dues = [keys.job_due(job.id[6:], 0) for job in jobs]
        return [float(await other.router.redis.command("ZSCORE", due, 0)) for due in dues]

    async def outlived_two_leases():
        return min(await expiries()) > max(first) + 2 * timings.lease

    first = await expiries()
    await until(outlived_two_leases)
    mended.set()
    engine.release.set()
    assert [(await other.client.wait_for_job(job.id)).completed for job in jobs] == [2, 1]
    assert sorted(seen.prompt for seen in engine.seen) == ["a", "b", "hold"]
    await slow.stop()
    assert sum(row.requests for row in (await other.admin("GetReport")).rows) == 3


async def create_batch(front, file, **fields):
    return await front.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", **fields
    )


@pytest.mark.parametrize(
    ("blob", "left", "cause"),
    [
        (keys.file_blob, None, "has lost"),
        (keys.file_blob, 0, "cut short"),
        (keys.file_blob, 20, "cut short"),
        (keys.file_manifest, 20, "is damaged"),
    ],
)
async def test_a_job_whose_file_is_lost_or_damaged_fails_with_the_cause(
    stack, front, blob, left, cause
):
    file = await front.openai.files.create(file=("f", job_file(["a"])), purpose="batch")
    damaged = asyncio.Event()
    checker = front.router._dispatcher._checker
    check = checker.check_stored

    async def check_later(job):
        await damaged.wait()
        return await check(job)

    checker.check_stored = check_later
    batch = await create_batch(front, file)
    path = stack.blobs / blob(file.id[5:])
    path.unlink() if left is None else path.write_bytes(path.read_bytes()[:left])
    damaged.set()
    job = await front.client.wait_for_job(batch.id, timeout=10)
    assert job.status == "failed" and cause in job.errors[0]


async def test_a_job_whose_file_cannot_be_read_for_now_says_so_and_goes_on(front):
    file = await front.openai.files.create(file=("f", job_file(["a"])), purpose="batch")
    mended = break_store(front, "get_range", file.id[5:])
    batch = await create_batch(front, file)
    job = await front.job_reaches(batch.id, lambda job: "no space" in job.waiting)
    assert job.status == "validating"
    mended.set()
    await front.job_reaches(batch.id, lambda job: job.status == "in_progress")


async def test_results_that_can_never_be_written_go_when_their_job_ends(front):
    job = await front.client.submit_job(job_file(["a"]))
    break_store(front, "create", "/results/")
    await front.admin("DrainPool", pool="gpu", drain=False)
    await front.job_reaches(job.id, lambda job: "no space" in job.waiting)
    await front.router.redis.command("DEL", keys.job_due(job.id[6:], 0))  # as if it had lapsed
    await front.client.cancel_job(job.id)
    await until(lambda: not front.router._dispatcher._leases)


async def test_a_job_whose_plan_redis_has_lost_holds_up_no_other(front):
    lost = (await front.client.submit_job(job_file(["a"] * 200), deadline=60)).id[6:]
    await until(lambda: lost in front.router._dispatcher.jobs)
    mended = break_store(front, "get", keys.job_plan(lost), hangs=True)
    forget = [("HDEL", keys.job(lost), "plan"), ("ZADD", keys.ACTIVE_JOBS, time.time() + 1, lost)]
    await front.router.redis.commands(forget, atomic=True)
    await until(lambda: front.router._dispatcher.jobs[lost].plan is None)
    await front.admin("DrainPool", pool="gpu", drain=False)
    assert (await front.run_job(job_file(["b"])))[0].completed == 1
    mended.set()
    assert (await front.client.wait_for_job(f"batch_{lost}", timeout=30)).completed == 200

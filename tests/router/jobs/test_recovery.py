import asyncio
import itertools
import signal
import time

import pytest
from aiohttp import web

from crossdock import CrossdockError
from crossdock_router.errors import StartupError
from crossdock_router.store import keys
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import free_port, until


def never_the_same(engine):
    """Makes every answer unique, so that a result that changed would show."""
    serial = itertools.count()

    async def script(request, body):
        if body["messages"][0]["content"].startswith("hold"):
            await engine.release.wait()
        choice = {"message": {"content": str(next(serial))}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

    engine.script = script


async def test_jobs_and_files_are_rebuilt_when_redis_loses_everything(stack, engine):
    never_the_same(engine)
    redis = await stack.redis()
    front = await stack.router(policy(engine), redis)
    done, done_results = await front.run_job(job_file(["a", "b"]))
    job = await front.client.submit_job(job_file(["quick"] * 100 + ["hold"] * 30))
    await front.job_reaches(job.id, lambda job: job.completed == 100)
    before = await collect(front.client.results(job.id))
    files = await collect(front.openai.files.list())
    await front.stop()
    redis.kill()
    await redis.start()

    engine.release.set()
    front = await stack.router(policy(engine), redis)
    await until(lambda: len(engine.seen) >= 2 + 130 + 30)
    job = await front.client.wait_for_job(job.id)
    after = await collect(front.client.results(job.id))
    assert (job.completed, len(after), after[:100]) == (130, 130, before)
    assert [seen.prompt for seen in engine.seen].count("quick") == 100
    assert await collect(front.client.results(done.id)) == done_results
    assert [found.id for found in await collect(front.client.list_jobs())] == [job.id, done.id]
    assert (await collect(front.openai.files.list()))[1:] == files


async def test_a_result_does_not_change_when_redis_forgets_its_commit(stack, engine):
    never_the_same(engine)
    redis = await stack.redis()
    front = await stack.router(policy(pool(engine, max_concurrency=8)), redis)
    await front.admin("DrainPool", pool="gpu", drain=True)
    job = await front.client.submit_job(job_file(["quick"] * 70 + ["hold"] * 3))
    await front.router.redis.command("SAVE")
    await front.admin("DrainPool", pool="gpu", drain=False)
    await front.job_reaches(job.id, lambda job: job.completed == 70)
    before = await collect(front.client.results(job.id))
    redis.kill()
    await redis.start()
    await front.admin("DrainPool", pool="gpu", drain=False)
    engine.release.set()
    job = await front.client.wait_for_job(job.id)
    after = await collect(front.client.results(job.id))
    assert (job.completed, len(after), after[:70]) == (73, 73, before)


async def test_a_holder_that_wakes_after_losing_its_lease_changes_nothing(stack, engine):
    never_the_same(engine)
    redis, rules = await stack.redis(), policy(engine)
    sleeper = await stack.router_process(rules, redis=redis)
    job = await sleeper.client.submit_job(job_file(["hold"] * 5))
    await until(lambda: engine.running == 5)
    sleeper.process.send(signal.SIGSTOP)
    engine.release.set()
    other = await stack.router(rules, redis)
    await other.router.redis.command("ZADD", keys.job_due(job.id[6:], 0), 0, 0)  # expires it now
    assert (await other.client.wait_for_job(job.id)).completed == 5
    results = await collect(other.client.results(job.id))
    assert sorted(int(text_of(result)) for result in results) == [5, 6, 7, 8, 9]
    sleeper.process.send(signal.SIGCONT)
    assert await collect(sleeper.client.results(job.id)) == results
    assert await sleeper.process.stop(signal.SIGTERM) == 0
    assert await collect(other.client.results(job.id)) == results


@pytest.mark.parametrize("fault", ["absent", "frozen"])
async def test_chat_needs_no_redis_and_job_calls_say_what_is_wrong(stack, engine, fault):
    redis = await stack.redis()
    redis.kill() if fault == "absent" else redis.send(signal.SIGSTOP)
    front = await stack.router(policy(pool(engine, max_concurrency=1)), redis)
    assert await front.is_ready()
    assert (await front.client.generate("still here")).text == "still here"
    blocker = asyncio.create_task(front.post(chat("hold")))
    await until(lambda: engine.running)
    submit, waiter = await asyncio.gather(
        front.client.submit_job(job_file(["hi"])),
        front.post(chat("hi"), x_crossdock_lane="batch"),
        return_exceptions=True,
    )
    assert isinstance(submit, CrossdockError) and not submit.unreachable
    assert f"Redis at 127.0.0.1:{redis.port} is unavailable" in str(submit)
    assert (waiter.status, "retry-after" in waiter.headers) == (503, True)
    engine.release.set()
    await blocker
    await redis.start() if fault == "absent" else redis.send(signal.SIGCONT)
    assert (await front.run_job(job_file(["back"])))[0].completed == 1


async def test_a_redis_password_never_shows_in_an_error(stack, engine):
    front = await stack.router(policy(engine), f"redis://:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(CrossdockError) as error:
        await front.client.submit_job(job_file(["hi"]))
    assert "hunter2" not in str(error.value)


async def test_a_replica_with_another_blob_store_is_refused(stack, engine, tmp_path):
    redis = await stack.redis()
    await stack.router(policy(engine), redis)
    with pytest.raises(StartupError, match="same --blobs"):
        await stack.router(policy(engine), redis, blobs=str(tmp_path / "elsewhere"))


async def test_two_routers_cannot_share_a_private_redis(stack, engine, tmp_path):
    deep = tmp_path / ("a long folder name % " * 6)
    front = await stack.router(policy(engine), state_dir=deep)
    with pytest.raises(StartupError, match="Another router uses"):
        await stack.router(policy(engine), state_dir=deep)
    assert (await front.run_job(job_file(["hi"])))[0].completed == 1


async def test_retention_removes_old_jobs_files_and_orphans_but_no_live_job(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    old, _ = await front.run_job(job_file(["a", "reject"]), idempotency_key="k")
    live = await front.client.submit_job(job_file(["hold"]), deadline=300 * 86400)
    await front.router.blobs.put(keys.job_blob(keys.new_id(), "input"), b"orphan")
    await front.router.blobs.put(keys.file_blob(keys.new_id()), b"orphan")
    await front.router.retention.sweep(time.time() + 29 * 86400)
    assert len(await collect(front.client.list_jobs())) == 2
    await front.router.retention.sweep(time.time() + 31 * 86400)
    with pytest.raises(CrossdockError, match="no job"):
        await front.client.get_job(old.id)
    stored = [
        str(path.relative_to(stack.blobs)) for path in stack.blobs.rglob("*") if path.is_file()
    ]
    assert [p for p in stored if live.id[6:] not in p and not p.startswith("policy")] == [
        "store.json"
    ]
    assert await front.router.redis.command("KEYS", f"*{old.id[6:]}*") == []
    engine.release.set()
    assert (await front.client.wait_for_job(live.id)).completed == 1

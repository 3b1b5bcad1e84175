import asyncio
import itertools
import signal
import time

import pytest
from aiohttp import web

from crossdock import CrossdockError
from crossdock.v1 import jobs_pb2
from crossdock_router.errors import StartupError
from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.records import IdempotencyRecord, Stop
from crossdock_router.store import keys
from crossdock_router.timings import Timings
from support.engine import is_test
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import free_port, until


def never_the_same(engine):
    """Makes every answer unique, so that a result that changed would show."""
    serial = itertools.count()

    async def script(request, body):
        if is_test(request):
            return None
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
    job = await sleeper.client.submit_job(job_file(["hold"] * 5, max_tokens=5))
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
    waiter = asyncio.create_task(front.post(chat("hi"), x_crossdock_lane="batch"))
    (submit,) = await asyncio.gather(
        front.client.submit_job(job_file(["hi"])), return_exceptions=True
    )
    assert isinstance(submit, CrossdockError) and not submit.unreachable
    assert f"Redis at 127.0.0.1:{redis.port} is unavailable" in str(submit)
    engine.release.set()
    assert [(await call).status for call in (blocker, waiter)] == [200, 200]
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
    assert [
        p
        for p in stored
        if live.id[6:] not in p and not p.startswith(("policy", "totals", "reserve"))
    ] == ["store.json"]
    assert await front.router.redis.command("KEYS", f"*{old.id[6:]}*") == []
    engine.release.set()
    assert (await front.client.wait_for_job(live.id)).completed == 1


async def lose_field(front, job, name):
    """Makes Redis forget one record, as a failover can, and has replicas read the job again."""
    lose = ("HDEL", keys.job(job.id[6:]), name)
    await front.router.redis.commands(
        [lose, ("ZADD", keys.ACTIVE_JOBS, time.time() + 1, job.id[6:])], True
    )


async def next_round_now(front):
    await front.router.redis.command("DEL", keys.RECOVERY_DONE)


async def first_round(front):
    await until(lambda: front.router.redis.command("GET", keys.RECOVERY_DONE))


async def test_a_submit_that_loses_redis_midway_is_acknowledged_and_runs_once(stack, engine):
    redis = await stack.redis()
    front = await stack.router(policy(engine), redis, state_dir=stack.folder / "state")
    await first_round(front)

    async def requests():
        yield jobs_pb2.SubmitJobRequest(chunk=job_file(["x" * 2**20]))
        await until(lambda: list(stack.folder.glob("state/spool/*/upload")))
        await front.router.redis.command("CONFIG", "SET", "maxmemory", 1)

    job = await front.client.call(front.client._jobs.SubmitJob, requests())
    await front.router.redis.command("CONFIG", "SET", "maxmemory", 0)
    assert await collect(front.client.list_jobs()) == []
    await next_round_now(front)
    await until(lambda: engine.answered)  # with nobody asking for the job
    assert (await front.client.wait_for_job(job.id)).completed == len(engine.seen) == 1
    assert len(await collect(front.openai.files.list())) == 2


async def test_a_cancel_that_reached_only_the_blob_store_takes_effect(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    job = await front.client.submit_job(job_file(["hold"]))
    await first_round(front)
    await front.router.blobs.settle(keys.job_stop(job.id[6:]), Stop(time.time(), "cancelled"))
    await next_round_now(front)
    assert (await front.client.wait_for_job(job.id, timeout=15)).status == "cancelled"


async def test_a_job_does_not_expire_by_a_deadline_that_redis_went_back_to(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    await first_round(front)
    job = await front.client.submit_job(job_file(["hold"]), deadline=2)
    later = await front.client.update_job(job.id, deadline=3600)
    await lose_field(front, job, "control")
    await front.job_reaches(job.id, lambda job: job.ended or job.deadline_at == later.deadline_at)
    engine.release.set()
    assert (await front.client.wait_for_job(job.id)).completed == 1


async def test_a_job_that_passed_its_check_cannot_fail_a_second_one(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    await first_round(front)
    file = await front.openai.files.create(file=("f", job_file(["a", "hold"])), purpose="batch")
    job = await front.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    await front.job_reaches(job.id, lambda job: job.completed == 1)
    await front.openai.files.delete(file.id)
    await lose_field(front, job, "plan")
    await front.job_reaches(job.id, lambda job: job.status != "validating")
    engine.release.set()
    assert (await front.client.wait_for_job(job.id)).completed == 2


async def test_a_cancelled_job_keeps_results_that_redis_forgot(stack, engine):
    never_the_same(engine)
    front = await stack.router(policy(engine), await stack.redis())
    await first_round(front)
    job = await front.client.submit_job(job_file(["quick"] * 70 + ["hold"]))
    await front.job_reaches(job.id, lambda job: job.completed == 70)
    before = await collect(front.client.results(job.id))
    fields = await front.router.redis.command("HKEYS", keys.job(job.id[6:]))
    totals = [field for field in fields if field.startswith(b"total:")]
    await front.router.redis.commands(
        [("HDEL", keys.job(job.id[6:]), *totals), ("DEL", keys.job_progress(job.id[6:]))], True
    )
    await front.client.cancel_job(job.id)
    job = await front.client.wait_for_job(job.id)
    assert (job.status, job.completed, job.failed) == ("cancelled", 70, 1)
    assert (await collect(front.client.results(job.id)))[:70] == before


async def test_no_result_is_shown_between_a_seal_and_the_end(stack, engine):
    front = await stack.router(policy(engine), timings=Timings(job_end_wait=0))
    job = await front.client.submit_job(job_file(["quick", "hold"]))
    await front.job_reaches(job.id, lambda job: job.completed == 1)
    await Archive(front.router.blobs).seal(job.id[6:])
    with pytest.raises(CrossdockError, match="is ending"):
        await collect(front.client.results(job.id))


async def test_changes_at_two_replicas_at_once_are_both_kept(stack, engine):
    redis = await stack.redis()
    first, second = [await stack.router(policy(engine), redis) for _ in range(2)]
    job = await first.client.submit_job(job_file(["hold"]), deadline=3600)
    await asyncio.gather(
        first.client.pause_job(job.id), second.client.update_job(job.id, deadline=7200)
    )
    await first.router.redis.command("FLUSHALL")
    after = await second.client.get_job(job.id)
    assert after.paused and after.deadline_at > job.deadline_at + 3000


async def test_deleted_files_stay_deleted_whatever_redis_remembers(stack, engine):
    redis = await stack.redis()
    front = await stack.router(policy(engine), redis)
    job, _ = await front.run_job(job_file(["a", "reject"]))
    batch = await front.openai.batches.retrieve(job.id)
    await front.router.redis.command("SAVE")
    for file_id in (batch.input_file_id, batch.output_file_id):
        await front.openai.files.delete(file_id)

    async def only_the_error_file_is_listed():
        listed = await collect(front.openai.files.list())
        return [file.id for file in listed] == [batch.error_file_id]

    redis.kill()
    await redis.start()
    await until(only_the_error_file_is_listed)
    await front.router.redis.command("FLUSHALL")
    await first_round(front)
    assert await only_the_error_file_is_listed()


async def test_a_damaged_blob_is_named_and_costs_only_its_own_job(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    whole, _ = await front.run_job(job_file(["a"]))
    damaged, _ = await front.run_job(job_file(["b"]))
    await front.router.blobs.put(keys.job_end(damaged.id[6:]), b'{"at": 17')
    await front.router.redis.command("FLUSHALL")
    await first_round(front)
    assert [job.id for job in await collect(front.client.list_jobs())] == [whole.id]
    with pytest.raises(CrossdockError, match=r"end\.json is damaged"):
        await front.client.get_job(damaged.id)


async def test_a_job_whose_input_is_lost_holds_up_no_other(stack, engine):
    front = await stack.router(policy(pool(engine, max_concurrency=1)), await stack.redis())
    await front.admin("DrainPool", pool="gpu", drain=True)
    broken = await front.client.submit_job(job_file(["a"] * 50_000), deadline=60)
    await front.router.blobs.delete(keys.job_blob(broken.id[6:], "index"))
    other = await front.client.submit_job(job_file(["b"]))
    await front.admin("DrainPool", pool="gpu", drain=False)
    assert (await front.client.wait_for_job(other.id, timeout=15)).completed == 1


async def test_retention_removes_the_key_of_a_submit_that_failed(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    path = keys.idempotency_blob("", "k")
    await front.router.blobs.settle(path, IdempotencyRecord(keys.FORMAT, keys.new_id(), "file"))

    async def gone():
        await front.router.retention.sweep(time.time() + 32 * 86400)
        return await front.router.blobs.get(path) is None

    await until(gone)

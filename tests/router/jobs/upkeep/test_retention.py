import time

import openai
import pytest

from crossdock_router.store import keys
from support.stack import collect, job_file, policy
from support.waiting import until


async def create_batch(front, **expiry):
    file = await front.openai.files.create(file=("f", job_file(["a", "reject"])), purpose="batch")
    return await front.openai.batches.create(
        input_file_id=file.id,
        endpoint="/v1/chat/completions",
        completion_window="24h",
        output_expires_after={"anchor": "created_at"} | expiry,
    )


async def result_files(front):
    return await collect(front.openai.files.list(purpose="batch_output"))


async def lose_redis(front):
    redis = front.router.redis
    await redis.command("FLUSHALL")
    await until(lambda: redis.command("EXISTS", keys.RECOVERY_DONE))


async def test_result_files_expire_when_asked_and_a_rebuild_changes_nothing(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    batch = await create_batch(front, seconds=3600)
    await front.client.wait_for_job(batch.id)
    await lose_redis(front)
    await front.router.retention.sweep(time.time() + 3500)
    files = await result_files(front)
    assert [file.expires_at - file.created_at for file in files] == [3600, 3600]
    await front.router.retention.sweep(time.time() + 3700)
    assert await result_files(front) == []
    await lose_redis(front)
    assert await result_files(front) == []
    for file in files:
        with pytest.raises(openai.NotFoundError):
            await front.openai.files.content(file.id)
    assert (await front.openai.batches.retrieve(batch.id)).status == "completed"


async def test_result_files_outlive_a_shorter_retention(stack, engine):
    front = await stack.router(policy(engine), await stack.redis(), retention=3600)
    await front.client.wait_for_job((await create_batch(front, seconds=86400)).id)
    await front.router.retention.sweep(time.time() + 7200)
    assert len(await result_files(front)) == 2
    await front.router.retention.sweep(time.time() + 86500)
    assert await collect(front.client.list_jobs()) == []


async def test_an_expiry_outside_openais_limits_is_refused(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    for expiry in ({"seconds": 3599}, {"seconds": 2592001}, {}, {"seconds": 3600, "anchor": "x"}):
        with pytest.raises(openai.BadRequestError, match="output_expires_after"):
            await create_batch(front, **expiry)

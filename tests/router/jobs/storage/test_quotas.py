import asyncio

import openai
import pytest

from crossdock import CrossdockError
from crossdock.v1 import jobs_pb2
from crossdock_router.limits import Limits
from crossdock_router.store import keys
from support.engine import MODEL
from support.stack import job_file, keyed, policy
from support.waiting import until

TENANTS = {name: keyed(name) for name in "ab"}
HELD = job_file(["hold"])


async def replicas(stack, engine, **limits):
    redis = await stack.redis()
    return [
        await stack.router(policy(engine, tenants=TENANTS), redis, limits=Limits(**limits))
        for _ in range(2)
    ]


def upload(front, key, size):
    return front.openai_for(key).files.create(file=("f", b"x" * size), purpose="batch")


async def counted_again(front, *loss):
    await front.router.redis.command(*loss)
    await until(lambda: front.router.redis.command("EXISTS", keys.HOLDINGS_COUNTED))


async def test_open_jobs_are_limited_on_every_route_and_replica(stack, engine):
    first, second = await replicas(stack, engine, tenant_open_jobs=3)
    client, sdk = first.client_for("a"), second.openai_for("a")
    repeatable = await client.submit_job(HELD, idempotency_key="k")
    burst = (client.submit_job(HELD) for _ in range(6))
    answers = await asyncio.gather(*burst, return_exceptions=True)
    assert sum("may have 3 open jobs" in str(answer) for answer in answers) == 4
    assert (await client.submit_job(HELD, idempotency_key="k")).id == repeatable.id
    await first.client_for("b").submit_job(HELD)
    file = await sdk.files.create(file=("f", HELD), purpose="batch")
    with pytest.raises(openai.RateLimitError, match="3 open jobs"):
        await sdk.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
    await first.router.redis.command("FLUSHALL")
    with pytest.raises(openai.RateLimitError, match="3 open jobs"):
        await sdk.responses.create(model=MODEL, input="hold", background=True)
    await counted_again(first, "PING")
    with pytest.raises(CrossdockError, match="3 open jobs"):
        await client.submit_job(HELD)
    await client.cancel_job(repeatable.id)
    await client.wait_for_job(repeatable.id)
    await client.submit_job(HELD)


async def test_stored_bytes_are_limited_and_counted_again_after_a_loss(stack, engine):
    first, second = await replicas(stack, engine, tenant_stored_bytes=100_000)
    kept, client = await upload(first, "a", 50_000), first.client_for("a")
    await client.wait_for_job((await client.submit_job(job_file(["y" * 10_000]))).id)
    total = ("HGET", keys.stored_bytes("a"), "total")
    before = await first.router.redis.command(*total)
    assert 80_000 < int(before) < 100_000  # the file, and the job's upload, lines and result
    await counted_again(first, "FLUSHALL")
    assert await first.router.redis.command(*total) == before
    with pytest.raises(openai.RateLimitError, match="may store"):
        await upload(second, "a", 30_000)
    await upload(second, "b", 30_000)
    await first.openai_for("a").files.delete(kept.id)
    await upload(second, "a", 30_000)


async def test_uploads_in_progress_are_limited(stack, engine):
    front, go_on = (await replicas(stack, engine, tenant_uploads=1))[0], asyncio.Event()
    client = front.client_for("a")

    async def slowly():
        yield jobs_pb2.SubmitJobRequest(chunk=job_file(["x" * 2**20]))
        await go_on.wait()

    slow = asyncio.create_task(client.call(client._jobs.SubmitJob, slowly()))
    await until(lambda: list(front.router.settings.state_dir.glob("spool/*/upload")))
    with pytest.raises(openai.RateLimitError, match="1 uploads and submits in progress"):
        await upload(front, "a", 10)
    await upload(front, "b", 10)
    go_on.set()
    await slow
    await upload(front, "a", 10)


async def test_one_tenants_checks_do_not_hold_up_anothers(stack, engine, monkeypatch):
    front, spawn, stuck = (
        await stack.router(policy(engine, tenants=TENANTS)),
        asyncio.create_subprocess_exec,
        [],
    )

    async def first_two_hang(*arguments, **options):
        if len(stuck) < 2:
            stuck.append(asyncio.Event())
            await stuck[-1].wait()
        return await spawn(*arguments, **options)

    monkeypatch.setattr(asyncio, "create_subprocess_exec", first_two_hang)
    large = job_file(["x" * 100_000])
    own = [asyncio.create_task(front.client_for("a").submit_job(large)) for _ in range(3)]
    await until(lambda: len(stuck) == 2)
    await asyncio.wait_for(front.client_for("b").submit_job(large), 20)
    assert not any(task.done() for task in own)
    for task in own:
        task.cancel()


async def test_a_flood_is_spaced_out_on_a_busy_router_and_another_tenant_is_not(stack, engine):
    front, order = await stack.router(policy(engine, tenants=TENANTS)), []

    async def submit(client, name):
        await client.submit_job(HELD)
        order.append(name)

    client = front.client_for("a")
    flood = asyncio.gather(*(submit(client, "a") for _ in range(40)))
    await until(lambda: order)
    await submit(front.client_for("b"), "b")
    await flood
    assert order.index("b") < 20

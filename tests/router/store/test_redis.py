import asyncio
import contextlib

import pytest
import structlog

from crossdock import CrossdockError
from crossdock_router.errors import StoreUnavailable
from crossdock_router.store.redis import Redis
from support.certificates import Certificates
from support.sentinel import SentinelGroup
from support.stack import collect, job_file, policy, text_of
from support.tools import tool
from support.waiting import free_port, until


async def runs_jobs(front):
    job, results = await front.run_job(job_file(["a", "b"]))
    await front.router.redis.command("DEL", "crossdock:v1:job:" + job.id[6:])
    assert await collect(front.client.results(job.id)) == results
    assert [text_of(result) for result in results] == ["a", "b"]
    assert (await front.admin("GetReport")).ListFields()


async def refusal(url):
    redis = Redis(url)
    try:
        with pytest.raises(StoreUnavailable) as error:
            await redis.command("SET", "key", 1)
    finally:
        await redis.close()
    return str(error.value)


async def test_tls_and_the_documented_user_are_enough(stack, engine, tmp_path):
    rights = ("~crossdock:*", "+@all", "-@dangerous", "+info")
    users = ("--user", "default", "off", "--user", "router", "on", ">p@ss/word", *rights)
    redis = await stack.redis(*users, certificates=Certificates(tmp_path))
    with structlog.testing.capture_logs() as logs:
        await runs_jobs(
            await stack.router(policy(engine), redis.url.replace("//", "//router:p%40ss%2Fword@"))
        )
    assert [entry for entry in logs if entry["event"] == "redis_unavailable"] == []
    wrong = await refusal(redis.url.replace("//", "//router:hunter2@"))
    assert "invalid username-password" in wrong and "hunter2" not in wrong
    assert "CERTIFICATE_VERIFY_FAILED" in await refusal(redis.url.partition("?")[0])


@pytest.mark.full
async def test_valkey_serves_as_well(stack, engine):
    valkey = await stack.redis("--requirepass", "secret", program=await tool("valkey-server"))
    front = await stack.router(policy(engine), valkey.url.replace("//", "//:secret@") + "/3")
    assert b"valkey_version" in await front.router.redis.command("INFO", "server")
    await runs_jobs(front)


@pytest.mark.full
async def test_a_job_outlives_a_failover_under_sentinel_with_tls_and_passwords(
    stack, engine, tmp_path
):
    group = await SentinelGroup.start(stack, "secret", "other", Certificates(tmp_path))
    front = await stack.router(policy(engine), group)
    job = await front.client.submit_job(job_file(["quick"] * 70 + ["hold"] * 30))
    await front.job_reaches(job.id, lambda job: job.completed == 70)
    master = await group.master()
    master.kill()
    group.sentinels[0].kill()
    assert (await front.client.generate("still here")).text == "still here"
    engine.release.set()
    assert (await front.wait_through_outages(job.id)).completed == 100
    assert await group.master() is not master


async def test_a_master_that_became_a_replica_is_left_for_the_one_its_address_leads_to(stack):
    """A managed Redis fails over by moving its name, and open connections stay with the old one."""
    old, new = await stack.redis(), await stack.redis()
    target = old

    async def forward(reader, writer):
        async def copy(source, sink):
            with contextlib.closing(sink), contextlib.suppress(ConnectionError):
                while data := await source.read(65536):
                    sink.write(data)

        back, onward = await asyncio.open_connection("127.0.0.1", target.port)
        await asyncio.gather(copy(reader, onward), copy(back, writer))

    server = await asyncio.start_server(forward, "127.0.0.1", 0)
    stack.cleanup.callback(server.close)
    redis = Redis(f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    stack.cleanup.push_async_callback(redis.close)
    await redis.command("REPLICAOF", "127.0.0.1", new.port)
    target = new
    with pytest.raises(StoreUnavailable, match="read only"):
        await redis.command("SET", "key", 1)
    assert await redis.command("SET", "key", 1) == b"OK"


async def test_a_cluster_is_named_as_the_cause(stack):
    redis = await stack.redis("--cluster-enabled", "yes", "--cluster-port", free_port())
    assert "Redis Cluster" in await refusal(redis.url)


async def test_a_redis_that_may_evict_is_reported(stack, engine):
    redis = await stack.redis("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
    with structlog.testing.capture_logs() as logs:
        await stack.router(policy(engine), redis)
        await until(lambda: any(entry["event"] == "redis_may_evict" for entry in logs))


async def test_a_job_waits_out_a_redis_that_is_out_of_memory(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    job = await front.client.submit_job(job_file(["hold"] * 100))
    await until(lambda: engine.running)
    await front.router.redis.command("CONFIG", "SET", "maxmemory", 1)
    engine.release.set()
    with pytest.raises(CrossdockError, match="maxmemory"):
        await front.client.submit_job(job_file(["hi"]))
    assert (await front.client.generate("still here")).text == "still here"
    await front.router.redis.command("CONFIG", "SET", "maxmemory", 0)
    assert (await front.client.wait_for_job(job.id)).completed == 100

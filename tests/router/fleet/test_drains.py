from crossdock_router.errors import StoreUnavailable
from support.stack import policy
from support.waiting import until


async def test_a_drain_outlives_redis_and_a_snapshot_undoes_no_undrain(stack, engine):
    rules, redis = policy(engine, await stack.engine()), await stack.redis()
    front = await stack.router(rules, redis)
    await front.admin("DrainPool", pool="gpu", drain=True)
    await front.router.redis.command("SAVE")
    await front.admin("DrainPool", pool="gpu", drain=False)
    await front.admin("DrainPool", pool="tpu", drain=True)
    await front.stop()
    redis.kill()
    for store in (await redis.start(), await stack.redis()):
        front = await stack.router(rules, store)
        assert front.router.endpoints.drained == {"tpu"}
        await front.stop()
    assert len(list((stack.blobs / "drains").iterdir())) == 1


async def test_a_drain_that_its_replica_cannot_write_is_written_by_another(
    stack, engine, monkeypatch
):
    redis = await stack.redis()
    one, two = [await stack.router(policy(engine), redis) for _ in range(2)]

    async def refuse(path, content):
        raise StoreUnavailable("The blob store failed.")

    monkeypatch.setattr(one.router.blobs, "put", refuse)
    await one.admin("DrainPool", pool="gpu", drain=True)
    await until(lambda: list(stack.blobs.glob("drains/*")))
    assert one.router.endpoints.drained == two.router.endpoints.drained == {"gpu"}

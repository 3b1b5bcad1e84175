"""Data that a release stored opens whole in this one."""

import json

import pytest

from crossdock_policies.policy.load import load_policy
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis
from promises import stored
from support.stack import collect, job_file, text_of
from support.waiting import until


def holds(now, then):
    """A later release may show more than an earlier one did, but nothing else."""
    if isinstance(then, dict):
        return {name: holds(now[name], then[name]) for name in then.keys() & now.keys()}
    if isinstance(then, list) and len(now) == len(then):
        return list(map(holds, now, then))
    return now


@pytest.mark.parametrize("with_redis", [True, False], ids=["both stores", "blobs alone"])
@pytest.mark.parametrize("format_number", range(1, keys.FORMAT + 1))
async def test_it_reads_the_same_and_its_unfinished_job_finishes(
    stack, engine, monkeypatch, format_number, with_redis
):
    data = json.loads((stored.RELEASED / f"stored-{format_number}.json").read_text())
    then, ids = data["in_blobs"], data["ids"]
    for name, key in stored.KEYS.items():
        monkeypatch.setenv(name, key)
    redis = await stack.redis()
    connection = Redis(redis.url)
    await stored.restore(data, stack.blobs, connection if with_redis else None)
    await connection.close()
    front = await stack.router(stored.rules(), redis, retention=stored.CENTURY)
    web, sdk = front.client_for("web-key"), front.openai_for("web-key")

    async def is_rebuilt():
        listed = [await collect(sdk.batches.list()), await collect(sdk.files.list())]
        return list(map(len, listed)) == [len(then["jobs"]), len(then["files"])]

    await until(is_rebuilt)
    assert holds(await stored.in_blobs(front), then) == then
    for version in then["policy"].values():
        assert load_policy(version["text"], "stored").tenants["infra"].admin
    if with_redis:
        assert holds(await stored.in_redis(front, data["at"]), data["in_redis"]) == data["in_redis"]
    assert (await sdk.responses.retrieve(ids["response"])).output_text == "later"
    again = await web.submit_job(job_file(["één", "reject"]), idempotency_key="once", eval=True)
    assert again.id == ids["once"]

    engine.release.set()
    await front.apply(stored.rules(engine), key="infra-key")
    await front.admin("DrainPool", key="infra-key", pool="gpu", drain=False)
    await web.resume_job(ids["paused"])
    assert (await web.wait_for_job(ids["paused"], timeout=60)).status == "completed"
    results = await collect(web.results(ids["paused"]))
    assert list(map(text_of, results)) == ["first", "hold on", "hold fast"]
    assert results[:1] == then["jobs"][ids["paused"]]["results"]
    assert sorted(seen.prompt for seen in engine.seen) == ["hold fast", "hold on"]
